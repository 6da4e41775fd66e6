"""Whatever has a gradient is reduced, however the ranks differ, or else all of them raise."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.tensor import Partial, Shard
from torch.utils.checkpoint import checkpoint

import shardsync
from shardsync import ReducePolicy, mark_partial, replicate
from shardsync._demo.meters import Collectives
from tests.support.handover import Handover, from_local, placed
from tests.support.oracle import (
    WIDTH,
    Experts,
    Net,
    assert_grads,
    assert_near,
    backward,
    data,
    dp_ranks,
    twins,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
HOOKED = pytest.mark.parametrize("hook", [False, True], ids=["plain", "hook"])


def replicated(model, hook=False, **options):
    model, single = twins(model)
    replicate(model, **{"bucket_mb": 1e-6, **options})
    if hook:
        shardsync.register_comm_hook(model, None, allreduce_hook)
    return model, single


def adapter(model, x, expert):
    """Switches one expert on, and freezes the others."""
    for index, each in enumerate(model.experts):
        each.requires_grad_(index == expert)
    return model(x, expert)


def eager_backward(model, single, step, loss):
    """`backward`, for a loss that changes the model or runs a backward of its own."""
    loss(model, data(step=step), dist.get_rank(), 1).backward()
    for rank in range(4):
        (loss(single, data(rank, step).double(), rank, 1 / 4) / 4).backward()


@HOOKED
@pytest.mark.parametrize("frozen_at_first", [False, True])
def test_an_adapter_that_is_trainable_only_under_no_sync(hook, frozen_at_first):
    model = Experts()
    model.experts[1:].requires_grad_(not frozen_at_first)
    model, single = replicated(model, hook)
    for step, (quiet, last) in enumerate([(1, 0), (0, 0), (2, 1), (1, 0)]):
        with shardsync.no_sync(model):
            eager_backward(model, single, step, lambda m, x, r, _, e=quiet: adapter(m, x, e))
        eager_backward(model, single, 9, lambda m, x, r, _, e=last: adapter(m, x, e))
        assert_grads(model, single)
        model.zero_grad(), single.zero_grad()


@HOOKED
def test_ranks_switch_on_different_adapters_and_soon_plan_no_more(hook):
    model = Experts()
    model.experts[1:].requires_grad_(False)
    model, single = replicated(model, hook)
    for step in range(6):
        with Collectives() as seen:
            eager_backward(
                model, single, step, lambda m, x, r, _, s=step: adapter(m, x, (r // 2 + s) % 3)
            )
        assert_grads(model, single)  # nothing is zeroed, so each step adds to the last
    assert not [name for name in seen.calls if "gather" in name]


def test_a_parameter_that_is_frozen_everywhere_is_no_longer_sent():
    model, single = replicated(Net())
    for each in (model, single):
        each.layers.requires_grad_(False)
    for step in range(2):
        backward(model, single, step)
    assert_grads(model, single)
    names = [p.name for bucket in shardsync.explain(model).buckets for p in bucket.parameters]
    assert sorted(names) == ["out.bias", "out.weight"]


@HOOKED
def test_ranks_reuse_a_layer_a_different_number_of_times(hook):
    model, single = replicated(Net(), hook)
    for step in range(4):

        def loss(model, x, rank, step=step):
            x = model.layers[0](x)
            for _ in range(1 + (rank == step) * step):
                x = checkpoint(model.layers[1], x, use_reentrant=True)
            return model.out(x).square().mean()

        backward(model, single, step, loss)
        assert_grads(model, single)


class Chunked(Net):
    """Runs a backward for each chunk of the loss, inside forward."""

    def forward(self, x, chunks, scale):
        hidden = self.layers[0](x)
        cut = hidden.detach().requires_grad_()
        for part in cut.chunk(chunks) if chunks else ():
            (self.out(part).square().sum() * scale).backward()
        return (hidden * (cut.grad / scale if chunks else 1)).sum()


@pytest.mark.parametrize("chunks", [(1, 2, 4, 2), (0, 2, 0, 1)], ids=str)
def test_forward_runs_a_different_number_of_backward_passes(chunks):
    model, single = replicated(Chunked())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, single)]
    for step in range(3):
        eager_backward(model, single, step, lambda m, x, r, scale: m(x, chunks[r], scale))
        assert_grads(model, single)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_a_whole_step_inside_forward_sees_reduced_gradients():
    class Manual(Net):
        def forward(self, x):
            super().forward(x).backward()
            return self.out.bias.grad.clone()

    model, single = replicated(Manual())
    got = model(data())
    for rank in range(4):
        want = single(data(rank).double())
    assert_near(got, want / 4)


@pytest.mark.parametrize("at", [0, 2])
def test_a_backward_on_one_rank_alone_raises_everywhere_by_the_next_step(at):
    model = replicate(Net())
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.1), 0
    with pytest.raises(RuntimeError, match=r"shardsync\.no_sync"):
        for step in range(5):
            if (dist.get_rank(), step) == (1, at):
                model(data().requires_grad_()).backward()
            optimizer.zero_grad()
            model(data(step=step)).backward()
            optimizer.step()
            steps += 1
    assert steps == at + (dist.get_rank() != 1)


def test_a_backward_on_one_rank_alone_raises_also_if_steps_move_no_weight():
    model = replicate(Net())
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0), 0
    with pytest.raises(RuntimeError, match=r"shardsync\.no_sync"):
        for step in range(4):
            if (dist.get_rank(), step) == (1, 1):
                model(data()).backward()
            model(data(step=step)).backward()
            optimizer.step()
            steps += 1
    assert steps == 1 + (dist.get_rank() != 1)


def test_one_rank_alone_may_have_the_optimiser():
    model, single = replicated(Net())
    optimizer = None if dist.get_rank() else torch.optim.SGD(model.parameters(), lr=0)
    for step in range(3):
        backward(model, single, step)
        assert_grads(model, single)
        if optimizer:
            optimizer.step()


def test_one_rank_may_step_and_send_its_weights():
    model, single = replicated(Net())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, single)]
    for step in range(3):
        backward(model, single, step)
        assert_grads(model, single)
        for optimizer in optimizers[dist.get_rank() > 0 :]:
            optimizer.step()
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)


def test_one_rank_may_step_before_training_as_a_checkpoint_does():
    model, single = replicated(Net())
    optimizer = torch.optim.Adam(model.parameters())
    if dist.get_rank() == 0:
        optimizer.step()
    backward(model, single)
    assert_grads(model, single)


def test_a_stray_backward_is_noticed_after_a_step_that_changes_nothing():
    model = replicate(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.raises(RuntimeError, match=r"shardsync\.no_sync"):
        if dist.get_rank() == 1:
            model(data()).backward()
        for step in range(5):
            model(data(step=step)).backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] = 0.1


def test_a_layer_that_only_one_rank_gains_raises_everywhere():
    model = replicate(Net())
    if dist.get_rank() == 2:
        model.layers.append(nn.Linear(WIDTH, WIDTH))
    with pytest.raises(RuntimeError, match=r"the ranks differ.*on some ranks only"):
        model(data()).backward()


def test_a_freeze_with_two_models_in_either_order():
    (a, single_a), (b, single_b) = replicated(Net()), replicated(Net())
    pair, singles = nn.ModuleList([a, b]), nn.ModuleList([single_a, single_b])

    def loss(pair, x, rank):
        return sum(pair[index](x * (1 + index)) for index in ([0, 1] if rank % 2 else [1, 0]))

    for step in range(4):
        for each in (*pair, *singles):
            each.out.requires_grad_(step != 1)
        backward(pair, singles, step, loss)
        assert_grads(pair, singles)


@pytest.mark.parametrize("timing", [True, "before_forward"])
def test_a_buffer_that_one_rank_resizes_is_left_to_it(timing):
    model = Net()
    model.register_buffer("cache", torch.zeros(2))
    model.register_buffer("count", torch.zeros(2))
    replicate(model, broadcast_buffers=timing)
    model.cache = torch.full((2 + (dist.get_rank() == 1),), float(dist.get_rank()))
    model.count += dist.get_rank() + 1
    model(data()).backward()
    assert model.cache.unique().tolist() == [dist.get_rank()] and model.count.tolist() == [1, 1]


@pytest.mark.parametrize("change", ["cast", "round trip", "thaw", "mark"])
@pytest.mark.parametrize("through", ["call", "forward"])
def test_a_mark_holds_however_the_model_was_changed_or_called(change, through):
    on, model = mesh(dp=2, tp=2), Handover(torch.zeros(3), torch.zeros(3))
    model.p1.requires_grad_(change != "thaw")
    if change != "mark":
        mark_partial(model.p1, on["tp"])
    replicate(model, mesh=on["dp"])
    {
        "cast": model.double,
        "round trip": lambda: model.double().float(),
        "thaw": lambda: model.requires_grad_(True),
        "mark": lambda: mark_partial(model.p1, on["tp"]),
    }[change]()
    call, x = model if through == "call" else model.forward, data(shape=(3,), dtype=model.p1.dtype)
    for step in range(1, 4):
        call(torch.ones_like(x), x).backward()
        assert_near(model.p1.grad, step * sum(data(rank, shape=(3,)) for rank in range(4)) / 2)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_sharded_gradient_takes_further_partial_ones(rows):
    on = mesh(dp=1, tp=4)
    model = replicate(Handover(placed(torch.zeros(rows, 2), on["tp"], Shard(0))), mesh=on["dp"])
    for step in range(2):
        model(from_local(data(step=step, shape=(rows, 2)), on["tp"], Partial())).backward()
    assert_near(model.p0.grad, sum(data(r, s, shape=(rows, 2)) for r in range(4) for s in range(2)))


@pytest.mark.parametrize("route", ["plain", "hook", "create_graph"])
@pytest.mark.parametrize("sparse", [False, True])
def test_every_route_takes_the_tp_sum_and_is_watched(route, sparse):
    on, table = mesh(dp=2, tp=2), nn.Embedding(3, 1, sparse=sparse)
    mark_partial(table, on["tp"])
    replicate(table, mesh=on["dp"], reduce=ReducePolicy(watch=True))
    if route == "hook":
        shardsync.register_comm_hook(table, on.get_group("dp"), allreduce_hook)
    for value, found in (
        (dist.get_rank(), {}),
        (torch.nan if dist.get_rank() == 3 else 1, {"weight": [3]}),
    ):
        table.zero_grad()
        (table(torch.tensor([1])) * value).sum().backward(create_graph=route == "create_graph")
        assert shardsync.find_nonfinite(table) == found
        assert found or table.weight.grad.to_dense().flatten().tolist() == [0, 3, 0]


def test_second_derivatives_with_tensor_parallelism():
    on = mesh(dp=2, tp=2)
    model = replicate(Handover(placed(torch.ones(2), on["tp"], Shard(0))), mesh=on["dp"])
    rank, _ = dp_ranks(on["dp"])
    # In torch 2.11 the backward of `to_local` cuts the graph, so it comes last.
    (model.p0**3 * (1 + 2 * rank)).to_local().sum().backward(create_graph=True)
    slope, model.p0.grad = model.p0.grad, None
    slope.to_local().square().sum().backward()
    assert (
        slope.full_tensor().tolist() == [6, 6] and model.p0.grad.full_tensor().tolist() == [144] * 2
    )


def test_a_hook_never_blocks_backward():
    """Rank 0 fills its buckets before a collective in backward, and the other ranks after it."""
    group, (model, single) = dist.new_group(backend="gloo"), replicated(Experts())
    shardsync.register_comm_hook(model, group, allreduce_hook)

    def loss(each, x, rank):
        hidden = each.experts[0](x)
        if each is model:
            hidden.register_hook(lambda _: dist.barrier())
        return each(hidden, 2 if rank == 0 else 1)

    for step in range(3):
        backward(model, single, step, loss)
    assert_grads(model, single)


@pytest.mark.parametrize("how", ["replicate", "fully_shard"])
def test_a_zero_bubble_schedule_is_right_or_refused(how):
    on = mesh(pp=2, dp=2)
    model, single = twins(nn.Sequential(*Net(layers=4).layers))
    mine, (rank, world) = range(on["pp"].get_local_rank(), 4, 2), dp_ranks(on["dp"])
    example, stages = torch.zeros(1, WIDTH, requires_grad=True), []
    for index in mine:
        if how == "fully_shard":
            shardsync.fully_shard(model[index][2], mesh=on["dp"], reshard_after_forward=True)
        getattr(shardsync, how)(model[index], mesh=on["dp"])
        stages.append(
            pipelining.PipelineStage(
                model[index], index, 4, torch.device("cpu"), example if index else example.detach(),
                example, group=on.get_group("pp"),
            )
        )  # fmt: skip
    loss = nn.functional.mse_loss
    if how == "fully_shard":  # one stage alone, so that no other waits for it in vain
        stage = stages[-1]
        output = stage.forward_maybe_with_nosync(data(rank).requires_grad_())
        with pytest.raises(RuntimeError, match="Pass reshard_after_forward=False"):
            stage.backward_maybe_with_nosync("input", {"stage_output": (output,)})
        return
    runner = pipelining.ScheduleInterleavedZeroBubble(stages, 4, loss_fn=loss)
    for step in range(2):
        model.zero_grad(), single.zero_grad()
        runner.step(*[data(rank, step)][: 0 in mine], target=data(rank, 7))
        for r in range(world):
            (loss(single(data(r, step).double()), data(r, 7).double()) / world).backward()
        for index in mine:
            assert_grads(model[index], single[index])
