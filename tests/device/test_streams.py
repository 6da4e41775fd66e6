"""What a GPU would do with the streams, checked on the CPU."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import shardsync
from shardsync import ReducePolicy
from shardsync._comm.peer import DoubleBuffer
from shardsync._comm.streams import InFlight
from shardsync._fsdp.root import RootState
from tests.support.handover import Handover, from_local, placed
from tests.support.interpreter import quick_interpreter
from tests.support.oracle import BF16, FRONT_ENDS, Experts, Net, data, hosts, parallelise, shard
from tests.support.pool import mesh
from tests.support.streams import StreamCheck, no_host_synchronisation
from tests.support.towers import Towers

pytestmark = [pytest.mark.ranks, pytest.mark.slow]


class Partials(nn.Module):
    """Blocks whose gradients need an early reduce-scatter and a late sum."""

    def __init__(self, on):
        super().__init__()
        self.on = on
        self.layers = nn.ModuleList(
            Handover(*(placed(torch.zeros(4, 6), on, p) for p in (Replicate(), Shard(0))))
            for _ in range(3)
        )

    def forward(self, x):
        return sum(layer(*[from_local(x, self.on, Partial())] * 2) for layer in self.layers)


class Routed(Experts):
    def forward(self, x):
        return super().forward(x, torch.distributed.get_rank() % 2)


def two_groups():
    common = torch.distributed.fsdp._fully_shard._fsdp_common
    if not hasattr(common, "ShardPlacementResult"):
        pytest.skip("this torch has no per-parameter meshes")
    experts = common.FSDPMeshInfo(mesh(dp=2, tp=2)["dp"], shard_mesh_dim=0)

    def placement(parameter):
        return common.ShardPlacementResult(Shard(0), experts) if parameter.dim() == 1 else None

    return shard(Net(layers=3), shard_placement_fn=placement)


def with_hook():
    model = shard(Net())
    for module in (model, *model.layers):
        module.set_all_reduce_hook(lambda output: output.mul_(1))
    return model


def stepped(how):
    model = parallelise(how, Net())
    shardsync.step_in_backward(model, torch.optim.SGD, lr=0.1, momentum=0.9)
    return model


PEER, NATIVE = ReducePolicy(transport="peer"), ReducePolicy("native")
PATHS = {
    "fsdp": lambda: shard(Net(), mp_policy=BF16),
    "native": lambda: shard(Net(), reduce=ReducePolicy("native")),
    "two_level": lambda: shard(Net(), reduce=ReducePolicy("two_level", wire="int8", watch=True)),
    "hsdp": lambda: shard(Net(layers=4), mesh(r=2, s=2)),
    "peer": lambda: shard(Net(layers=5), reduce=PEER),
    "peer tp": lambda: shard(Partials(mesh(dp=2, tp=2)["tp"]), mesh(dp=2, tp=2)["dp"], reduce=PEER),
    "replicate peer": lambda: parallelise("replicate", Net(), reduce=PEER),
    "local sums": lambda: shard(Net(), mp_policy=BF16),
    "host sums": lambda: shard(Net(), reduce=ReducePolicy(accumulate="host"), mp_policy=BF16),
    "peer sums": lambda: shard(Net(), reduce=ReducePolicy(transport="peer", accumulate="host")),
    "hook": with_hook,
    "two groups": two_groups,
    "unused": lambda: shard(Routed()),
    "tp": lambda: shard(Partials(mesh(dp=2, tp=2)["tp"]), mesh(dp=2, tp=2)["dp"]),
    "fsdp stepped": lambda: stepped("fully_shard"),
    "replicate": lambda: parallelise("replicate", Net()),
    "replicate unused": lambda: parallelise("replicate", Routed()),
    "replicate tp": lambda: parallelise(
        "replicate", Partials(mesh(dp=2, tp=2)["tp"]), mesh=mesh(dp=2, tp=2)["dp"]
    ),
    "replicate stepped": lambda: stepped("replicate"),
    "native hsdp": lambda: shard(Net(layers=4), mesh(r=2, s=2), reduce=NATIVE),
    "native unused": lambda: shard(Routed(), reduce=NATIVE),
    "native tp": lambda: shard(
        Partials(mesh(dp=2, tp=2)["tp"]), mesh(dp=2, tp=2)["dp"], reduce=NATIVE
    ),
    "ddp": lambda: parallelise("ddp", Net()),
    "ddp native": lambda: parallelise("ddp", Net(), reduce=NATIVE),
    "ddp peer": lambda: parallelise("ddp", Net(), reduce=PEER),
    "fsdp towers": lambda: shard(Towers(), reshard_after_forward=False),
    "native towers": lambda: shard(Towers(), reshard_after_forward=False, reduce=NATIVE),
    "hsdp towers": lambda: shard(Towers(), mesh(r=2, s=2), reshard_after_forward=False),
    "replicate towers": lambda: parallelise("replicate", Towers()),
    "ddp towers": lambda: parallelise("ddp", Towers(for_ddp=True)),
}


def train(path, ignore_wait=None):
    mesh(r=2, s=2), mesh(dp=2, tp=2), mesh(dp=4)
    with hosts(*"aabb"), StreamCheck().recording() as check:
        model = PATHS[path]()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if ignore_wait:
            check.ignore_wait = lambda waiter, source: ignore_wait(check, model, waiter, source)
        for step in range(3):
            check.log.clear()
            for _ in range(2 if path.endswith("sums") else 0):
                with shardsync.no_sync(model):
                    model(data(step=step).requires_grad_()).backward()
            model(data(step=step).requires_grad_()).backward()
            if step:  # the second backward adds to the first
                optimizer.step()
                optimizer.zero_grad()
    return check


@pytest.mark.parametrize("path", PATHS)
def test_no_race(path):
    races = train(path).races
    assert not races, races[0]


def sides(model):
    if isinstance(model, nn.parallel.DistributedDataParallel):
        sender = model._comm_hooks[0][1]._sender
        return [sender and sender.stream.stream]
    if hasattr(model, "_shardsync_replica"):
        return [model._shardsync_replica._rounds.stream.stream]
    shared = model._get_fsdp_state()._comm_ctx
    return [shared.reduce_scatter_stream, shared.all_reduce_stream]


WAITS = {
    "side on compute": lambda c, m, waiter, source: waiter in sides(m) and source is c.compute,
    "compute on side": lambda c, m, waiter, source: waiter is c.compute and source in sides(m),
    "side on side": lambda c, m, waiter, source: [source, waiter] == sides(m),
}


@pytest.mark.parametrize(
    ("path", "wait"),
    [
        *((path, wait) for path in ("fsdp", "tp", "replicate", "ddp") for wait in list(WAITS)[:2]),
        ("hsdp", "side on side"),
    ],
)
def test_removing_a_wait_is_a_race(path, wait):
    assert train(path, WAITS[wait]).races


def test_packing_into_peer_memory_waits_for_the_barrier_before():
    """With many reductions in flight, nothing else keeps the compute stream back."""

    def races():
        with mock.patch.object(RootState, "make_room", lambda *_: None):
            return train("peer").races

    def writable(self, *args):
        self._passed = None
        return original(self, *args)

    original = DoubleBuffer.writable
    assert not races()
    with mock.patch.object(DoubleBuffer, "writable", writable):
        assert races()


def test_freeing_a_message_early_is_a_race():
    hold = InFlight.hold
    with mock.patch.object(InFlight, "hold", lambda self, _, *streams: hold(self, None, *streams)):
        assert train("fsdp").races


def test_the_stream_that_packed_must_wait_before_its_rows_are_freed():
    hold = InFlight.hold
    with mock.patch.object(
        InFlight, "hold", lambda self, rows, user, _: hold(self, rows, user, [])
    ):
        assert train("fsdp towers").races


def test_a_side_stream_allocates_nothing_larger_than_a_shard():
    """The allocator keeps a pool for each stream, which the model's own tensors cannot use."""
    with StreamCheck().recording() as check:
        model = shard(Handover(torch.zeros(64, 64)), reduce=ReducePolicy("exchange"))
        loss = model(data(shape=(64, 64)))
        check.allocations.clear()
        loss.backward()
    on_side = [size for stream, size in check.allocations if stream in sides(model)]
    assert 64 * 64 <= max(on_side) < 1.1 * 64 * 64


@pytest.mark.parametrize("path", ["fsdp", "hsdp", "two groups", "replicate", "ddp"])
def test_compute_never_waits_on_the_collective_it_has_just_issued(path):
    check, issued, overlapped = train(path), [], 0
    for name, collective, stream, number, follows in check.log:
        if collective and "alltoall" in name:
            assert stream is not check.compute
            issued.append((stream.id, number))
        elif issued and name == "aten::mm":  # the next block's backward
            assert all(follows.get(side, -1) < number for side, number in issued)
            issued, overlapped = [], overlapped + 1
    assert overlapped


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_replicate_sends_early_only_what_cannot_block_the_host(kernels):
    """A blocked host could wait for a peer that waits for it in SyncBatchNorm's collective."""
    if kernels == "triton" and not pytest.importorskip("shardsync_kernels.triton_ops").INTERPRETED:
        pytest.skip("needs Triton's interpreter")
    model = Net(layers=1)
    model.layers[0] = nn.Sequential(*reversed(model.layers[0]))  # so that the buckets change
    early = []

    def step(x):
        loss = model(x, lambda layer, x: layer[0](layer[2](x)))
        x.register_hook(lambda _: early.append(sum(entry[1] for entry in check.log)))
        check.log.clear()
        loss.backward()

    first, second = (data(step=step).requires_grad_() for step in range(2))
    with quick_interpreter(), StreamCheck().recording() as check:
        parallelise("replicate", model, reduce=ReducePolicy(kernels=kernels, wire="int8"))
        step(first)
        with no_host_synchronisation(allow_numpy=True, but_for_header=True):
            step(second)
    assert early[0] == 0 and early[1] > 0


@pytest.mark.parametrize("how", FRONT_ENDS)
@pytest.mark.parametrize("policy", [{}, {"wire": "int8", "watch": True}], ids=str)
def test_a_usual_step_has_no_host_synchronisation(how, policy):
    on = mesh(dp=2, tp=2)
    extra = {"on" if how == "fully_shard" else "mesh": on["dp"], "reduce": ReducePolicy(**policy)}
    model, x = parallelise(how, Partials(on["tp"]), **extra), data()
    model(x).backward()
    model.zero_grad()
    with no_host_synchronisation(but_for_header=how == "replicate"):
        model(x).backward()


def test_ddp_sends_early_only_what_cannot_block_the_host():
    """Its first two steps have buckets that are new, since DDP rebuilds them after the first."""
    early = []
    with StreamCheck().recording() as check:
        model = parallelise("ddp", Net(layers=4), reduce=ReducePolicy("exchange"))
        for step in range(3):
            x = data(step=step).requires_grad_()
            x.register_hook(lambda _: early.append(sum(entry[1] for entry in check.log)))
            loss = model(x)
            check.log.clear()
            loss.backward()
    assert early[:2] == [0, 0] and early[2] > 0


def test_on_a_gpu_one_microbatch_beside_two_is_an_error():
    """To get the mean, the host would have to wait for the other ranks' counts."""
    with StreamCheck().recording():
        model = shard(Net(), mp_policy=BF16, reshard_after_forward=False)
        model.set_reshard_after_backward(False)
        if dist.get_rank() == 1:
            model.set_requires_gradient_sync(False)
            model(data()).backward()
            model.set_requires_gradient_sync(True)
        with pytest.raises(RuntimeError, match="some ranks ran one microbatch and others several"):
            model(data()).backward()
