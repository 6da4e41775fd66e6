"""A change of a model's settings is made whole, or is refused and leaves all as it was."""

import tempfile
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import shardsync
from shardsync import ReducePolicy
from shardsync._tools.reducers import reducers_of
from tests.support.handover import Handover
from tests.support.oracle import (
    FRONT_ENDS,
    WITH_DDP,
    Net,
    assert_grads,
    backward,
    data,
    everyones,
    hosts,
    shard,
    twins,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks


def with_replicated_rest():
    model, single = twins(Net())
    return shardsync.replicate(shard(model, ignored_params={model.out.bias})), single


def policies(model):
    return {reducer.policy for reducer in reducers_of(model, "")}


@pytest.mark.parametrize("with_fsdp", [False, True])
@pytest.mark.parametrize("refusal", ["the ranks differ", "needs ranks that share a host"])
def test_a_policy_that_the_ranks_refuse_changes_nothing(refusal, with_fsdp):
    with hosts(*"abcd"):
        model, single = with_replicated_rest() if with_fsdp else twins(Net())
        shardsync.replicate(model)
        policy = ReducePolicy(transport="peer")
        with pytest.raises(RuntimeError, match=refusal):
            differ = "differ" in refusal
            shardsync.attach(model, reduce=ReducePolicy(seed=dist.get_rank()) if differ else policy)
        for step in range(3):
            backward(model, single, step)
    assert_grads(model, single)
    assert policies(model) == {ReducePolicy()}


def test_attach_reaches_the_replicated_rest():
    model, single = with_replicated_rest()
    shardsync.attach(model, reduce=ReducePolicy(watch=True, accumulate="host"))
    backward(model, single)
    assert_grads(model, single)
    assert shardsync.find_nonfinite(model) == {}


@pytest.mark.parametrize("change", [shardsync.attach, shardsync.replicate])
def test_a_narrow_wire_is_refused_after_a_communication_hook_too(change):
    model = shardsync.replicate(Net())
    shardsync.register_comm_hook(model, None, allreduce_hook)
    with pytest.raises(ValueError, match=r"wire='int8'\) would be ignored"):
        change(model, reduce=ReducePolicy(wire="int8"))
    assert policies(model) == {ReducePolicy()}


def test_a_narrow_wire_beside_an_all_reduce_hook_warns():
    model = shard(Net(), reduce=ReducePolicy(wire="int8"))
    model.set_all_reduce_hook(lambda _: None)
    with pytest.warns(UserWarning, match="set_all_reduce_hook sends is not narrowed"):
        model(data()).backward()


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("extra", ["stepper", "hook"])
def test_replicate_in_a_new_process_group_keeps_what_the_model_was_given(extra):
    rank, model = dist.get_rank(), shardsync.replicate(Handover(torch.zeros(1)))
    if extra == "stepper":
        shardsync.step_in_backward(model, torch.optim.SGD, lr=1)
    else:
        doubled = lambda _, b: allreduce_hook(None, b).then(lambda f: 2 * f.value())  # noqa: E731
        shardsync.register_comm_hook(model, None, doubled)
    folder = everyones(tempfile.mkdtemp() if rank == 0 else None)[0]
    dist.barrier()
    dist.destroy_process_group()
    store, timeout = dist.FileStore(f"{folder}/store", 2), timedelta(seconds=20)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    shardsync.replicate(model)(torch.full((1,), 1.0 + 2 * rank)).backward()
    assert model.p0 == -2 if extra == "stepper" else model.p0.grad == 4
    assert len(model._forward_hooks) == 1
    dist.barrier()


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_a_mark_replans_only_its_own_model(how):
    on = mesh(dp=2, tp=2)
    models = [getattr(shardsync, how)(Net(), mesh=on["dp"]) for _ in range(2)]

    def buckets():
        for model in models * 2:
            model(data()).backward()
        return [reducers_of(model, "")[0].buckets()[0][0] for model in models]

    before = buckets()
    shardsync.mark_partial(models[1].out, on["tp"])
    assert [old is new for old, new in zip(before, buckets())] == [True, False]


class Boxed(torch.nn.Linear):
    def forward(self, x):
        return SimpleNamespace(loss=super().forward(x).square().mean())


@pytest.mark.parametrize("frozen", ["weight", "bias"])
def test_each_group_of_a_module_finds_an_output_inside_an_object(frozen):
    common = torch.distributed.fsdp._fully_shard._fsdp_common
    if not hasattr(common, "ShardPlacementResult"):
        pytest.skip("this torch has no per-parameter meshes")
    other = common.FSDPMeshInfo(dist.DeviceMesh.from_group(dist.new_group(), "cpu"), 0)

    def placement(parameter):
        return common.ShardPlacementResult(Shard(0), other) if parameter.dim() == 1 else None

    torch.manual_seed(0)
    model, single = twins(Boxed(6, 4))
    for each in (model, single):
        getattr(each, frozen).requires_grad_(False)
    shard(model, shard_placement_fn=placement)
    assert len(reducers_of(model, "")) == 2
    backward(model, single, loss=lambda module, x, _: module(x).loss)
    assert_grads(model, single)


@pytest.mark.parametrize("how", WITH_DDP)
def test_fake_tensors_are_refused_by_name(how):
    model = Net()
    if how == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif how == "fully_shard":
        shard(model, fully_shard=fully_shard)
    with FakeTensorMode(), pytest.raises(RuntimeError, match="cannot reduce fake tensors"):
        (shardsync.replicate if how == "replicate" else shardsync.attach)(model)
    if how != "replicate":
        with pytest.raises(ValueError, match="reduces nothing"):
            shardsync.explain(model)
