"""shardsync's own process groups are torch's too. NCCL is tested as far as no GPU allows."""

import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardsync
from shardsync import ReducePolicy
from shardsync._demo.meters import Collectives
from shardsync._plan import topology
from shardsync._plan.axis import Axis, ModelAxes
from shardsync._torch import c10d as groups
from tests.support.backends import as_nccl
from tests.support.handover import placed
from tests.support.oracle import (
    BF16,
    Net,
    assert_grads,
    assert_near,
    backward,
    data,
    dp_ranks,
    shard,
    twins,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
c10d = dist.distributed_c10d
CPU = torch.device("cpu")


def own_names():
    return [name for name in c10d._world.pg_names.values() if name.startswith("shardsync")]


@pytest.mark.ranks(fresh=True, debug="DETAIL")
def test_under_torchs_debug_wrapper():
    on = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    for how in ("fully_shard", "replicate", "ddp_hook"):
        model, single = twins(Net(hidden=12))
        if how == "ddp_hook":
            # Stock DDP's logger crashes on a wrapped gloo group, so only shardsync's is wrapped.
            dist.set_debug_level(dist.DebugLevel.OFF)
            group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]], backend="gloo")
            wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
            dist.set_debug_level(dist.DebugLevel.DETAIL)
            wrapped.register_comm_hook(
                shardsync.HookState(wrapped.process_group), shardsync.ddp_hook
            )
        else:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(model.layers[0], on["model"], plan)
            wrapped = getattr(shardsync, how)(model, mesh=on["data"])
        for step in range(2):
            backward(wrapped, single, step, ranks=dp_ranks(on["data"]))
        for got, want in zip(model.parameters(), single.parameters()):
            got, want = got.grad, want.grad
            if isinstance(got, DTensor):  # up to 2.13, `full_tensor` fails on a wrapped group
                got, want = (
                    got.to_local(),
                    placed(want, got.device_mesh, *got.placements).to_local(),
                )
            assert_near(got, want)
    ours = [group for group, name in c10d._world.pg_names.items() if name in own_names()]
    assert ours and all(hasattr(group._get_backend(CPU), "wrapped_pg") for group in ours)


@pytest.mark.ranks(2, fresh=True)
def test_a_timeout_is_the_parents_and_is_reported_as_one():
    parent = dist.new_group(backend="gloo", timeout=timedelta(seconds=2))
    dist.barrier()
    model = shardsync.replicate(Net(), mesh=DeviceMesh.from_group(parent, "cpu"))
    if dist.get_rank() == 0:
        start = time.monotonic()
        with pytest.raises(RuntimeError, match=r"(?i)timed out"):
            shardsync.replicate(model, mesh=DeviceMesh.from_group(parent, "cpu"))
        assert time.monotonic() - start < 15
    dist.barrier()


@pytest.mark.ranks(fresh=True)
@pytest.mark.parametrize("end", ["shutdown", "abort"])
def test_destroy_and_abort_reach_them(end):
    group = groups.own_group((0, 1, 2, 3), "test", dist.group.WORLD, CPU)
    assert groups.own_group((0, 1, 2, 3), "test", dist.group.WORLD, CPU) is group
    dist.barrier()
    ended = []
    with mock.patch.object(dist.ProcessGroup, end, lambda self: ended.append(self)):
        dist.destroy_process_group() if end == "shutdown" else c10d._abort_process_group()
    assert group in ended and not own_names()


def test_they_do_not_change_the_names_of_the_users_later_groups():
    if dist.get_rank() < 2:
        groups.own_group((0, 1), "only two", dist.group.WORLD, CPU)
    options = {"backend": "gloo", "timeout": timedelta(seconds=10)}
    group = dist.new_group([0, 1, 2, 3], use_local_synchronization=True, **options)
    dist.all_reduce(total := torch.ones(1), group=group)
    assert total == 4


@pytest.mark.ranks(1)
@pytest.mark.parametrize("backend", ["nccl", "nccl2", "nccl-lazy"])
def test_an_nccl_group_follows_its_parent_and_splits_nothing(backend):
    if not dist.is_nccl_available():
        pytest.skip("this torch was built without NCCL")
    if backend != "nccl" and not hasattr(c10d, "ProcessGroupNCCLLazy"):
        pytest.skip(f"this torch has no {backend}")
    theirs = dist.ProcessGroupNCCL.Options()
    theirs.is_high_priority_stream, theirs._timeout = True, timedelta(seconds=7)
    theirs.config.net_name, theirs.config.traffic_class, theirs.config.blocking = "IB", 5, 0
    like, device = mock.Mock(), torch.device("cuda", 3)
    like._get_backend.return_value = SimpleNamespace(options=theirs)
    default, seen = dist.group.WORLD, {}

    def create(size, rank, ranks, backend, store, name, **options):  # NCCL's needs a GPU
        seen.update(options, backend=backend, bound=default.bound_device_id)
        return mock.sentinel.group, store

    before, default.bound_device_id = default.bound_device_id, device
    try:
        with (
            mock.patch.object(dist, "get_backend_config", lambda _: f"cpu:gloo,cuda:{backend}"),
            mock.patch.object(c10d, "_new_process_group_helper", create),
            mock.patch.dict(c10d._world.pg_group_ranks),
        ):
            groups.own_group((0,), "test", like, device, max_channels=8)
        assert default.bound_device_id == device
    finally:
        default.bound_device_id = before
    ours = seen["backend_options"]
    assert (seen["backend"], seen["device_id"], seen["bound"]) == (backend, device, None)
    assert ours.is_high_priority_stream and ours.config.max_ctas == 8
    assert (ours.config.net_name, ours.config.traffic_class, ours.config.blocking) == ("IB", 5, 0)
    assert theirs.config.max_ctas != 8
    assert seen["timeout"] == timedelta(seconds=7)


@pytest.mark.parametrize("algorithm", ["exchange", "auto"])
def test_an_exchange_on_nccl_is_capped_and_connected_before_the_first_forward(algorithm):
    model, single = twins(Net())
    with as_nccl() as caps:
        shard(model, mp_policy=BF16, reduce=ReducePolicy(algorithm))
        with Collectives() as seen:
            model.layers[0].register_forward_pre_hook(lambda *_: seen.calls.append("forward"))
            model(data())
        connections = seen.calls[: seen.calls.index("forward")].count("alltoall_base_")
        before = dict(caps)
        backward(model, single)
    assert_grads(model, single, 3e-2)
    wanted = {"fsdp-exchange": topology.MAX_CHANNELS} if algorithm == "exchange" else {}
    assert before == caps == wanted and connections == len(wanted)


def test_replicate_connects_when_it_is_called():
    with as_nccl() as caps:
        shardsync.replicate(Net(), mesh=mesh(dp=4), reduce=ReducePolicy(wire="int8"))
    assert sorted(caps.values(), key=bool) == [None, topology.MAX_CHANNELS]


def test_a_subgroup_is_refused_under_torchcomms():
    pair = (0, 1) if dist.get_rank() < 2 else (2, 3)
    with (
        mock.patch.object(c10d, "_use_torchcomms_enabled", lambda: True, create=True),
        pytest.raises(RuntimeError, match="Unset TORCH_DISTRIBUTED_USE_TORCHCOMMS"),
    ):
        groups.own_group(pair, "under torchcomms", dist.group.WORLD, CPU)


@pytest.mark.parametrize("tp", [False, True])
def test_models_on_different_groups_share_no_group_of_ours(tp):
    """They could run in two threads, and their messages would then be taken for each other's."""
    found = []
    for _ in range(2):
        on = DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu")
        axis = ModelAxes(CPU).get(on, 0) if tp else Axis("dp", on.get_group(), CPU)
        half = dist.get_rank() // 2 * 2
        found += [axis.group, axis.for_exchange([half, half + 1]).group]
    assert len(set(map(id, found))) == 4
