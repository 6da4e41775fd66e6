import torch
from hypothesis import strategies as st

from shardsync_kernels import Slot


@st.composite
def slots(draw):
    sizes = st.sampled_from([0, 1, 2, 3, 5, 8, 16, 24, 33, 64])
    shape = tuple(draw(st.lists(sizes, max_size=3)))
    if torch.Size(shape).numel() > 10_000:
        shape = shape[:2]
    return Slot(shape, draw(st.sampled_from([*range(len(shape)), None])))


buckets = st.lists(slots(), min_size=1, max_size=4)
seeds = st.integers(0, 2**31)
