"""A transformer over ten optimiser steps, against one process.

These run on GPUs where there are any: on NCCL, sharing them if there are under four.
"""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardsync import ReducePolicy
from shardsync._demo import text
from shardsync._demo.model import Config, Transformer, shard, tensor_parallel
from shardsync._demo.ranks import best_device
from tests.support.interpreter import quick_interpreter
from tests.support.oracle import BF16, TORCH, assert_grads, assert_near, dp_ranks, whole
from tests.support.pool import mesh

CONFIG = Config(width=32, hidden=44, layers=1, vocabulary=128)
PRECISIONS = {"fp32": (MixedPrecisionPolicy(), 2e-5), "bf16": (BF16, 4e-2)}


def train(dp, tp, sequence_parallel, precision, policy, steps=10):
    device = best_device()
    on = mesh(device, dp=dp, tp=tp)
    (rank, world), (mp_policy, tolerance) = dp_ranks(on["dp"]), PRECISIONS[precision]
    single, model = Transformer(CONFIG).to(device, torch.float64), Transformer(CONFIG).to(device)
    if tp > 1:
        tensor_parallel(model, on["tp"], sequence_parallel)
    shard(model, on["dp"], reduce=policy, mp_policy=mp_policy)
    assert model.head.weight is model.embedding.weight
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, foreach=False) for m in (model, single)]
    losses = []
    for _, batch in zip(range(steps), text.batches(text.load(), 2 * world, length=16)):
        batch = batch.to(device) % CONFIG.vocabulary
        loss, expected = model(batch.chunk(world)[rank]), single(batch)
        loss.backward()
        expected.backward()
        mean = loss.detach().cpu() / dist.get_world_size()
        dist.all_reduce(mean)
        assert_near(mean, expected, tolerance / 10, "the loss")
        assert_grads(model, single, tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(mean)
    assert steps == 1 or losses[-1] < losses[0]


def on_mesh(*shape, extra=(), slow=False):
    marks = [pytest.mark.ranks(math.prod(shape)), *[pytest.mark.slow] * slow]
    return pytest.param(*shape, *extra, marks=marks)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("dp", "tp", "sequence_parallel"),
    [
        *(on_mesh(dp, 1, extra=[False], slow=dp != 3) for dp in (1, 3, 4)),
        *(on_mesh(2, 2, extra=[sp], slow=not sp) for sp in (False, True)),
        *(on_mesh(1, 4, extra=[sp], slow=True) for sp in (False, True)),
    ],
)
def test_transformer(dp, tp, sequence_parallel, precision):
    train(dp, tp, sequence_parallel, precision, ReducePolicy())


@pytest.mark.ranks
@pytest.mark.parametrize("algorithm", ["native", "exchange"])
def test_each_algorithm(algorithm):
    train(2, 2, True, "fp32", ReducePolicy(algorithm=algorithm), steps=3)


@pytest.mark.ranks
def test_through_the_triton_kernels():
    pytest.importorskip("triton")
    with quick_interpreter():
        train(2, 2, True, "bf16", ReducePolicy(kernels="triton"), steps=1)


@pytest.mark.ranks
@pytest.mark.parametrize("width", [32, 384], ids=["packed", "direct"])
def test_bf16_gradients_are_summed_in_fp32_in_rank_order(width):
    config = Config(width=width, hidden=width + 3, layers=1)
    batch = next(text.batches(text.load(), 4, length=4))
    model = shard(Transformer(config), mesh(dp=4), mp_policy=BF16)
    model(batch.chunk(4)[dist.get_rank()]).backward()
    single = Transformer(config).bfloat16()
    each = []
    for rows in batch.chunk(4):
        for parameter in single.parameters():  # FSDP2 now leaves the CPU's RMSNorm its fp32 result
            parameter.grad, parameter.grad_dtype = (
                None,
                None if TORCH >= (2, 15) else torch.bfloat16,
            )
        single(rows).backward()
        each.append([parameter.grad for parameter in single.parameters()])
    for parameter, (a, b, c, d) in zip(model.parameters(), zip(*each), strict=True):
        assert torch.equal(whole(parameter.grad), (a.float() + b + c + d) / 4)
