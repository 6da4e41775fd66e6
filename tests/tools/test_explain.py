import logging

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard

import shardsync
from shardsync import ReducePolicy, explain
from shardsync._demo.meters import Collectives, bytes_sent, bytes_written
from tests.support.handover import Handover, from_local, placed
from tests.support.oracle import BF16, FRONT_ENDS, Net, data, parallelise, shard
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks


def sent_by(model, gradients):
    model.zero_grad()
    loss = model(*gradients)
    dist.barrier()
    return bytes_sent(loss.backward)


@pytest.mark.parametrize("layout", ["fsdp x tp", "hsdp", "replicate x tp"])
@pytest.mark.parametrize(
    "policy", [{}, {"transport": "group"}, {"algorithm": "native"}, {"wire": "int8"}], ids=str
)
def test_its_byte_counts_are_the_bytes_sent(layout, policy):
    if bytes_written() is None:
        pytest.skip("needs Linux's I/O counters")
    on, shape = mesh(dp=2, tp=2), (512, 256)

    def build(reduce):
        if layout == "hsdp":
            model = Handover(torch.zeros(shape), torch.zeros(999, 333))
            gradients = [data(shape=p.shape) for p in model.parameters()]
            return shardsync.fully_shard(model, mesh=on, reduce=reduce, mp_policy=BF16), gradients
        model = Handover(
            *(placed(torch.zeros(shape), on["tp"], p) for p in (Shard(0), Replicate()))
        )
        wrap = shardsync.replicate if layout == "replicate x tp" else shardsync.fully_shard
        gradients = [from_local(data(shape=shape), on["tp"], Partial())] * 2
        return wrap(model, mesh=on["dp"], reduce=reduce), gradients

    ours = build(ReducePolicy(**policy))
    sent_by(*ours)
    sent = sent_by(*ours)
    with Collectives() as seen:
        plan = explain(ours[0])
    assert not seen.calls
    assert plan.bytes == pytest.approx(sent, rel=0.01)
    if layout != "replicate x tp" and not policy:
        assert plan.stock_bytes == pytest.approx(sent_by(*build(None)), rel=0.01)


def test_identical_blocks_collapse_and_a_preview_needs_no_step():
    model = shard(Net(layers=5))
    preview = str(explain(model))
    model(data()).backward()
    assert str(explain(model)) == preview
    assert len(explain(model).buckets) == 6
    assert "5 buckets of 4 parameters, numba kernels" in preview
    assert preview.count("layers.*.0.weight") == 1
    assert "exchange (the default on gloo)" in preview


def test_a_preview_changes_no_gradient():
    on, shape = mesh(dp=2, tp=2), (300, 220)  # too large to be summed over TP without need
    model = Handover(placed(torch.zeros(shape), on["tp"], Replicate()))
    explain(shardsync.replicate(model, mesh=on["dp"]))
    model(placed(data(on["dp"].get_local_rank(), shape=shape), on["tp"], Replicate())).backward()
    assert torch.equal(model.p0.grad.to_local(), (data(0, shape=shape) + data(1, shape=shape)) / 2)


def test_a_part_of_a_model_with_a_sparse_embedding():
    model = torch.nn.Sequential(torch.nn.Embedding(2, 4, sparse=True), torch.nn.Linear(4, 4))
    assert "SLOW: sparse" in str(explain(shardsync.replicate(model)[1]))


def test_steps_and_slow_paths():
    on = mesh(dp=2, tp=2)
    wanted = (Replicate(), Shard(0), Shard(0))
    model = Handover(*(placed(torch.zeros(4, 4), on["tp"], p) for p in wanted))
    shardsync.fully_shard(model, mesh=on["dp"])
    partial = from_local(torch.ones(4, 4), on["tp"], Partial())
    model(partial, partial, placed(torch.ones(4, 4), on["tp"], Shard(1))).backward()
    (bucket,) = explain(model).buckets
    assert [(p.gradient, p.parameter, p.step, bool(p.slow)) for p in bucket.parameters] == [
        ("Partial(sum)", "Replicate", "all-reduce", False),
        ("Partial(sum)", "Shard(0)", "reduce-scatter", False),
        ("Shard(1)", "Shard(0)", "redistribute", True),
    ]
    assert [t.axis for t in bucket.transfers] == ["tp", "dp", "tp"]
    assert "SLOW: DTensor redistributes" in str(explain(model))


@pytest.mark.parametrize("how", FRONT_ENDS)
def test_profiler_ranges_and_logging(how):
    model, records, logger = parallelise(how, Net()), [], logging.getLogger("shardsync")
    handler = logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        with torch.profiler.profile(experimental_config=config) as profile:
            model(data()).backward()
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    ranges = {event.name.split()[0] for event in profile.events()}
    stages = ["resolve", "bucket", "pack", "send", "reduce"]
    assert {f"shardsync::{name}" for name in stages} <= ranges
    assert any("exchange" in record.getMessage() for record in records)
