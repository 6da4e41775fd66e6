"""Accumulating over microbatches, locally and inside each host."""

import contextlib
import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import Partial, Replicate, Shard

import shardsync
from shardsync import ReducePolicy
from shardsync._demo import meters, text
from shardsync._demo import model as llama
from shardsync._tools.reducers import reducers_of
from tests.support.handover import Handover, from_local, placed
from tests.support.interpreter import quick_interpreter
from tests.support.oracle import (
    BF16,
    TORCH,
    WIDTH,
    Experts,
    Net,
    assert_grads,
    assert_near,
    backward,
    data,
    hosts,
    reductions,
    shard,
    twins,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
HOST = ReducePolicy(accumulate="host")
MODES = pytest.mark.parametrize("mode", ["local", "host"])
LAYOUTS = pytest.mark.parametrize("layout", ["aaaa", "aabb"])


def accumulate(model, single, count=3, **options):
    for step in range(count):
        model.set_requires_gradient_sync(step == count - 1)
        backward(model, single, step, **options)


@pytest.mark.parametrize("layout", ["aaaa", "aabb", "abab", "abcd"])
@pytest.mark.parametrize("transport", ["auto", "group"])
@pytest.mark.parametrize("precision", [MixedPrecisionPolicy(), BF16], ids=["fp32", "bf16"])
@pytest.mark.slow
def test_host_sums_match_a_single_process(layout, transport, precision):
    model, single = twins(Net())
    with hosts(*layout):
        shard(
            model, reduce=ReducePolicy(transport=transport, accumulate="host"), mp_policy=precision
        )
        for count in (3, 1, 2):  # without zero_grad, so that the steps add up too
            accumulate(model, single, count)
            assert_grads(model, single, 3e-2 if precision == BF16 else 1e-5)


@MODES
@LAYOUTS
@pytest.mark.parametrize("kernels", ["torch", "numba", "triton"])
@pytest.mark.slow
def test_sums_are_in_fp32(mode, layout, kernels):
    if kernels == "triton" and not pytest.importorskip("shardsync_kernels.triton_ops").INTERPRETED:
        pytest.skip("needs Triton's interpreter")
    model, policy = Handover(torch.zeros(9, 5)), ReducePolicy(kernels=kernels, accumulate=mode)
    with hosts(*layout), quick_interpreter():
        shard(model, reduce=policy, mp_policy=BF16)
        for step in range(3):
            with shardsync.no_sync(model) if step < 2 else contextlib.nullcontext():
                model(data(step=step, dtype=torch.bfloat16, shape=(9, 5))).backward()
    terms = [data(r, step, torch.bfloat16, (9, 5)) for r in range(4) for step in range(3)]
    assert_near(model.p0.grad, sum(term.double() for term in terms) / 4, 2e-7)


def live_bytes():
    time.sleep(0.2)  # gloo's thread drops a collective's tensors a moment after it has ended
    gc.collect()
    plain = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu]
    storages = [each.untyped_storage() for each in plain if each.layout is torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.skipif(meters.bytes_written() is None, reason="needs Linux")
@pytest.mark.parametrize(
    ("mode", "layout", "held", "microbatch", "across"),
    [
        ("host", "aabb", 1 / 2, 1 / 4, 1 / 4),
        ("host", "aaaa", 1 / 4, 3 / 8, 0),
        ("local", "aabb", 1, 0, 1 / 4),
    ],
)
def test_bytes_held_and_sent_as_parts_of_the_fp32_gradient(mode, layout, held, microbatch, across):
    model = Handover(torch.zeros(512, 1024))
    gradient, size = data(dtype=torch.bfloat16, shape=(512, 1024)), 512 * 1024 * 4

    def run(sync):
        """The bytes that peers read, and those written to sockets, which here lead off the host."""
        model.set_requires_gradient_sync(sync)
        loss, read = model(gradient), []
        before = meters.bytes_written()
        with meters.peer_messages(read.append):
            loss.backward()
        return sum(read), meters.bytes_written() - before

    def near(part):
        return pytest.approx(part * size, abs=size / 200)

    with hosts(*layout):
        shard(model, reduce=ReducePolicy(accumulate=mode), mp_policy=BF16)
        run(False), run(True)
    model.zero_grad()
    before = live_bytes()
    for _ in range(3):
        assert run(False) == (near(microbatch), near(0))
    assert live_bytes() - before == near(held)
    in_host, sent = run(True)
    assert sent == near(across)
    model.zero_grad()
    assert live_bytes() - before == near(0)

    report = shardsync.explain(model)
    (row,) = [each for each in report.accumulation if each.mode == mode]
    assert (row.held, row.microbatch, row.across_hosts) == tuple(
        map(near, (held, microbatch, across))
    )
    # `explain` leaves out the flags by which ranks compare their microbatches. They are padded to
    # 8 values for each rank, of which a neighbour reads half to sum them, and half as sums.
    assert row.in_host == in_host - (4 * 8 * 4 if mode == "local" and layout == "aabb" else 0)
    assert [each.mode for each in report.accumulation] == ["local", "host"]
    assert f"{row.held:,}" in str(report)


@LAYOUTS
@pytest.mark.parametrize("holds_all_reduce", [False, True])
@pytest.mark.slow
def test_hsdp(layout, holds_all_reduce):
    model, single = twins(Net())
    with hosts(*layout):
        shard(model, mesh(r=2, s=2), reduce=HOST)
        for step in range(5):
            model.set_requires_gradient_sync(step == 4 or (holds_all_reduce and step == 1))
            model.set_requires_all_reduce(step == 4)
            calls = reductions(lambda step=step: backward(model, single, step))
            assert len(calls) == 3 * (1 + (step == 4))
    assert_grads(model, single)


@MODES
@pytest.mark.parametrize("layout", ["aaaa", "abab", "aabb"])
@pytest.mark.slow
def test_a_transformer_with_sequence_parallelism(mode, layout):
    on, config = mesh(dp=2, tp=2), llama.Config(width=32, hidden=44, layers=1)
    model, single = twins(llama.Transformer(config))
    llama.tensor_parallel(model, on["tp"])
    with hosts(*layout):
        llama.shard(model, on["dp"], reduce=ReducePolicy(accumulate=mode), mp_policy=BF16)
        for step, batch in zip(range(3), text.batches(text.load(), 4, length=8)):
            model.set_requires_gradient_sync(step == 2)
            model(batch.chunk(2)[on["dp"].get_local_rank()]).backward()
            single(batch).backward()
    assert_grads(model, single, 4e-2)


def test_the_late_tp_sum_comes_once_a_step():
    on = mesh(dp=2, tp=2)
    model = Handover(*(placed(torch.zeros(6, 4), on["tp"], p) for p in (Replicate(), Shard(0))))
    shardsync.fully_shard(model, mesh=on["dp"], reduce=HOST)
    for step in range(3):
        model.set_requires_gradient_sync(step == 2)
        loss = model(*[from_local(data(step=step, shape=(6, 4)), on["tp"], Partial())] * 2)
        assert len(reductions(loss.backward)) == 2 + (step == 2)  # TP scatter, DP, and TP sum
    total = sum(data(rank, step, shape=(6, 4)) for rank in range(4) for step in range(3))
    for parameter in model.parameters():
        assert_near(parameter.grad, total / 2)


@MODES
def test_a_placement_that_changes_between_microbatches(mode):
    on = mesh(dp=2, tp=2)
    model = Handover(placed(torch.zeros(6, 4), on["tp"], Replicate()))
    shardsync.fully_shard(
        model, mesh=on["dp"], reduce=ReducePolicy(accumulate=mode), mp_policy=BF16
    )
    total = 0
    for step, placement in enumerate([Partial(), Replicate(), Partial()]):
        model.set_requires_gradient_sync(step == 2)
        terms = [data(r // 2, step, torch.bfloat16, (6, 4)) for r in range(4)]
        model(from_local(terms[dist.get_rank()], on["tp"], placement)).backward()
        total += sum(term.double() for term in terms) / (2 if placement.is_partial() else 4)
    assert_near(model.p0.grad, total, 1e-6)


@LAYOUTS
def test_expert_parallelism(layout):
    common = fsdp._fully_shard._fsdp_common
    if not hasattr(common, "ShardPlacementResult"):
        pytest.skip("this torch has no per-parameter meshes")
    sparse = mesh(dp=4)._unflatten(0, (2, 2), ("edp", "ep"))
    model = Handover(torch.zeros(5, 3), placed(torch.zeros(4, 6), sparse["ep"], Shard(0)))
    experts = common.ShardPlacementResult(
        Shard(1), common.FSDPMeshInfo(sparse["edp"], shard_mesh_dim=0)
    )
    with hosts(*layout):
        shard(model, reduce=HOST, shard_placement_fn=lambda p: experts if len(p) == 4 else None)
        for step in range(3):
            model.set_requires_gradient_sync(step == 2)
            own = from_local(data(step=step, shape=(2, 6)), sparse["ep"], Shard(0), shape=(4, 6))
            model(data(step=step, shape=(5, 3)), own).backward()

    def total(ranks, shape):
        return sum(data(rank, step, shape=shape) for rank in ranks for step in range(3))

    assert_near(model.p0.grad, total(range(4), (5, 3)) / 4)
    assert_near(model.p1.grad, torch.cat([total((ep, ep + 2), (2, 6)) / 2 for ep in (0, 1)]))


@pytest.mark.parametrize(("layout", "wires"), [("aabb", "float32, then int8"), ("aaaa", "float32")])
def test_a_narrow_wire_serves_only_between_hosts(layout, wires):
    model, single = twins(Net())
    with hosts(*layout):
        accumulate(shard(model, reduce=ReducePolicy(wire="int8", accumulate="host")), single)
    assert shardsync.explain(model).buckets[0].transfers[0].wire == wires
    assert_grads(model, single, 3e-2 if "int8" in wires else 1e-5)


@MODES
@LAYOUTS
def test_parameters_that_some_microbatches_or_ranks_do_not_use(mode, layout):
    model, single = twins(Experts())
    with hosts(*layout):
        shard(model, reduce=ReducePolicy(accumulate=mode), mp_policy=BF16)
        for rare in range(3):  # the one microbatch in which one rank uses expert 1
            model.zero_grad()
            single.zero_grad()
            for step in range(3):
                model.set_requires_gradient_sync(step == 2)
                chosen = [int((step, rank) == (rare, 3)) for rank in range(4)]
                backward(model, single, step, lambda m, x, rank, chosen=chosen: m(x, chosen[rank]))
            assert_grads(model, single, 3e-2)


@MODES
def test_a_module_that_the_last_microbatch_skips(mode):
    model, single = twins(Net())
    with hosts(*"aabb"):
        shard(model, reduce=ReducePolicy(accumulate=mode), mp_policy=BF16)
        with shardsync.no_sync(model):
            backward(model, single)
        backward(model, single, 1, lambda m, x, rank: m(x, lambda layer, x: x))
    assert_grads(model, single, 3e-2)


def test_watch_covers_every_microbatch():
    model = shard(
        Handover(torch.zeros(8), torch.zeros(8)), reduce=ReducePolicy(watch=True, accumulate="host")
    )
    for spoilt in (True, False):
        for step in range(3):
            model.set_requires_gradient_sync(step == 2)
            bad = spoilt and (step, dist.get_rank()) == (0, 2)
            model(torch.ones(8), torch.full((8,), torch.nan if bad else 1.0)).backward()
        assert shardsync.find_nonfinite(model) == ({"p1": [2]} if spoilt else {})
        model.zero_grad()


@MODES
def test_offload_and_a_divide_factor(mode):
    model, single = twins(Net())
    with hosts(*"aabb"):
        policy, offload = ReducePolicy(accumulate=mode), CPUOffloadPolicy(pin_memory=False)
        shard(model, reduce=policy, offload_policy=offload, mp_policy=BF16)
        for module in (model, *model.layers):
            module.set_gradient_divide_factor(12.0)
        accumulate(model, single)
    assert_grads(model, single, 3e-2, factor=1 / 3)


def test_stepping_in_backward():
    model, single = twins(Net())
    shardsync.step_in_backward(shard(model, reduce=HOST), torch.optim.SGD, lr=0.5)
    accumulate(model, single)
    torch.optim.SGD(single.parameters(), lr=0.5).step()
    for got, want in zip(model.parameters(), single.parameters()):
        assert_near(got, want)


@MODES
def test_several_forwards_before_their_backwards(mode):
    """From torch 2.16 the later gradients then arrive in fp32, beside sums of bf16 ones."""
    config = llama.Config(width=16, hidden=20, layers=1)
    model, single = twins(llama.Transformer(config))
    batches = [batch for _, batch in zip(range(3), text.batches(text.load(), 4, length=8))]
    with hosts(*"aabb"):
        llama.shard(model, mesh(dp=4), reduce=ReducePolicy(accumulate=mode), mp_policy=BF16)
        losses = [model(batch.chunk(4)[dist.get_rank()]) for batch in batches]
        for loss, batch in zip(losses, batches):
            model.set_requires_gradient_sync(loss is losses[-1])
            loss.backward()
            single(batch).backward()
    assert_grads(model, single, 4e-2)


@pytest.mark.skipif(TORCH < (2, 15), reason="new in torch 2.15")
@MODES
@pytest.mark.parametrize("async_op", [False, True])
def test_finalize_backward(mode, async_op):
    model, single = twins(Net())
    with hosts(*"aabb"):
        shard(model, reduce=ReducePolicy(accumulate=mode), mp_policy=BF16)
        model.set_manual_backward_finalization(True)
        for syncing in ([False] * 3, [False, True], [True, False]):
            for step, sync in enumerate(syncing):
                model.set_requires_gradient_sync(sync)
                backward(model, single, step)
            model.set_requires_gradient_sync(True)
            if handle := model.finalize_backward(async_op=async_op):
                handle.wait()
            assert_grads(model, single, 3e-2)


@MODES
def test_reset_drops_the_sums(mode):
    model, single = twins(Net())
    with shardsync.no_sync(shard(model, reduce=ReducePolicy(accumulate=mode), mp_policy=BF16)):
        model(100 * data(step=9)).backward()
    shardsync.reset(model)
    accumulate(model, single)
    assert_grads(model, single, 3e-2)


CHANGES = {
    "detach": shardsync.detach,
    "policy": lambda model: shardsync.attach(model, reduce=ReducePolicy(seed=1)),
    "host": lambda model: shardsync.attach(model, reduce=ReducePolicy(seed=1, accumulate="host")),
}


@MODES
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_change_in_mid_accumulation_loses_nothing(mode, change):
    model, single = twins(Net())
    shard(model, reduce=ReducePolicy(accumulate=mode), mp_policy=BF16)
    for step in range(4):
        model.set_requires_gradient_sync(step == 3)
        backward(model, single, step)
        if step == 1:
            refused = pytest.raises(RuntimeError, match="accumulate='host', which would be lost")
            with refused if mode == "host" else contextlib.nullcontext():
                CHANGES[change](model)
    assert_grads(model, single, 3e-2)
    CHANGES[change](model)


def test_a_parameter_frozen_in_mid_accumulation_keeps_its_sum():
    model, single = twins(Net())
    with shardsync.no_sync(shard(model, reduce=HOST)):
        backward(model, single)
    for each in (model, single):
        each.layers[0][0].weight.requires_grad_(False)
    backward(model, single, 1)
    assert_grads(model, single)


@pytest.mark.parametrize("transport", ["auto", "group"])
@pytest.mark.parametrize("odd_one", [1, 3])
def test_unequal_numbers_of_microbatches_in_a_host_are_an_error(transport, odd_one):
    model, single = twins(Net())
    shard(model, reduce=ReducePolicy(transport=transport, accumulate="host"))
    count = odd_one if dist.get_rank() == 2 else 2
    with pytest.raises(RuntimeError, match="same number of microbatches"):
        accumulate(model, single, count)
    assert all(parameter.grad is None for parameter in model.layers.parameters())
    shardsync.reset(model)
    single.zero_grad()
    accumulate(model, single)
    assert_grads(model, single)


def test_hosts_may_differ_in_their_numbers_of_microbatches():
    model, single = twins(Net())
    counts = [1, 1, 3, 3]
    with hosts(*"aabb"):
        shard(model, mesh(r=2, s=2), reduce=HOST)
        for step in range(count := counts[dist.get_rank()]):
            model.set_requires_gradient_sync(step == count - 1)
            model(data(step=step)).backward()
    for rank, count in enumerate(counts):
        sum(single(data(rank, step).double()) / 4 for step in range(count)).backward()
    assert_grads(model, single)


@pytest.mark.parametrize("transport", ["auto", "group"])
def test_ranks_that_skip_different_layers_get_an_error(transport):
    model, policy = Net(), ReducePolicy(transport=transport, accumulate="host")
    shard(model, reduce=policy, reshard_after_forward=False).set_reshard_after_backward(False)
    with shardsync.no_sync(model):
        model(data()).backward()  # gathers every layer for good
        skipped = model.layers[dist.get_rank() % 2]
        loss = model(data().requires_grad_(), lambda layer, x: x if layer is skipped else layer(x))
        with pytest.raises(RuntimeError, match="same modules"):
            loss.backward()


@pytest.mark.parametrize(
    ("layout", "sizes", "algorithm", "message"),
    [
        ("aaab", {"dp": 4}, "auto", r"hosts have \[1, 3\]"),
        ("aaab", {"r": 2, "s": 2}, "auto", r"hosts have \[1, 2\]"),
        ("aabb", {"dp": 4}, "exchange", "algorithm='auto' or 'two_level'"),
    ],
)
def test_layouts_that_cannot_be_served_raise_on_every_rank(layout, sizes, algorithm, message):
    model = shard(Net(), mesh(**sizes), reduce=ReducePolicy(algorithm, accumulate="host"))
    with hosts(*layout), pytest.raises(ValueError, match=message):
        model(data())


def test_what_cannot_accumulate_in_a_host_says_so():
    with pytest.raises(ValueError, match="is for fully_shard"):
        shardsync.replicate(Net(), reduce=HOST)
    with pytest.raises(ValueError, match="is for fully_shard"):
        shardsync.HookState(None, HOST)
    with pytest.raises(ValueError, match="algorithm='auto'"):
        ReducePolicy("native", accumulate="host")
    with pytest.raises(ValueError, match="accumulate must be one of"):
        ReducePolicy(accumulate="node")


class Peek(torch.autograd.Function):
    """Notes what backward finds on the weight. torchtitan's Linear decides by that how to add."""

    @staticmethod
    def forward(ctx, weight, seen):
        ctx.weight, ctx.seen = weight, seen
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        old = ctx.weight.grad
        ctx.seen.append((ctx.weight.grad_dtype, None if old is None else (old.dtype, old.tolist())))
        return gradient, None


class Peeking(nn.Linear):
    def forward(self, x):
        return (x @ Peek.apply(self.weight, self.seen).T).square().mean()


@pytest.mark.parametrize("algorithm", ["auto", "native"])
def test_backward_finds_the_grad_that_stock_would_show_it(algorithm):
    seen = []
    for reduce in (None, ReducePolicy(algorithm)):
        torch.manual_seed(0)
        model = shard(Peeking(WIDTH, 4, bias=False), reduce=reduce, mp_policy=BF16)
        model.seen = []
        for step in range(6):
            model.set_requires_gradient_sync(step % 3 == 2)
            model(data(step=step)).backward()
        seen.append(model.seen)
    assert seen[0] == seen[1] and len(seen[0]) == 6


def test_a_local_accumulation_keeps_no_buffers():
    model = shard(Net(), reduce=ReducePolicy(transport="group"), mp_policy=BF16)
    model(data()).backward()
    pool = reducers_of(model, "")[0].planner.pool
    assert pool.free
    with shardsync.no_sync(model):
        model(data()).backward()
    assert not pool.free


@MODES
def test_the_recipe_for_a_token_weighted_mean(mode):
    model, single = twins(nn.Sequential(*Net().layers))
    shard(model, reduce=ReducePolicy(accumulate=mode))

    def microbatches(rank):
        return [data(rank, step, shape=(1 + (rank + step) % 3, WIDTH)) for step in range(3)]

    batches = microbatches(dist.get_rank())
    tokens = torch.tensor(sum(len(batch) for batch in batches))
    dist.all_reduce(tokens)
    for batch in batches:
        model.set_requires_gradient_sync(batch is batches[-1])
        (model(batch).square().sum() * dist.get_world_size() / tokens).backward()
    everything = torch.cat([batch for rank in range(4) for batch in microbatches(rank)])
    single(everything.double()).square().sum(1).mean().backward()
    assert_grads(model, single)


@pytest.mark.parametrize(
    ("sizes", "policy"),
    [
        ({"r": 2, "s": 2}, {}),
        ({"dp": 4}, {}),
        ({"dp": 4}, {"transport": "group"}),
        ({"dp": 4}, {"algorithm": "native"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("counts", [[1, 1, 3, 3], [2, 1, 1, 1]], ids=str)
def test_local_sums_beside_ranks_that_run_one_microbatch(sizes, policy, counts):
    model, single = twins(Net())
    options = {"reduce": ReducePolicy(**policy), "reshard_after_forward": False}
    shard(model, mesh(**sizes), mp_policy=BF16, **options).set_reshard_after_backward(False)
    for step in range(count := counts[dist.get_rank()]):
        model.set_requires_gradient_sync(step == count - 1)
        model(data(step=step)).backward()
    for module in (model, *model.layers):
        module.reshard()
    for rank, count in enumerate(counts):
        sum(single(data(rank, step).double()) / 4 for step in range(count)).backward()
    assert_grads(model, single, 3e-2)


def test_a_single_microbatch_travels_narrow_after_a_step_that_accumulated():
    model, single = twins(Net())
    accumulate(shard(model, mp_policy=BF16), single)
    backward(model, single)
    assert [each.wire for each in shardsync.explain(model).buckets[0].transfers] == ["bfloat16"]
