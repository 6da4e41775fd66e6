"""State belongs to one call, thread or process, and ends with it."""

import contextlib
import gc
import threading
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

import shardsync
from shardsync import ReducePolicy
from tests.support.launch import python
from tests.support.oracle import (
    TINY,
    WITH_DDP,
    Net,
    assert_grads,
    backward,
    data,
    in_forked_child,
    parallelise,
    twins,
)

ranks = pytest.mark.ranks(2)
UNSHARDED = pytest.mark.parametrize("how", ["replicate", "ddp"])


def train(model, single, between=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(3):
        model.zero_grad(), single.zero_grad()
        backward(model, single, step)
        assert_grads(model, single)
        optimizer.step()
        between()


@ranks
@pytest.mark.parametrize("grad", [False, True])
def test_another_threads_open_call_is_not_this_backwards(grad):
    (model, single), inside, done = twins(Net()), threading.Event(), threading.Event()
    parallelise("replicate", model)

    def act():
        with torch.set_grad_enabled(grad):
            model(data(), lambda layer, x: (inside.set(), done.wait(), x)[-1])

    actor = threading.Thread(target=act if dist.get_rank() == 0 else inside.set)
    actor.start()
    inside.wait()
    train(model, single, done.set)
    actor.join()


@ranks
def test_another_thread_may_call_the_model_during_a_backward():
    (model, single), errors = twins(Net()), []
    parallelise("replicate", model)

    def act():
        try:
            model(data())
        except RuntimeError as error:
            errors.append(error)

    def meanwhile(_):
        (actor := threading.Thread(target=act)).start()
        actor.join()

    if dist.get_rank() == 0:
        model.layers[0][0].weight.register_hook(meanwhile)
    train(model, single)
    assert not errors


@ranks
@pytest.mark.parametrize("when", ["before the forward", "before the backward"])
def test_an_interrupted_forward_has_ended(when):
    def interrupt():
        with contextlib.suppress(KeyboardInterrupt):
            model(data(), mock.Mock(side_effect=KeyboardInterrupt))

    def loss(module, x, rank):
        lone = module is model and rank == 0
        if lone and when == "before the forward":
            interrupt()
        value = module(x)
        if lone and when == "before the backward":
            interrupt()
        return value

    model, single = twins(Net())
    parallelise("replicate", model)
    for step in range(2):
        backward(model, single, step, loss)
    assert_grads(model, single)
    assert model._shardsync_replica.rounds == 2


@ranks
@pytest.mark.parametrize("end", ["disabled", "raised"])
def test_a_lone_backward_is_noticed_after_a_join_that_ended_oddly(end):
    model = parallelise("replicate", Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with contextlib.suppress(ArithmeticError), Join([model], enable=end != "disabled"):
        model(data()).backward()
        optimizer.step()
        if end == "raised":
            raise ArithmeticError
    with pytest.raises(RuntimeError, match="some ranks have stepped"):
        for step in range(5):
            model(data(step=step)).backward()
            if (dist.get_rank(), step) != (0, 1):
                optimizer.step()


@ranks
@UNSHARDED
def test_a_forked_child_that_collects_dropped_models_leaves_their_groups_alone(how):
    gc.disable()
    try:
        for _ in range(3):
            cycle = [parallelise(how, Net())]
            cycle[0](data()).backward()
            cycle.append(cycle)
        del cycle
        assert in_forked_child(gc.collect) == 0
    finally:
        gc.enable()
    model, single = twins(Net())
    train(parallelise(how, model), single)


@ranks
@UNSHARDED
def test_a_forked_child_cannot_send_in_its_parents_name(how):
    model, single = twins(Net())
    model = parallelise(how, model)
    train(model, single)

    def in_child():
        # Where autograd has a thread for a GPU, it refuses before shardsync is reached.
        refusal = "autograd's threading" if torch.cuda.is_available() else "forked from the rank"
        with pytest.raises(RuntimeError, match=refusal):
            model(data(step=5)).backward()

    assert in_forked_child(in_child) == 0
    train(model, single)


EXITS = """
import sys, threading, torch, torch.distributed as dist, shardsync
dist.init_process_group("gloo")
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
ddp = shardsync.attach(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-6))
store = dist.distributed_c10d._get_default_store()

def train():
    threading.main_thread().join()
    for _ in range(3):
        ddp(torch.ones(2, 4)).sum().backward()
    print("trained")
    if dist.get_rank() == 1:
        store.wait(["never set"])  # torchrun ends this rank once the other has exited
    model[0].weight.register_hook(lambda _: 1 / 0)
    ddp(torch.ones(2, 4)).sum().backward()

threading.excepthook = lambda hook: __import__("atexit").register(__import__("os")._exit, 3)
threading.Thread(target=train).start()
"""


@pytest.mark.slow
def test_training_outlives_the_main_thread_and_a_failed_rank_exits_with_buckets_in_flight(tmp_path):
    (tmp_path / "train.py").write_text(EXITS)
    done = python(tmp_path / "train.py", ranks=2, status=1, timeout=60, PYTHONUNBUFFERED="1")
    assert "trained" in done.stdout and "exitcode: 3" in done.stderr


class Exchanging(nn.Module):
    """Its backward has a collective of its own, and only rank 0 uses the layer above that."""

    def __init__(self):
        super().__init__()
        self.stem, self.optional, self.head = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, rank, group=None):
        x = self.stem(x)
        if group is not None:
            x.register_hook(lambda _: dist.all_reduce(torch.zeros(1), group=group))
        return self.head(x if rank else self.optional(x)).square().mean()


@ranks
@pytest.mark.parametrize("how", ["attach", "hook"])
def test_a_ddps_first_backward_waits_for_no_peer_before_it_ends(how):
    torch.manual_seed(0)
    (model, single), group = twins(Exchanging()), dist.new_group(backend="gloo")
    ddp = DDP(model, find_unused_parameters=True, bucket_cap_mb=1e-6)
    if how == "attach":
        shardsync.attach(ddp)
    else:
        ddp.register_comm_hook(shardsync.HookState(None), shardsync.ddp_hook)
    backward(ddp, single, loss=lambda m, x, rank: m(x, rank, group if m is ddp else None))
    assert_grads(model, single)


@ranks
@pytest.mark.parametrize("how", [*WITH_DDP, "the module in a stock DDP", "functional_call"])
def test_a_steady_step_searches_neither_the_heap_nor_the_stack(how):
    import torch.distributed.pipelining

    def step():
        with shardsync.no_sync(handle):
            call(data()).backward()
        call(data()).backward()
        optimizer.step()

    handle = Net()
    if how in WITH_DDP:
        handle = call = parallelise(how, handle)
    elif how == "functional_call":
        others = dict(Net().named_parameters())
        shardsync.replicate(handle, bucket_mb=TINY)
        call = lambda x: torch.func.functional_call(handle, others, (x,)) + handle(x)  # noqa: E731
    else:
        call = DDP(handle)
    optimizer = torch.optim.SGD(handle.parameters(), lr=0.1)
    step(), step()
    with (
        mock.patch.object(gc, "get_objects", side_effect=AssertionError),
        mock.patch.object(traceback, "walk_stack", side_effect=AssertionError),
    ):
        step()


@ranks
def test_watch_on_a_ddp_with_complex_parameters():
    torch.manual_seed(0)
    model = nn.Linear(6, 3, dtype=torch.complex64)
    ddp = parallelise("ddp", model, reduce=ReducePolicy(watch=True))
    loss = ddp(data() + 0j).abs().sum()
    (loss + model.bias.abs().sum() * (torch.inf if dist.get_rank() else 1)).backward()
    assert shardsync.find_nonfinite(ddp) == {"module.bias": [1]}


@ranks
@pytest.mark.slow
@UNSHARDED
def test_a_compiled_function_may_hold_the_backward(how):
    model, single = twins(Net())
    # Dynamo refuses any DDP whose buckets are under 1 MiB, so this one keeps the default size.
    model = shardsync.attach(DDP(model)) if how == "ddp" else parallelise(how, model)
    step = torch.compile(lambda x: model(x).backward(), backend="aot_eager")
    for number in range(2):
        step(data(step=number))
        sum(single(data(rank, number).double()) / 2 for rank in range(2)).backward()
    assert_grads(model, single)
