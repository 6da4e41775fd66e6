"""What a CUDA graph needs of a step, checked on the CPU. `make gpu` captures and replays real ones.

A replay repeats the operations of the captured step. So that step must read no value on the host
and upload nothing, and every later one must make the same operations with the same arguments.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardsync
from shardsync import ReducePolicy
from shardsync._comm.shared_memory import SharedMemory
from shardsync._tools.reducers import reducers_of
from shardsync._torch import capture
from tests.support.handover import Handover, from_local, placed
from tests.support.interpreter import quick_interpreter
from tests.support.oracle import (
    BF16,
    FRONT_ENDS,
    WITH_DDP,
    Experts,
    Net,
    assert_grads,
    backward,
    data,
    hosts,
    parallelise,
    twins,
)
from tests.support.pool import mesh
from tests.support.streams import StreamCheck, no_host_synchronisation
from tests.support.towers import Towers

pytestmark = [pytest.mark.ranks, pytest.mark.slow]
EACH_FRONT_END = pytest.mark.parametrize("how", FRONT_ENDS)


def capturing():
    return mock.patch.object(capture, "capturing", lambda: True)


class Trace(TorchDispatchMode):
    """Every operation and Triton launch, with its arguments but for their addresses."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def note(self, name, arguments):
        def describe(value):
            if isinstance(value, torch.Tensor):
                return value.shape, value.dtype
            return repr(value) if isinstance(value, int | float | torch.dtype) else type(value)

        self.calls.append((str(name), *map(describe, tree_leaves(arguments))))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        assert func.overloadpacket.__name__ != "_local_scalar_dense"
        if not func.is_view and func.namespace != "profiler":
            self.note(func, (args, kwargs))
        return func(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def launches(self):
        launch = pytest.importorskip("shardsync_kernels.triton_ops").launch
        start = launch.start

        def is_table(argument):
            return type(argument) is tuple and all(type(word) is int for word in argument)

        def noting(kernel, grid, arguments, *constants):
            tags = [[w & 15 for w in a] if is_table(a) else a for a in arguments]
            self.note(kernel.fn.__name__, (grid, tags, constants))
            start(kernel, grid, arguments, *constants)

        with mock.patch.object(launch, "start", noting):
            yield


def captured(step, triton=False):
    """Warm `step` up, and run it twice as if captured. Gives both results."""
    step()
    traces, results = [Trace(), Trace()], []
    for trace in traces:
        launches = trace.launches() if triton else contextlib.nullcontext()
        with capturing(), no_host_synchronisation(allow_numpy=triton), launches, trace:
            results.append(step())
    for first, second in zip(traces[0].calls, traces[1].calls, strict=True):
        assert first == second, (first, second)
    return results


def local_gradients(model):
    found = [p.grad for p in model.parameters() if p.grad is not None]
    return torch.cat([(g.to_local() if isinstance(g, DTensor) else g).flatten() for g in found])


@EACH_FRONT_END
@pytest.mark.parametrize(
    "policy",
    [
        {},
        {"algorithm": "native"},
        {"transport": "peer"},
        {"algorithm": "two_level", "wire": "int8", "watch": True},
        {"kernels": "triton", "wire": "bf16"},
        {"wire": "hadamard8"},
    ],
    ids=str,
)
def test_a_steady_step_with_an_unused_parameter_and_clipping(how, policy):
    triton, narrow = "kernels" in policy, "wire" in policy
    if triton and not pytest.importorskip("shardsync_kernels.triton_ops").INTERPRETED:
        pytest.skip("needs Triton's interpreter")
    (model, single), x = twins(Experts()), data()

    def step():
        model.zero_grad()
        model(x, dist.get_rank() % 2).backward()
        shardsync.clip_grad_norm_(model, 1e-2)
        return local_gradients(model)

    with hosts(*"aabb"), quick_interpreter(), StreamCheck().recording() as check:
        parallelise(how, model, reduce=ReducePolicy(**policy))
        results = captured(step, triton)
    assert not check.races
    sum(single(data(rank).double(), rank % 2) / 4 for rank in range(4)).backward()
    nn.utils.clip_grad_norm_(single.parameters(), 1e-2)
    assert_grads(model, single, 3e-2 if narrow else 1e-5)
    if dist.get_rank() == 0:  # the same operations, and yet other noise
        assert torch.equal(*results) != narrow


@pytest.mark.parametrize(
    "policy",
    [{"algorithm": "native"}, {}, {"transport": "peer"}, {"wire": "int8"}, {"wire": "hadamard8"}],
    ids=str,
)
def test_a_steady_step_of_an_attached_ddp(policy):
    (model, single), x = twins(Net()), data()

    def step():
        model.zero_grad()
        ddp(x).backward()
        return local_gradients(model)

    with StreamCheck().recording() as check:
        ddp = parallelise("ddp", model, reduce=ReducePolicy(**policy))
        step()  # DDP rebuilds its buckets after this one
        results = captured(step)
    assert not check.races
    sum(single(data(rank).double()) / 4 for rank in range(4)).backward()
    assert_grads(model, single, 3e-2 if "wire" in policy else 1e-5)
    assert torch.equal(*results) != ("wire" in policy)


@pytest.mark.parametrize("how", WITH_DDP)
def test_a_steady_step_on_two_streams(how):
    x = data()

    def step():
        model.zero_grad()
        model(x).backward()
        return local_gradients(model)

    with StreamCheck().recording() as check:
        options = {"reshard_after_forward": False} if how == "fully_shard" else {}
        model = parallelise(how, Towers(for_ddp=how == "ddp"), **options)
        eager = step()
        results = captured(step)
    assert not check.races and all(torch.equal(result, eager) for result in results)


def test_an_attached_ddp_that_was_not_warmed_up_is_refused():
    ddp = parallelise("ddp", Net())
    loss = ddp(data())
    with capturing(), pytest.raises(RuntimeError, match=r"CUDA graph\. Run the same step eagerly"):
        loss.backward()


@EACH_FRONT_END
def test_a_replay_and_an_eager_step_may_meet_in_peer_memory(how):
    """Three buckets are an odd number, so the buffers' turns would differ from step to step."""
    (model, single), seen, barrier = twins(Net()), [], SharedMemory.barrier

    def noting(memory, tag):
        seen.append(tag)
        barrier(memory, tag)

    def step():
        seen.clear()
        backward(model, single)
        assert_grads(model, single)
        lanes = [lane for each in pool.peers.values() for lane in each.lanes.values()]
        assert [(lane._turn, lane._passed) for lane in lanes] == [(0, None)]
        return list(seen)

    with StreamCheck().recording(), mock.patch.object(SharedMemory, "barrier", noting):
        parallelise(how, model, reduce=ReducePolicy(transport="peer"))
        backward(model, single)
        pool = reducers_of(model, "")[0].buckets()[0][0].resources.pool
        eager = step()
        assert eager[-1] < 0 <= min(eager[:-1]), eager
        with capturing() if dist.get_rank() % 2 else contextlib.nullcontext():
            assert step() == step() == eager


def test_a_graph_cannot_take_over_peer_memory_in_the_middle_of_a_step():
    model = parallelise("fully_shard", Net(), reduce=ReducePolicy(transport="peer"))
    model.set_is_last_backward(False)
    model(data()).backward()
    with capturing(), pytest.raises(RuntimeError, match="End the warm-up with a last backward"):
        model(data()).backward()


@EACH_FRONT_END
def test_a_steady_step_with_tensor_parallelism_and_accumulation(how):
    on = mesh(dp=2, tp=2)
    model = Handover(*(placed(torch.zeros(4, 6), on["tp"], p) for p in (Replicate(), Shard(0))))
    gradient = from_local(data(dtype=torch.bfloat16), on["tp"], Partial())

    def step():
        model.zero_grad()
        with shardsync.no_sync(model):
            model(gradient, gradient).backward()
        model(gradient, gradient).backward()

    with StreamCheck().recording():
        options = {"mp_policy": BF16} if how == "fully_shard" else {}
        getattr(shardsync, how)(model, mesh=on["dp"], **options)
        captured(step)
    want = sum(data(rank, dtype=torch.bfloat16).float() for rank in range(4))
    for parameter in model.parameters():
        torch.testing.assert_close(parameter.grad.full_tensor(), want)


@pytest.mark.parametrize("marked", [False, True])
def test_a_grad_that_a_graph_adds_to_stays_where_it_is(marked):
    on = mesh(dp=2, tp=2)
    model = Handover(placed(torch.zeros(4, 6), on["tp"], Replicate()), torch.zeros(4, 6))
    if marked:
        shardsync.mark_partial(model.p1, on["tp"])
    shardsync.replicate(model, mesh=on["dp"])
    gradients = from_local(data(), on["tp"], Partial()), data()

    def step():
        model(*gradients).backward()
        return [model.p0.grad.to_local().data_ptr(), model.p1.grad.data_ptr()]

    step()
    with capturing():
        assert step() == step()
    torch.testing.assert_close(model.p0.grad.to_local(), 1.5 * sum(map(data, range(4))))


def test_a_graph_does_not_add_to_a_grad_that_was_scattered():
    on = mesh(dp=2, tp=2)
    model = Handover(placed(torch.zeros(4, 6), on["tp"], Shard(0)))
    gradient = from_local(data(), on["tp"], Partial())
    shardsync.replicate(model, mesh=on["dp"])(gradient).backward()
    with capturing(), pytest.raises(RuntimeError, match="set_to_none=True"):
        model(gradient).backward()


def test_an_unused_parameter_under_a_communication_hook():
    model, single = twins(Experts())
    shardsync.register_comm_hook(shardsync.replicate(model), None, allreduce_hook)
    x = data()
    for _ in range(2):  # the first fixes the buckets' order
        model(x, 0).backward()
        model.zero_grad()
    with capturing(), no_host_synchronisation():
        model(x, 0).backward()
    sum(single(data(rank).double(), 0) / 4 for rank in range(4)).backward()
    assert_grads(model, single)


@EACH_FRONT_END
@pytest.mark.parametrize("change", ["gains", "loses"])
def test_a_replay_notices_that_a_peer_uses_other_parameters(how, change):
    model = getattr(shardsync, how)(Handover(torch.zeros(4), torch.zeros(4)), mesh=mesh(dp=4))
    x, eager = data(shape=(4,)), dist.get_rank() == 3
    model(x, x if eager and change == "loses" else None).backward()
    model.zero_grad()
    if eager:
        model(x, x if change == "gains" else None).backward()
        return
    with capturing(), pytest.raises(RuntimeError, match="other ranks use other parameters"):
        model(x, None).backward()


@EACH_FRONT_END
@pytest.mark.parametrize("warm", ["never", "forward only", "with other parameters"])
def test_a_step_that_was_not_warmed_up_is_refused(how, warm):
    model = parallelise(how, Experts())
    if warm != "never":
        loss = model(data(), 1)
        if warm != "forward only":
            loss.backward()
            model.zero_grad()
    with capturing(), pytest.raises(RuntimeError, match=r"CUDA graph\. Run the same step eagerly"):
        model(data(), 0).backward()


def sparse():
    model = shardsync.replicate(nn.Embedding(5, 2, sparse=True))
    return lambda: model(torch.tensor([1])).sum().backward()


def offloaded():
    model = parallelise("fully_shard", Net(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    return lambda: model(data()).backward()


def second_order():
    model = shardsync.replicate(Net())
    return lambda: model(data()).backward(create_graph=True)


def after_backward(tool):
    model, single = twins(Net())
    backward(shardsync.replicate(model, reduce=ReducePolicy(watch=True)), single)
    return lambda: tool(model)


@pytest.mark.parametrize(
    ("case", "cure"),
    [
        ("sparse", "sparse=False"),
        ("offload", "Remove offload_policy"),
        ("create_graph", "Run that step eagerly"),
        ("error_if_nonfinite", "Check the returned norm"),
        ("check_replicas", "after the replay"),
        ("find_nonfinite", "after the replay"),
    ],
)
def test_what_cannot_be_captured_names_the_cure(case, cure):
    run = {
        "sparse": sparse,
        "offload": offloaded,
        "create_graph": second_order,
        "error_if_nonfinite": lambda: after_backward(
            lambda model: shardsync.clip_grad_norm_(model, 1, error_if_nonfinite=True)
        ),
    }.get(case, lambda: after_backward(getattr(shardsync, case)))()
    run()
    with capturing(), pytest.raises(RuntimeError, match=f"CUDA graph.*{cure}"):
        run()


def test_what_a_graph_reads_is_never_freed():
    uploads, cpu = capture.Uploads("a test"), torch.device("cpu")
    first = uploads.get((1, 2), torch.int64, cpu)
    with capturing():
        uploads.get((1, 2), torch.int64, cpu)
    for value in range(100):
        uploads.get((value, -1), torch.int64, cpu)
    assert len(uploads._tensors) <= 64 and capture._kept[id(first)] is first
