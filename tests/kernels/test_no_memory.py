"""The compiled kernels refuse tensors that have no memory, and do not follow their addresses."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from shardsync_kernels import Slot, Wire, plan

WIRE, NARROW = Wire(torch.float32), Wire.named("bf16")
LAYOUT = plan([Slot((8,)), Slot((0,)), Slot((24,))], 1, WIRE)
pytestmark = pytest.mark.parametrize("path", ["numba", "interpreter"], indirect=True)


def without_memory(kind, like, offset):
    """A tensor like `like`. With an `offset` it is a view, whose `data_ptr` is not 0."""
    mode = FakeTensorMode() if kind == "fake" else torch.device("meta" if kind == "meta" else "cpu")
    with mode:
        tensor = torch.empty(offset + like.numel(), dtype=like.dtype)[offset:].view(like.shape)
    if kind == "freed":
        tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("offset", [0, 4096])
@pytest.mark.parametrize("kind", ["fake", "meta", "freed"])
def test_each_argument_of_each_kernel(path, kind, offset):
    kernels, add = path.kernels, [False] * 3

    def bucket(last):
        return [torch.ones(8), torch.ones(0), last]

    calls = [
        lambda t, row: kernels.pack(LAYOUT, bucket(t), row, WIRE),
        lambda t, row: kernels.reduce(LAYOUT, [row], WIRE, bucket(t), add),
        lambda t, row: kernels.unpack(LAYOUT, [row], WIRE, bucket(t), add),
    ]
    if kernels.can_reduce_part([], WIRE, WIRE):
        calls += [
            lambda t, row: kernels.reduce_part(
                LAYOUT, bucket(t), [], WIRE, row, WIRE, bucket(torch.ones(24)), add, part=0
            ),
            lambda t, row: kernels.reduce_part(
                LAYOUT, bucket(None), [], WIRE, row, WIRE, bucket(t), add, part=0
            ),
        ]
    tensor, row = torch.ones(24), torch.ones(1, 32)
    key, watch = torch.tensor(1), torch.zeros(3, dtype=torch.float64)
    cases = [(call, [tensor, row]) for call in calls]
    cases += [
        (
            lambda a, b, out, key: kernels.relay([a, b], WIRE, out, NARROW, key=key),
            [row, row, row.bfloat16(), key],
        ),
        (
            lambda key, watch: kernels.pack(
                LAYOUT, bucket(None), row.bfloat16(), NARROW, key=key, watch=watch
            ),
            [key, watch],
        ),
    ]
    for call, arguments in cases:
        for index, real in enumerate(arguments):
            with pytest.raises(ValueError, match=r"^shardsync .* no memory"):
                call(
                    *arguments[:index], without_memory(kind, real, offset), *arguments[index + 1 :]
                )
