"""Each of `FSDPModule`'s methods is honoured, or refused by name."""

import dataclasses
import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

import shardsync
from shardsync._demo.meters import Collectives
from tests.support.oracle import (
    Experts,
    Net,
    assert_grads,
    backward,
    data,
    shard,
    twins,
    whole,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks


def gathers(model):
    """A step's all-gathers and reductions, and forward and backward of each layer, in order."""
    with Collectives() as seen:

        def call(layer, x):
            x = layer(x)
            seen.calls.append("F")
            x.register_hook(lambda _: seen.calls.append("B"))
            return x

        model(data(step=7), call).backward()
    return "".join(
        "g" if "gather" in name else name if len(name) == 1 else "r" for name in seen.calls
    )


def sharded(model):
    return [isinstance(layer[0].weight, DTensor) for layer in model.layers]


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return x + self.weight


class CountingGather:
    def __init__(self):
        self.calls, self.inner = 0, comms().DefaultAllGather()
        self.allocate = self.inner.allocate

    def __call__(self, *args, **kwargs):
        self.calls += 1
        return self.inner(*args, **kwargs)


def custom_gather(model):
    model.comm = CountingGather()
    model.set_custom_all_gather(model.comm)


def groups_used(model):
    """How many of the job's process groups carry anything in a step."""
    groups = list(dist.distributed_c10d._world.pg_names)
    before = [group._get_sequence_number_for_group() for group in groups]
    gathers(model)
    return sum(g._get_sequence_number_for_group() > count for g, count in zip(groups, before))


def held_after(model):
    gathers(model)
    root = model._get_fsdp_state()._comm_ctx._shardsync
    return sum(map(len, root.inputs._batches))


def kept_storage(model):
    kept = []
    handle = model.layers[0].register_forward_pre_hook(lambda m, _: kept.append(m[0].weight))
    gathers(model)
    handle.remove()
    return kept[0].untyped_storage().size() > 0


def waited_events(model):
    with mock.patch.object(torch.cpu.Stream, "wait_event", autospec=True) as wait:
        gathers(model)
    return any(call.args[1] is mock.sentinel.event for call in wait.call_args_list)


def in_flight_limit(model):
    model.set_is_last_backward(False)
    count = held_after(model)
    model.set_is_last_backward(True)
    return count


def asynchronous(model):
    with mock.patch.object(
        comms().DefaultAllGather,
        "__call__",
        autospec=True,
        side_effect=comms().DefaultAllGather.__call__,
    ) as gather:
        gathers(model)
    return gather.call_args.kwargs["async_op"]


# What to call, and something that it changes.
SETTERS = {
    "set_is_last_backward": (lambda m: m.set_is_last_backward(False), held_after),
    "set_reshard_after_backward": (
        lambda m: m.set_reshard_after_backward(False),
        lambda m: gathers(m) and sharded(m),
    ),
    "set_reshard_after_forward": (lambda m: m.set_reshard_after_forward(False), gathers),
    "set_modules_to_forward_prefetch": (
        lambda m: m.set_modules_to_forward_prefetch([*m.layers]),
        gathers,
    ),
    "set_modules_to_backward_prefetch": (
        lambda m: m.set_modules_to_backward_prefetch([*m.layers]),
        gathers,
    ),
    "set_post_optim_event": (lambda m: m.set_post_optim_event(mock.sentinel.event), waited_events),
    "set_unshard_in_backward": (lambda m: m.layers[0].set_unshard_in_backward(False), gathers),
    "set_reduce_scatter_max_input_buffers": (
        lambda m: m.set_reduce_scatter_max_input_buffers(3),
        in_flight_limit,
    ),
    "set_separate_reduce_scatter_group": (
        lambda m: m.set_separate_reduce_scatter_group(True),
        groups_used,
    ),
    "set_custom_all_gather": (
        custom_gather,
        lambda m: gathers(m) and getattr(m, "comm", CountingGather()).calls,
    ),
    "set_keep_unsharded_storage": (lambda m: m.set_keep_unsharded_storage(True), kept_storage),
    "set_unshard_in_current_stream": (
        lambda m: m.set_unshard_in_current_stream(True),
        asynchronous,
    ),
    "unshard": (lambda m: m.layers[1].unshard(), gathers),
}
COLLECTIVES = {
    "set_custom_all_reduce",
    "set_custom_reduce_scatter",
    "set_allocate_memory_from_process_group_for_comm",
    "set_symm_mem_for_comm",
    "set_reduce_scatter_input_fn",
}
TESTED_ELSEWHERE = {
    "get_all_gather_copy_in_stream",  # changes nothing
    "reshard",  # is what every reduction does
    "finalize_backward",
    "reset_iter_state",
    "set_reduce_scatter_divide_factor",
    "set_manual_backward_finalization",
    "set_all_reduce_hook",
    "set_force_sum_reduction_for_comms",
    "set_gradient_divide_factor",
    "set_reduce_scatter_unused_params",
    "set_requires_all_reduce",
    "set_requires_gradient_sync",
}


def comms():
    return fsdp._fully_shard._fsdp_collectives


def needs(setter):
    if not hasattr(fsdp.FSDPModule, setter):
        pytest.skip(f"this torch has no {setter}")


def test_all_of_fsdp2s_interface_is_accounted_for():
    """A new name here may change how gradients are reduced. Honour or refuse it, and test that."""
    methods = {name for name in vars(fsdp.FSDPModule) if not name.startswith("_")}
    assert methods <= {*SETTERS, *COLLECTIVES, *TESTED_ELSEWHERE}
    known = {
        "MixedPrecisionPolicy": """param_dtype reduce_dtype output_dtype cast_forward_inputs
            param_dtype_override_fn""",
        "OffloadPolicy": "",
        "CPUOffloadPolicy": "pin_memory",
        "DataParallelMeshDims": "shard replicate",
    }
    for name, kind in vars(fsdp._fully_shard).items():
        if dataclasses.is_dataclass(kind):
            assert {field.name for field in dataclasses.fields(kind)} <= set(known[name].split())
    arguments = """module mesh reshard_after_forward shard_placement_fn mp_policy offload_policy
        ignored_params dp_mesh_dims"""
    assert set(inspect.signature(fsdp.fully_shard).parameters) <= set(arguments.split())


@pytest.mark.parametrize("setter", SETTERS)
def test_setters_in_the_middle_of_training(setter):
    needs(setter)
    (change, observe), model = SETTERS[setter], Net()
    model.layers[0] = nn.Sequential(Shift(), nn.Tanh())  # whose backward needs no weight
    model, single = twins(model)
    before = observe(shard(model, reduce=shardsync.ReducePolicy(transport="group")))
    change(model)
    assert observe(model) != before
    model.set_is_last_backward(True)
    model.set_reshard_after_backward(True)  # so that `parameters()` gives the shards
    backward(model, single)
    for rank in range(4):
        (single(data(rank, 7).double()) / 2).backward()  # the two steps that were observed
    assert_grads(model, single)


class Counting:
    """A user's own collective. It notes the buffers that it allocates, and those it is given."""

    def __init__(self, inner):
        self.inner, self.allocated, self.given = inner, [], []

    def allocate(self, size, *, dtype, device):
        self.allocated.append(torch.empty(size, dtype=dtype, device=device))
        return self.allocated[-1]

    def __call__(self, **arguments):
        self.given += [each.data_ptr() for each in arguments.values() if torch.is_tensor(each)]
        return self.inner(**arguments)


@pytest.mark.parametrize("late", [False, True], ids=["at once", "after a step"])
@pytest.mark.parametrize("sizes", [{"dp": 4}, {"r": 2, "s": 2}], ids=str)
def test_a_custom_reduce_scatter_allocates_and_reduces(sizes, late):
    (model, single), comm = twins(Net()), Counting(comms().DefaultReduceScatter())
    shard(model, mesh(**sizes))
    for step in range(late):
        backward(model, single, step)
    model.layers[0].set_custom_reduce_scatter(comm)
    for step in (1, 2):
        backward(model, single, step)
    assert_grads(model, single)
    assert len(comm.given) == 4 and set(comm.given) == {each.data_ptr() for each in comm.allocated}


def test_a_custom_all_reduce_serves_hsdp():
    needs("set_custom_all_reduce")
    (model, single), comm = twins(Net()), Counting(comms().DefaultAllReduce())
    shard(model, mesh(r=2, s=2)).set_custom_all_reduce(comm)
    backward(model, single)
    assert_grads(model, single)
    assert comm.given


@pytest.mark.parametrize("kind", ["ProcessGroupAllocReduceScatter", "SymmMemReduceScatter"])
@pytest.mark.parametrize("wire", ["exact", "int8"])
def test_setters_that_allocate_are_honoured_unless_the_policy_rules_native_out(kind, wire):
    """The real setters need NCCL. These are the objects that they install."""
    if not hasattr(comms(), kind):
        pytest.skip(f"this torch has no {kind}")
    (model, single), used = twins(Net()), Counting(comms().DefaultReduceScatter())
    shard(model, reduce=shardsync.ReducePolicy(wire=wire))
    if kind.startswith("ProcessGroup"):
        model.set_allocate_memory_from_process_group_for_comm(True)
    else:
        model.set_custom_reduce_scatter(object.__new__(comms().SymmMemReduceScatter))
    with mock.patch.multiple(
        getattr(comms(), kind), allocate=used.allocate, __call__=used.__call__
    ):
        backward(model, single)
    assert_grads(model, single, 1e-5 if wire == "exact" else 3e-2)
    assert len(used.allocated) == len(used.given) == (2 if wire == "exact" else 0)


def test_a_custom_collective_that_the_policy_would_not_use_is_refused():
    model = shard(Net(), reduce=shardsync.ReducePolicy("exchange"))
    model.set_custom_reduce_scatter(Counting(None))
    with pytest.raises(NotImplementedError, match=r"set_custom_reduce_scatter .* default policy"):
        model(data())


def test_a_function_that_packs_the_reduce_scatter_is_refused_until_it_is_removed():
    needs("set_reduce_scatter_input_fn")
    model, single = twins(Net())
    shard(model).set_reduce_scatter_input_fn(lambda *_, **__: None)
    with pytest.raises(NotImplementedError, match=r"input_fn was called on .*shardsync.detach"):
        shardsync.attach(model, reduce=shardsync.ReducePolicy("native"))
    model.set_reduce_scatter_input_fn(None)
    backward(model, single)
    assert_grads(model, single)


def test_set_reduce_scatter_unused_params_gives_zeros_as_stock_does():
    needs("set_reduce_scatter_unused_params")
    model = shard(Experts())
    model.set_reduce_scatter_unused_params(True)
    model(data(), 0).backward()
    assert not whole(model.experts[2].weight.grad).any()
