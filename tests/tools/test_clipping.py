import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardsync
from shardsync import clip_grad_norm_
from shardsync._demo.meters import Collectives
from shardsync._tools.ownership import Line, ranks_in
from tests.support.handover import Handover, from_local, placed
from tests.support.oracle import (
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
from tests.support.streams import no_host_synchronisation

pytestmark = pytest.mark.ranks


def mixed(kind):
    """A model of which only some layers use TP, and some parameters stay plain."""
    model, single = twins(Net(hidden=12))
    if kind == "hsdp":
        on = mesh(r=2, s=2)
        shardsync.replicate(shard(model, on, ignored_params={model.out.bias}), mesh=on)
        return model, single, None
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model), single, None
    on = mesh(dp=2, tp=2) if kind != "copies" else mesh(copy=2, dp=2)
    if kind != "copies":
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model.layers[0], on["tp"], plan)
    if kind != "replicate":
        shard(model, on["dp"], ignored_params={model.out.bias})
    return shardsync.replicate(model, mesh=on["dp"]), single, dp_ranks(on["dp"])


@pytest.mark.parametrize("kind", ["fsdp", "hsdp", "replicate", "ddp", "copies"])
def test_the_norm_is_a_single_process_s(kind):
    model, single, ranks = mixed(kind)
    backward(model, single, ranks=ranks)
    for order in (2, 1, 3.5, math.inf):
        for each in (model, single):  # it reads the gradients as they are now
            next(each.parameters()).grad.mul_(3)
        limit = 0.5 * nn.utils.clip_grad_norm_(single.parameters(), math.inf, order).item()
        norm = clip_grad_norm_(model, limit, order)
        assert type(norm) is torch.Tensor and norm.dtype == torch.float32
        assert_near(norm, nn.utils.clip_grad_norm_(single.parameters(), limit, order))
        assert_grads(model, single)


def test_one_collective_and_no_host_synchronisation():
    model, single, ranks = mixed("fsdp")
    backward(model, single, ranks=ranks)
    clip_grad_norm_(model, 1e9)
    with Collectives() as seen, no_host_synchronisation():
        clip_grad_norm_(model, 1e9)
    assert seen.calls == ["allreduce_"]
    assert_grads(model, single)


@pytest.mark.parametrize("order", [2, math.inf])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_error_if_nonfinite_on_every_rank(order, value):
    model = shard(Net())
    model(data()).backward()
    if dist.get_rank() == 1:
        model.layers[0][0].weight.grad.to_local()[0, 0] = value
    with pytest.raises(RuntimeError, match=rf"non-finite \({value}\)"):
        clip_grad_norm_(model, 1, order, error_if_nonfinite=True)


def test_pipeline_stages_that_look_alike():
    on = mesh(pp=2, dp=2)
    stage = shardsync.replicate(Handover(torch.zeros(4)), mesh=on["dp"])
    stage(torch.full((4,), [1.5, 2][on["pp"].get_local_rank()])).backward()
    assert clip_grad_norm_(stage, 1e9) == 5


def test_no_gradients_and_bad_arguments():
    on = mesh(dp=2, tp=2)
    assert clip_grad_norm_(shard(Net()), 1) == 0
    with pytest.raises(TypeError, match="not its parameters"):
        clip_grad_norm_(Net().parameters(), 1)
    with pytest.raises(ValueError, match="norm_type must be positive"):
        clip_grad_norm_(Net(), 1, 0)
    model = Handover(placed(torch.zeros(3), on["tp"], Replicate()))
    model(from_local(torch.ones(3), on["tp"], Partial())).backward()
    with pytest.raises(ValueError, match=r"p0 .*has not been reduced"):
        clip_grad_norm_(model, 1)


@pytest.mark.parametrize("how", ["fully_shard", "replicate"])
@pytest.mark.parametrize("values", [(1, 3), (2, 2)], ids=["unlike", "alike"])
def test_experts_that_are_reduced_over_a_mesh_of_their_own(how, values):
    wrap, on = getattr(shardsync, how), mesh(edp=2, ep=2)
    dense, expert = model = nn.ModuleList(Handover(torch.zeros(4)) for _ in range(2))
    wrap(expert, mesh=on["edp"])(
        torch.full((4,), float(values[on["ep"].get_local_rank()]))
    ).backward()
    wrap(dense, mesh=mesh(dp=4))(torch.ones(4)).backward()
    assert_near(clip_grad_norm_(model, 1e9), 2 * torch.tensor([1.0, *values]).norm())
    shardsync.check_replicas(model)


def test_whether_ranks_are_stages_or_copies_is_decided_at_every_call():
    stage = Handover(torch.zeros(4))
    for value, norm in ((math.nan, math.nan), (dist.get_rank(), 2 * 14**0.5), (3, 6), (0, 0)):
        stage.p0.grad = torch.full((4,), float(value))
        assert clip_grad_norm_(stage, 1e9).item() == pytest.approx(norm, nan_ok=True)
    stage.p0.data += dist.get_rank() // 2  # two stages whose gradients happen to be equal
    stage.p0.grad = torch.ones(4)
    assert clip_grad_norm_(stage, 1e9).item() == pytest.approx(8**0.5)


def test_one_stage_gains_a_layer():
    on = mesh(pp=2, dp=2)
    stage = nn.Sequential(shardsync.replicate(Handover(torch.zeros(4)), mesh=on["dp"]))
    stage[0](torch.ones(4)).backward()
    assert_near(clip_grad_norm_(stage, 1e9), torch.tensor(8.0).sqrt())  # "pp" says they are stages
    if on["pp"].get_local_rank():
        stage.append(shardsync.replicate(Handover(torch.zeros(1)), mesh=on["dp"]))
        stage[1](torch.ones(1)).backward()
    with no_host_synchronisation(allow_uploads=True):
        norm = clip_grad_norm_(stage, 1e9)
    assert_near(norm, torch.tensor(3.0))


def test_the_user_can_state_who_owns_what():
    on = mesh(edp=2, ep=2)
    model = nn.ModuleList(Handover(torch.zeros(1)) for _ in range(3))
    shardsync.replicate(model[0])
    for part, value in zip(model, (1, 2, 3)):
        part(torch.full((1,), float(value))).backward()
    stated = {model[1]: None, model[2].p0: on["edp"]}
    assert_near(
        clip_grad_norm_(model, 1e9, replicated_over=stated) ** 2, torch.tensor(1 + 16 + 18.0)
    )
    assert clip_grad_norm_(model[1], 1e9, replicated_over={model[1]: None}) == 4
    model[1].p0.data += dist.get_rank()
    shardsync.check_replicas(model, replicated_over=stated)
    with pytest.raises(RuntimeError, match=r"1\.p0 differs.*replicated_over="):
        shardsync.check_replicas(model)
    with pytest.raises(ValueError, match="no parameter of the model"):
        clip_grad_norm_(model, 1, replicated_over={Net(): None})


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("lines", "size"),
    [
        ([(0, 2, 4, 6), (0, 1), (0, 1, 2, 3), (0, 4)], 8),  # experts that borrow the TP axis
        ([(5, 13), (4, 5), (1, 3, 5, 7)], 16),
        ([(0, 1, 8, 9), (0, 1, 2, 3)], 8),
        ([(0, 1, 5), (0, 8)], 6),
        ([], 1),
    ],
)
def test_the_size_of_a_grid_of_overlapping_axes(lines, size):
    assert ranks_in([Line("", ranks) for ranks in lines]) == size


@pytest.mark.parametrize("how", ["replicate", "ddp", "ddp.module"])
@pytest.mark.parametrize("listed_on", [2, 4])
def test_an_ignored_parameter_that_only_some_ranks_have(how, listed_on):
    model = Handover(torch.zeros(4), torch.zeros(1))
    if dist.get_rank() < listed_on:  # DDP reduces a root's own parameter in spite of the list
        model._ddp_params_and_buffers_to_ignore = ["expert.p0", *["p0"] * (how != "replicate")]
    if dist.get_rank() < 2:
        model.expert = Handover(torch.zeros(1))
        model.expert.p0.grad = torch.tensor([3.0 + dist.get_rank()])
    wrap = shardsync.replicate if how == "replicate" else nn.parallel.DistributedDataParallel
    wrapped = wrap(model)
    model.p0.grad = torch.full((4,), 6.0)
    clipped = model if how == "ddp.module" else wrapped
    assert clip_grad_norm_(clipped, math.inf) == 13
    model.p0.grad /= 6
    assert clip_grad_norm_(clipped, math.inf, math.inf) == 4


def test_an_expert_that_only_some_ranks_replicate():
    on, model = mesh(ep=2, edp=2), nn.ModuleList([shardsync.replicate(Handover(torch.zeros(4)))])
    model[0](torch.full((4,), 2.0)).backward()
    if dist.get_rank() < 2:
        model.append(shardsync.replicate(Handover(torch.zeros(1)), mesh=on["edp"]))
        model[1](torch.full((1,), 3.0)).backward()
    assert clip_grad_norm_(model, math.inf) == 5


def island(how, on):
    """A model on two ranks. Its gradient's norm is 2 on the first island, and 4 on the second."""
    model = Handover(torch.zeros(4))
    if how == "ddp":
        model = nn.parallel.DistributedDataParallel(model, process_group=on.get_group())
    else:
        getattr(shardsync, how)(model, mesh=on)
    model(torch.full((4,), dist.get_rank() // 2 + dist.get_rank() % 2 + 0.5)).backward()
    return model


@pytest.mark.parametrize("how", ["fully_shard", "replicate", "ddp"])
def test_only_the_ranks_of_the_group_take_part(how):
    on, number = mesh(outer=2, inner=2)["inner"], dist.get_rank() // 2
    model, group = island(how, on), on.get_group()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if number == 0:
            assert clip_grad_norm_(model, math.inf, math.inf, group=group) == 1
        assert_near(clip_grad_norm_(model, 1, group=group), torch.tensor(2.0 + 2 * number))
        assert_near(clip_grad_norm_(model, 1, group=group), torch.tensor(1.0))


def test_a_group_may_leave_out_copies_but_not_shards():
    on = mesh(r=2, s=2)
    model = shardsync.fully_shard(Handover(torch.zeros(4)), mesh=on)
    model(torch.full((4,), float(dist.get_rank()))).backward()
    assert_near(clip_grad_norm_(model, math.inf, group=on.get_group("s")), torch.tensor(3.0))
    with pytest.raises(ValueError, match=r"group lacks rank \d, which holds a shard of p0"):
        clip_grad_norm_(model, 1, group=on.get_group("r"))
    with pytest.raises(TypeError, match="group must be a ProcessGroup"):
        clip_grad_norm_(model, 1, group=on)
    with pytest.raises(ValueError, match="does not include this rank"):
        clip_grad_norm_(model, 1, group=dist.GroupMember.NON_GROUP_MEMBER)


@pytest.mark.parametrize(
    ("axis", "world", "count"), [("outer", False, 1), ("outer", True, 0), ("pp", False, 0)]
)
def test_it_warns_once_where_it_guesses_at_stages(axis, world, count):
    inner = f"in_{axis}"  # DTensor's cache would mix up equal slices of two meshes
    model = island("fully_shard", mesh(**{axis: 2, inner: 2})[inner])
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for _ in range(2):
            norm = clip_grad_norm_(model, math.inf, group=dist.group.WORLD if world else None)
            assert_near(norm, torch.tensor(20.0).sqrt())
    assert [("group=" in str(w.message), w.filename) for w in heard] == [(True, __file__)] * count


def test_no_number_is_assigned_into_a_tensor():
    """On a GPU, `tensor[index] = number` uploads the number and blocks the host."""
    model, assign = island("fully_shard", mesh(pp=2, in_pp=2)["in_pp"]), torch.Tensor.__setitem__

    def only_tensors(tensor, index, value):
        assert isinstance(value, torch.Tensor), f"{value} would be uploaded"
        assign(tensor, index, value)

    with mock.patch.object(torch.Tensor, "__setitem__", only_tensors):
        assert_near(clip_grad_norm_(model, math.inf), torch.tensor(20.0).sqrt())
