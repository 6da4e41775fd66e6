"""How much of a real bucket takes the 128-bit path, counted in the interpreter."""

import collections

import pytest
import torch

from shardsync._demo.model import Block, Config
from shardsync_kernels import Slot, Wire, plan
from tests.support.interpreter import quick_interpreter

triton_ops = pytest.importorskip("shardsync_kernels.triton_ops")
pytestmark = pytest.mark.skipif(not triton_ops.INTERPRETED, reason="needs Triton's interpreter")


def wide_share(slots, world, monkeypatch):
    """For pack and for reduce, the share of the tensors' elements moved by wide accesses."""
    moved = collections.Counter()

    def count(module, name, kernel):
        original = getattr(module, name)

        def counting(*args):
            mask, wide = args[-3:-1]
            moved[kernel, bool(wide)] += int(mask.handle.data.sum())
            return original(*args)

        monkeypatch.setattr(module, name, counting)

    count(triton_ops.packing, "load_tensor", "pack")
    count(triton_ops.reducing, "store_tensor", "reduce")
    # Large tiles are quicker here, and can only put more of a ragged tensor on the slow path.
    monkeypatch.setattr(triton_ops.launch.tuning, "block", 2**16)
    wire = Wire(torch.bfloat16)
    layout = plan(slots, world, wire)
    rows = torch.empty(world, layout.size, dtype=wire.dtype)
    tensors = [torch.zeros(slot.shape, dtype=wire.dtype) for slot in slots]
    targets = [torch.empty(shape) for shape in layout.shard_shapes(1)]
    with quick_interpreter():
        triton_ops.TritonKernels().pack(layout, tensors, rows, wire)
        triton_ops.TritonKernels().reduce(
            layout, [rows], wire, targets, [False] * len(slots), rank=1
        )
    assert moved["pack", True] + moved["pack", False] == sum(map(torch.numel, tensors))
    return [moved[k, True] / (moved[k, True] + moved[k, False]) for k in ("pack", "reduce")]


@pytest.mark.slow
@pytest.mark.parametrize("dim", [0, -1])
def test_a_llama_block_with_an_odd_parameter_among_the_rest(dim, monkeypatch):
    with torch.device("meta"):
        block = Block(Config(width=1024, hidden=3072))
    slots = [Slot(p.shape, dim % p.dim()) for p in block.parameters()]
    slots.insert(1, Slot((1001, 7), 0))
    assert 0.99 <= min(wide_share(slots, 8, monkeypatch)) < 1
