"""Accumulation, precision and the rest of FSDP2's arguments and setters."""

import copy
import dataclasses
import inspect
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict
from torch.distributed import fsdp
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

import shardsync
from shardsync import ReducePolicy
from tests.support.oracle import (
    BF16,
    Experts,
    Net,
    assert_grads,
    backward,
    data,
    everyones,
    reductions,
    shard,
    twins,
    whole,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks
F16, B16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize("how", ["sync", "set_requires_gradient_sync", "no_sync"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation(how, set_to_none):
    model, single = twins(Net())
    shard(model)
    for step in (0, 2):
        if how == "no_sync":
            with shardsync.no_sync(model):
                assert not reductions(lambda step=step: backward(model, single, step))
        else:
            model.set_requires_gradient_sync(how == "sync")
            backward(model, single, step)
            model.set_requires_gradient_sync(True)
        backward(model, single, step + 1)
        assert_grads(model, single)
        model.zero_grad(set_to_none)
        single.zero_grad(set_to_none)


@pytest.mark.parametrize("algorithm", ["exchange", "native"])
@pytest.mark.parametrize(
    ("stored", "compute", "reduce"),
    [
        (F32, B16, None),
        (F32, B16, B16),
        (F32, B16, F32),
        (F32, F16, None),
        (F32, F16, F32),
        (F32, None, B16),
        (F32, F16, B16),
        (B16, None, None),
        (B16, None, F32),
    ],
    ids=str,
)
def test_mixed_precision(stored, compute, reduce, algorithm):
    model, single = twins(Net().to(stored))
    policy = MixedPrecisionPolicy(compute, reduce, output_dtype=compute or stored)
    shard(model, mp_policy=policy, reduce=ReducePolicy(algorithm))
    with shardsync.no_sync(model):
        backward(model, single, 0, dtype=stored)
    backward(model, single, 1, dtype=stored)
    backward(model, single, 2, dtype=stored)
    assert_grads(model, single, 3e-2 if B16 in (stored, compute, reduce) else 4e-3)


def test_fp16_with_a_gradient_scaler():
    model, single = twins(Net())
    shard(model, mp_policy=MixedPrecisionPolicy(F16, F32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    before = [whole(parameter).clone() for parameter in model.parameters()]
    overflow = 1e6 if dist.get_rank() == 2 else 1
    scaler.scale(model(data()).float() * overflow).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 128
    assert all(map(torch.equal, before, map(whole, model.parameters())))
    optimizer.zero_grad()
    backward(model, single, loss=lambda model, x, rank: scaler.scale(model(x).float()))
    scaler.unscale_(optimizer)
    assert_grads(model, single, 4e-3, factor=1 / 128)


def test_cpu_offload():
    model, single = twins(Experts())
    shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False))
    for step in range(2):
        backward(model, single, step, lambda model, x, rank: model(x, rank % 2))
        assert_grads(model, single)


def test_frozen_and_ignored_parameters():
    model, single = twins(Net())
    for each in (model, single):
        each.layers[0].requires_grad_(False)
        each.layers[1][0].bias.requires_grad_(False)
    local = copy.deepcopy(model)
    shard(model, ignored_params={model.out.bias})
    assert len(reductions(model(data(step=9)).backward)) == 2
    for step in range(2):
        for each in (model, single, local):
            each.zero_grad()
        backward(model, single, step)
        local(data(step=step)).backward()
        single.out.bias.grad = local.out.bias.grad.double()
        assert_grads(model, single)
        for each in (model, single):  # thaw one layer and freeze another
            each.layers[0].requires_grad_(True)
            each.layers[1][2].requires_grad_(False)


def test_meta_device_initialisation():
    with torch.device("meta"):
        model = Net()
    shard(model).to_empty(device="cpu")
    single = Net().double()
    options = dcp.state_dict.StateDictOptions(full_state_dict=True)
    dcp.state_dict.set_model_state_dict(model, Net().state_dict(), options=options)
    backward(model, single)
    assert_grads(model, single)


@pytest.mark.parametrize("reshard", [None, True, False, 2])
def test_reshard_after_forward(reshard):
    model, single = twins(Net(hidden=12))
    shard(model, reshard_after_forward=reshard)
    backward(model, single)
    assert_grads(model, single)


@pytest.mark.parametrize("algorithm", ["exchange", "native"])
@pytest.mark.parametrize("force_sum", [False, True])
@pytest.mark.parametrize("sizes", [{"dp": 4}, {"r": 2, "s": 2}, {"r": 4, "s": 1}], ids=str)
def test_set_gradient_divide_factor(sizes, force_sum, algorithm):
    model, single = twins(Net(layers=0))
    shard(model, mesh(**sizes), reduce=ReducePolicy(algorithm))
    for factor in (8, 3):  # changed in the middle of training
        model.set_gradient_divide_factor(factor)
        model.set_force_sum_reduction_for_comms(force_sum)
        backward(model, single)
        assert_grads(model, single, factor=4 / factor)
        model.zero_grad()
        single.zero_grad()


SETTERS = {
    "set_is_last_backward": lambda m, last: m.set_is_last_backward(last),
    "set_reshard_after_backward": lambda m, last: m.set_reshard_after_backward(last),
    "set_reshard_after_forward": lambda m, last: m.set_reshard_after_forward(last),
    "set_modules_to_forward_prefetch": lambda m, _: m.set_modules_to_forward_prefetch([*m.layers]),
    "set_modules_to_backward_prefetch": lambda m, _: m.set_modules_to_backward_prefetch(
        [*m.layers]
    ),
    "set_post_optim_event": lambda m, _: m.set_post_optim_event(torch.cpu.Event()),
    "set_unshard_in_backward": lambda m, last: m.set_unshard_in_backward(last),
    "set_reduce_scatter_divide_factor": lambda m, _: m.set_reduce_scatter_divide_factor(4),
    "set_reduce_scatter_max_input_buffers": lambda m, _: m.set_reduce_scatter_max_input_buffers(3),
    "set_separate_reduce_scatter_group": lambda m, last: m.set_separate_reduce_scatter_group(last),
    "set_custom_all_gather": lambda m, _: m.set_custom_all_gather(comms().DefaultAllGather()),
    "set_keep_unsharded_storage": lambda m, last: m.set_keep_unsharded_storage(not last),
    "set_unshard_in_current_stream": lambda m, last: m.set_unshard_in_current_stream(not last),
    "get_all_gather_copy_in_stream": lambda m, _: m.get_all_gather_copy_in_stream(),
    "unshard": lambda m, _: m.unshard(),
    "reshard": lambda m, _: m.reshard(),
}
REFUSED = {
    "set_custom_all_reduce": lambda m: m.set_custom_all_reduce(object()),
    "set_reduce_scatter_input_fn": lambda m: m.set_reduce_scatter_input_fn(lambda *_, **__: None),
    "set_custom_reduce_scatter": lambda m: m.set_custom_reduce_scatter(object()),
    "set_allocate_memory_from_process_group_for_comm": lambda m: (
        m.set_allocate_memory_from_process_group_for_comm(True)
    ),
    # The real setter needs NCCL. This is the object that it installs.
    "set_symm_mem_for_comm": lambda m: m.set_custom_reduce_scatter(
        object.__new__(comms().SymmMemReduceScatter)
    ),
}
TESTED_ELSEWHERE = {
    "finalize_backward",
    "reset_iter_state",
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
    assert methods <= {*SETTERS, *REFUSED, *TESTED_ELSEWHERE}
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
    model, single = twins(Net())
    shard(model)
    backward(model, single)
    for step in (1, 2):
        SETTERS[setter](model, step == 2)
        backward(model, single, step)
    assert_grads(model, single)


@pytest.mark.parametrize("setter", REFUSED)
def test_setters_that_replace_the_reduce_scatter_are_refused(setter):
    needs(setter)
    model = shard(Net(), mesh(r=2, s=2))
    REFUSED[setter](model)
    with pytest.raises(NotImplementedError, match=f"{setter} was called on .*shardsync.detach"):
        model(data())


@pytest.mark.parametrize("setter", ["set_custom_all_reduce", "set_reduce_scatter_input_fn"])
def test_a_refused_setter_can_be_undone(setter):
    needs(setter)
    model, single = twins(Net())
    REFUSED[setter](shard(model, mesh(r=2, s=2)))
    getattr(model, setter)(None)
    backward(model, single)
    assert_grads(model, single)


def test_set_reduce_scatter_unused_params_gives_zeros_as_stock_does():
    needs("set_reduce_scatter_unused_params")
    model = shard(Experts())
    model.set_reduce_scatter_unused_params(True)
    model(data(), 0).backward()
    assert not whole(model.experts[2].weight.grad).any()


def test_post_accumulate_grad_hooks_see_the_reduced_gradient_once():
    model, single = twins(Experts())
    shard(model)
    seen = []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p, name=name: seen.append((name, p.grad.to_local().clone()))
        )
    backward(model, single, loss=lambda model, x, rank: model(x, rank % 2))
    final = {n: p.grad.to_local() for n, p in model.named_parameters() if p.grad is not None}
    assert len(seen) == 4
    torch.testing.assert_close(dict(seen), final, rtol=0, atol=0)
    assert_grads(model, single)


@pytest.mark.parametrize("saver", ["shardsync", "stock"])
def test_checkpoints_load_with_and_without_shardsync(saver):
    def build(name):
        model = shard(Net(), reduce=shardsync if name == "shardsync" else None, mp_policy=BF16)
        return model, torch.optim.Adam(model.parameters())

    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), dcp.state_dict.get_state_dict(model, optimizer)))

    saved, loaded = build(saver), build("stock" if saver == "shardsync" else "shardsync")
    saved[0](data()).backward()
    saved[1].step()
    with tempfile.TemporaryDirectory() as mine:
        folder = everyones(mine)[0]
        dcp.save(state(*saved), checkpoint_id=folder)
        target = state(*loaded)
        dcp.load(target, checkpoint_id=folder)
        dist.barrier()
    assert list(saved[0].state_dict()) == list(Net().state_dict())
    for a, b in zip(saved[0].parameters(), loaded[0].parameters(), strict=True):
        assert torch.equal(whole(a), whole(b))
        assert torch.equal(
            *(whole(o.state[p]["exp_avg"]) for o, p in ((saved[1], a), (loaded[1], b)))
        )
