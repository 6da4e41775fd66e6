"""Which dtype a gradient travels in, is summed in and is stored in, on each release of torch."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import shardsync
from shardsync import ReducePolicy
from tests.support.handover import Handover, from_local, placed
from tests.support.oracle import (
    TORCH,
    Net,
    assert_grads,
    assert_near,
    backward,
    data,
    hosts,
    shard,
    twins,
    whole,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
B16, F32 = torch.bfloat16, torch.float32
# Handover's inputs are its gradients, which must keep their dtypes.
BF16 = MixedPrecisionPolicy(B16, F32, cast_forward_inputs=False)
new_torch = pytest.mark.skipif(TORCH < (2, 15), reason="FSDP2 follows grad_dtype from torch 2.15")


def wires(model):
    (bucket,) = shardsync.explain(model).buckets
    return [t.wire for t in bucket.transfers if t.collective == "reduce-scatter"]


def mean(dtype, step=0, shape=(9, 5), ranks=range(4)):
    return sum(data(rank, step, dtype, shape).float() for rank in ranks) / 4


@pytest.mark.parametrize("algorithm", ["exchange", "native"])
def test_no_reduce_dtype_means_what_the_installed_torch_means(algorithm):
    model, policy = Handover(torch.zeros(4)), ReducePolicy(algorithm)
    shard(model, mp_policy=MixedPrecisionPolicy(B16), reduce=policy)
    model(torch.ones(4, dtype=B16)).backward()
    assert wires(model) == ["float32" if algorithm == "native" and TORCH >= (2, 15) else "bfloat16"]
    model.zero_grad()
    with shardsync.no_sync(model):
        model(torch.ones(4, dtype=B16)).backward()
    model(torch.full((4,), 2**-9, dtype=B16)).backward()
    assert whole(model.p0.grad).tolist() == [1 + 2**-9 if TORCH >= (2, 15) else 1] * 4


@new_torch
@pytest.mark.parametrize("shape", [(9, 5), (1024, 600)], ids=["small", "large"])
@pytest.mark.parametrize("why", ["override", "backward gives fp32"])
def test_only_the_gradients_that_need_fp32_travel_in_it(why, shape):
    model = Handover(torch.zeros(shape), torch.zeros(shape))
    keep = {"param_dtype_override_fn": lambda p: F32 if p is wide else None}
    wide = model.p1
    options = keep if why == "override" else {}
    shard(model, mp_policy=MixedPrecisionPolicy(B16, cast_forward_inputs=False, **options))
    for step in range(2):
        model.zero_grad()
        absent = dist.get_rank() == 2
        model(
            data(None, step, B16, shape), None if absent else data(None, step, F32, shape)
        ).backward()
        assert torch.equal(whole(model.p0.grad), mean(B16, step, shape))
        assert torch.equal(whole(model.p1.grad), mean(F32, step, shape, (0, 1, 3)))
    assert wires(model) == ["bfloat16", "float32"]


@new_torch
@pytest.mark.parametrize("policy", [{"algorithm": "two_level"}, {"algorithm": "native"}], ids=str)
@pytest.mark.parametrize("sizes", [{"dp": 4}, {"r": 2, "s": 2}, {"r": 4, "s": 1}], ids=str)
def test_mixed_dtypes_under_other_algorithms_and_meshes(sizes, policy):
    model = Handover(torch.zeros(9, 5), torch.zeros(9, 5), torch.zeros(2))
    shard(model, mesh(**sizes), mp_policy=BF16, reduce=ReducePolicy(watch=True, **policy))
    with hosts(*"aabb"):
        for _ in range(2):
            model(data(dtype=B16, shape=(9, 5)), data(shape=(9, 5)), None).backward()
    assert_near(model.p0.grad, 2 * mean(B16), 1e-6)
    assert_near(model.p1.grad, 2 * mean(F32), 1e-6)
    assert model.p2.grad is None
    poisoned = data(shape=(9, 5)) * (torch.nan if dist.get_rank() == 1 else 1)
    model(data(dtype=B16, shape=(9, 5)), poisoned, None).backward()
    assert shardsync.find_nonfinite(model) == {"p1": [1]}


@new_torch
def test_partial_gradients_in_fp32_are_not_rounded():
    on = mesh(dp=2, tp=2)
    model = Handover(*(placed(torch.zeros(8, 5), on["tp"], p) for p in (Replicate(), Shard(0))))
    model.register_parameter("p2", torch.nn.Parameter(torch.zeros(8, 5)))
    shard(model, on["dp"], mp_policy=BF16)
    partial = from_local(data(shape=(8, 5)), on["tp"], Partial())
    model(partial, partial, data(on["dp"].get_local_rank(), 0, B16, (8, 5))).backward()
    for parameter in (model.p0, model.p1):
        assert_near(parameter.grad, 2 * mean(F32, shape=(8, 5)), 1e-6)


@new_torch
def test_a_gradient_that_turns_wider_later_is_warned_of_unless_native_sends_it_whole():
    native = shard(Handover(torch.zeros(9, 5)), mp_policy=BF16, reduce=ReducePolicy("native"))
    with warnings.catch_warnings(action="error"):
        for dtype in (B16, F32):
            native(data(dtype=dtype, shape=(9, 5))).backward()
    assert_near(native.p0.grad, mean(B16) + mean(F32), 1e-6)
    model = shard(Handover(torch.zeros(9, 5)), mp_policy=BF16)
    model(data(dtype=B16, shape=(9, 5))).backward()
    with pytest.warns(UserWarning, match=r"p0 is torch.float32.*algorithm='native'"):
        model(data(shape=(9, 5))).backward()


@new_torch
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    ("stored", "grad_dtypes", "arrive"),
    [
        (B16, (F32, B16), B16),
        (F32, (B16, F32), F32),
        (B16, (None, None), B16),
        (B16, (None, None), F32),
    ],
    ids=str,
)
def test_grad_dtype(stored, grad_dtypes, arrive, accumulate):
    found = []
    for reduce in (None, shardsync):
        model = Handover(*(torch.zeros(9, 5, dtype=stored) for _ in range(2)))
        model.p0.grad_dtype, model.p1.grad_dtype = grad_dtypes
        shard(model, reduce=reduce)
        for step in range(2):
            model.set_requires_gradient_sync(step == 1 or not accumulate)
            model(*[data(None, step, arrive, (9, 5))] * 2).backward()
        found.append([(p.grad.dtype, p.grad._spec.tensor_meta.dtype) for p in model.parameters()])
    assert found[0] == found[1]
    for parameter in model.parameters():
        tolerance = 1e-6 if parameter.grad.dtype == F32 else 8e-3
        assert_near(parameter.grad, mean(arrive) + mean(arrive, 1), tolerance)


@new_torch
def test_a_rank_without_the_gradient_stores_its_peers_dtype():
    model = Handover(torch.zeros(9, 5, dtype=B16))
    model.p0.grad_dtype = None
    shard(model)(data(shape=(9, 5)) if dist.get_rank() else None).backward()
    assert torch.equal(whole(model.p0.grad), mean(F32, ranks=(1, 2, 3)))


@pytest.mark.parametrize("order", ["two forwards first", "reentrant", "sync set after forward"])
def test_schedules_in_which_torch_widens_the_gradient_itself(order):
    model, single = twins(Net())
    shard(model, mp_policy=MixedPrecisionPolicy(B16, F32))
    backward(model, single)
    if order == "reentrant":

        def call(layer, x):
            return checkpoint(layer, x, use_reentrant=True)

        backward(model, single, 1, lambda model, x, rank: model(x.requires_grad_(), call))
    else:
        model.set_requires_gradient_sync(order == "two forwards first")
        losses = [model(data(step=step)) for step in (1, 2)]
        model.set_requires_gradient_sync(True)
        for step, loss in zip((1, 2), losses):
            loss.backward()
            sum(single(data(rank, step).double()) / 4 for rank in range(4)).backward()
    assert_grads(model, single, 3e-2)
