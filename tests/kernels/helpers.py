import torch
from hypothesis import strategies as st

from shardsync_kernels import Slot, plan


@st.composite
def slots(draw):
    sizes = st.sampled_from([0, 1, 2, 3, 5, 8, 16, 24, 33, 64])
    shape = tuple(draw(st.lists(sizes, max_size=3)))
    if torch.Size(shape).numel() > 10_000:
        shape = shape[:2]
    return Slot(shape, draw(st.sampled_from([*range(len(shape)), None])))


buckets = st.lists(slots(), min_size=1, max_size=4)
seeds = st.integers(0, 2**31)


def assert_sums(got, want):
    """Sums of squares are not promised to the bit, but to one part in a million."""
    torch.testing.assert_close(got.cpu(), want, rtol=1e-6, atol=0, equal_nan=True)


def round_trip(path, tensors, wire, key=1):
    key = torch.tensor(key, device=path.device)
    layout = plan([Slot(t.shape) for t in tensors], 1, wire)
    rows = torch.empty(1, wire.units(layout.size), dtype=wire.dtype, device=path.device)
    path.kernels.pack(layout, [t.to(path.device) for t in tensors], rows, wire, key=key)
    targets = [torch.empty_like(t, device=path.device) for t in tensors]
    path.kernels.reduce(layout, [rows], wire, targets, [False] * len(tensors))
    return [target.cpu() for target in targets]
