import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import shardsync
from shardsync import ReducePolicy
from shardsync._demo.meters import ReductionMeter, bytes_written
from tests.support.oracle import BF16, Net, assert_grads, backward, data, reductions, shard, twins
from tests.support.pool import mesh

OURS, STOCK = "peer", "_reduce_scatter_base_"


@pytest.mark.slow
def test_importing_changes_nothing_and_triton_is_optional():
    program = """
import sys, torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as module
from torch.optim import optimizer
before = dict(vars(module)), dict(vars(module.FSDPParamGroup))
sys.modules["triton"] = None
import shardsync
assert before == (vars(module), dict(vars(module.FSDPParamGroup)))
assert not torch.cuda.is_initialized() and not optimizer._global_optimizer_pre_hooks
assert "kernels" not in sys.modules
from shardsync._plan.policy import select_kernels
for _ in range(2):
    print(select_kernels("auto", "cuda").name)
select_kernels("triton", "cuda")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["torch"] * 2, done.stderr
    assert done.stderr.count("Triton is missing") == 1
    assert "Install triton, or use kernels='torch'" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "ring"}, "algorithm must be one of .*'exchange'"),
        ({"kernels": "cuda"}, "kernels must be one of"),
        ({"wire": "fp8"}, "wire must be one of"),
        ({"seed": 1.5}, "seed must be an int"),
        ({"watch": "yes"}, "watch must be True or False"),
        ({"algorithm": "native", "wire": "int8"}, "cannot send wire='int8'.*Use algorithm='auto'"),
    ],
)
def test_policies_are_validated(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ReducePolicy(**arguments)


@pytest.mark.parametrize("reduce", ["shardsync", True, ReducePolicy, torch])
def test_a_wrong_reduce_names_the_cure(reduce):
    with pytest.raises(TypeError, match=r"reduce=shardsync\b.*ReducePolicy"):
        shardsync.fully_shard(nn.Linear(2, 2), reduce=reduce)


ENTRY_POINTS = {
    "fully_shard": lambda: shardsync.fully_shard(nn.Linear(2, 2)),
    "attach": lambda: shardsync.attach(nn.Linear(2, 2)),
    "replicate": lambda: shardsync.replicate(nn.Linear(2, 2)),
    "HookState": lambda: shardsync.HookState(None),
}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("version", ["2.10.0", "2.17.0a0+git"])
def test_an_untested_torch_is_refused(version, entry, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    message = (
        f"2.11 to 2.16, and torch {version[:6]}.*pip install.*SHARDSYNC_ALLOW_UNTESTED_TORCH=1"
    )
    with pytest.raises(RuntimeError, match=message):
        ENTRY_POINTS[entry]()


@pytest.mark.ranks
def test_an_untested_torch_can_be_tried():
    model, single = twins(Net())
    with (
        mock.patch.object(torch, "__version__", "2.17.0"),
        mock.patch.dict(os.environ, SHARDSYNC_ALLOW_UNTESTED_TORCH="1"),
        pytest.warns(UserWarning, match="untested on torch 2.17.0"),
    ):
        shard(model)
    backward(model, single)
    assert_grads(model, single)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.utils.stateless, "_functional_call"),
        (nn.parallel.DistributedDataParallel, "_ddp_init_helper"),
        (dist.Reducer, "_reset_state"),
    ],
)
def test_a_torch_without_a_private_function_is_refused(owner, name, entry, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=f"{owner.__name__} lacks {name}.*pip install"):
        ENTRY_POINTS[entry]()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["_has_rebuilt_buckets", "_static_graph_delay_allreduce_enqueued"])
def test_a_ddp_without_a_private_attribute_is_refused_before_it_is_hooked(name):
    ddp = nn.parallel.DistributedDataParallel(Net(), static_graph=True)
    delattr(ddp, name)
    with pytest.raises(RuntimeError, match=f"DistributedDataParallel lacks {name}"):
        shardsync.attach(ddp)
    assert ddp._comm_hooks == []


def test_attach_needs_an_fsdp_module():
    with pytest.raises(ValueError, match=r"no FSDP module.*Apply fully_shard first"):
        shardsync.attach(nn.Linear(2, 2))


@pytest.mark.ranks
def test_a_private_name_that_has_moved_is_refused():
    model = shard(Net(), reduce=None)
    state = model._get_fsdp_state()
    del state._fsdp_param_group.all_reduce_grads
    with pytest.raises(RuntimeError, match="FSDPParamGroup lacks all_reduce_grads"):
        shardsync.attach(model)


@pytest.mark.ranks
def test_triton_on_the_cpu_asks_for_the_interpreter():
    triton_ops = pytest.importorskip("shardsync_kernels.triton_ops")
    model = Net()
    shardsync._plan.policy.select_kernels.cache_clear()
    with (
        mock.patch.object(triton_ops, "INTERPRETED", False),
        pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"),
    ):
        shard(model, reduce=ReducePolicy(kernels="triton"))
    assert not isinstance(model.layers[0], fsdp.FSDPModule)


@pytest.mark.ranks
def test_attach_and_detach_between_steps():
    model, single = twins(Net())
    bystander = shard(Net(), reduce=None)
    assert shard(model, fully_shard=fsdp.fully_shard) is model

    def step():
        calls = reductions(lambda: backward(model, single))
        assert_grads(model, single)
        return calls

    assert step() == [STOCK] * 3
    assert shardsync.attach(shardsync.attach(model)) is model
    assert step() == [OURS] * 3
    assert reductions(bystander(data()).backward) == [STOCK] * 3
    shardsync.attach(model.layers[0], reduce=ReducePolicy(algorithm="native"))
    assert step() == [OURS, OURS, STOCK]
    shardsync.detach(shardsync.detach(model))
    assert step() == [STOCK] * 3
    shardsync.attach(model.layers[1])
    assert step() == [OURS, STOCK, STOCK]


@pytest.mark.ranks
@pytest.mark.parametrize("change", ["attach", "detach"])
def test_attach_and_detach_keep_accumulated_gradients(change):
    model, single = twins(Net())
    shard(model, mp_policy=BF16, reduce=None if change == "attach" else shardsync)
    model.set_requires_gradient_sync(False)
    backward(model, single, 0)
    model.set_requires_gradient_sync(True)
    getattr(shardsync, change)(model)
    backward(model, single, 1)
    assert_grads(model, single, 3e-2)


@pytest.mark.ranks
@pytest.mark.parametrize(("hidden", "transport"), [(2**14, "peer"), (2**17, "group")])
def test_bf16_gradients_take_a_quarter_of_stocks_bytes(hidden, transport):
    if bytes_written() is None:
        pytest.skip("needs Linux's I/O counters")
    sent = []
    for reduce in (None, ReducePolicy(transport=transport)):
        model = Net(layers=1, hidden=hidden)
        model.layers[0][2] = nn.Sequential(nn.Linear(hidden, 8), nn.Linear(8, 6))
        meter = ReductionMeter(shard(model, mesh(dp=4), reduce=reduce, mp_policy=BF16))
        model(data()).backward()  # the ranks compare their plans in the first
        with meter.measuring(count=False):
            model(data()).backward()
        sent.append(meter.bytes)
    assert sent[1] / sent[0] == pytest.approx(0.25, abs=0.003), sent
