"""Shapes of forward and backward under `fully_shard`, and stock's faults among them."""

import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.utils.checkpoint import checkpoint

import shardsync
from tests.support.handover import Handover
from tests.support.oracle import (
    BF16,
    TORCH,
    WIDTH,
    Boom,
    Experts,
    Net,
    assert_grads,
    assert_near,
    backward,
    data,
    dp_ranks,
    reductions,
    shard,
    twins,
    whole,
)
from tests.support.pool import mesh

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("algorithm", ["exchange", "native"])
def test_ranks_use_different_experts(algorithm):
    model, single = twins(Experts())
    shard(model, reduce=shardsync.ReducePolicy(algorithm))
    for step in range(2):
        backward(model, single, step, lambda model, x, rank, s=step: model(x, (rank + s) % 2))
        assert_grads(model, single)
    assert model.experts[2].weight.grad is None


def test_a_rank_with_no_gradient_at_all_still_takes_part():
    model = shardsync.fully_shard(Handover(torch.zeros(5), torch.zeros(3)), mesh=mesh(dp=4))
    model(torch.ones(5) if dist.get_rank() == 1 else None, None).backward()
    assert whole(model.p0.grad).tolist() == [0.25] * 5
    assert model.p1.grad is None


def test_a_parameter_first_used_in_the_last_microbatch():
    model = Handover(torch.zeros(4), torch.zeros(4))
    shardsync.fully_shard(model, mesh=mesh(dp=4), mp_policy=BF16)
    one, rank = torch.ones(4), dist.get_rank()
    with shardsync.no_sync(model):
        model(one if rank else None, None).backward()  # rank 0 will hold bf16, and the rest fp32
    model(one * 2**-9, one * rank).backward()
    assert whole(model.p0.grad).tolist() == [0.75 + 2**-9] * 4
    assert whole(model.p1.grad).tolist() == [1.5] * 4


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("sync", [True, False])
def test_activation_checkpointing(reentrant, calls, sync):
    def call(layer, x):
        for _ in range(calls):
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    def loss(model, x, rank):
        return model(x.requires_grad_(), call)

    model, single = twins(Net())
    shard(model)
    model.set_requires_gradient_sync(sync)
    backward(model, single, 0, loss)
    model.set_requires_gradient_sync(True)
    backward(model, single, 1, loss)
    assert_grads(model, single)


def test_checkpointing_inside_a_sharded_module():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, single = twins(Net())
    model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))
    backward(shard(model), single)
    assert_grads(model, single)


def test_two_forwards_take_one_reduction_for_each_group():
    def loss(model, x, rank):
        return model(x.requires_grad_()) + model(2 * x)

    model, single = twins(Net())
    backward(shard(model), single, 0, loss)
    assert len(reductions(lambda: backward(model, single, 1, loss))) == 3
    assert_grads(model, single)


@pytest.mark.slow
def test_torch_compile_on_blocks():
    model, single = twins(Net())
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    shard(model)
    for step in range(2):
        backward(model, single, step)
    assert_grads(model, single)


def test_compiled_autograd_is_refused():
    loss = shard(Net(layers=0))(data())
    with (
        pytest.raises(NotImplementedError, match="compiled autograd"),
        torch._dynamo.compiled_autograd._enable(lambda graph: graph),
    ):
        loss.backward()


class Headless(Net):
    """Leaves the head to the caller, as a chunked loss does."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(nn.Sequential(*self.layers)(x))


@pytest.mark.parametrize("grouped", [False, True])
def test_chunked_loss(grouped):
    if grouped and not hasattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot run part of a module list")

    def step(model):
        hidden = model(data())
        detached = hidden.detach().requires_grad_()
        for chunk in detached.chunk(2):
            (model.out(chunk).square().mean() / 2).backward()
        hidden.backward(detached.grad)

    single, counts = Headless().double(), []
    for rank in range(4):
        (single.out(single(data(rank).double())).square().mean() / 4).backward()
    for reduce in (None, shardsync):
        model = Headless()
        head = [model.norm, model.out] if grouped else model.out
        shardsync.fully_shard(head, mesh=mesh(dp=4), reduce=reduce)
        step(shard(model, reduce=reduce))
        model.zero_grad()
        counts.append(len(reductions(functools.partial(step, model))))
    assert counts[1] <= counts[0]
    assert_grads(model, single)


@pytest.mark.parametrize("schedule", ["GPipe", "1F1B", "InterleavedZeroBubble"])
@pytest.mark.parametrize(("mode", "bf16"), [("local", False), ("local", True), ("host", True)])
def test_pipeline_schedules(schedule, mode, bf16):
    on, tolerance = mesh(pp=2, dp=2), 3e-2 if bf16 else 1e-5
    options = {"mesh": on["dp"], "reduce": shardsync.ReducePolicy(accumulate=mode)}
    options |= {"mp_policy": BF16} if bf16 else {}
    dtype = torch.bfloat16 if bf16 else torch.float32
    count = 4 if schedule.startswith("Interleaved") else 2
    model, single = twins(nn.Sequential(*Net(layers=count).layers))
    mine, (rank, world) = range(on["pp"].get_local_rank(), count, 2), dp_ranks(on["dp"])
    stages = []
    for index in mine:
        shardsync.fully_shard(model[index][2], reshard_after_forward=count == 2, **options)
        shardsync.fully_shard(model[index], **options)
        example = torch.zeros(1, WIDTH, dtype=dtype, requires_grad=True)
        stages.append(
            pipelining.PipelineStage(
                model[index], index, count, torch.device("cpu"),
                input_args=example if index else example.detach(), output_args=example,
                group=on.get_group("pp"),
            )
        )  # fmt: skip
    loss = nn.functional.mse_loss
    kind = getattr(pipelining, f"Schedule{schedule}")
    runner = kind(stages if count == 4 else stages[0], 4, loss_fn=loss)
    for step in range(2):
        model.zero_grad()
        single.zero_grad()
        runner.step(*[data(rank, step, dtype)][: 0 in mine], target=data(rank, 7, dtype))
        for r in range(world):
            (loss(single(data(r, step).double()), data(r, 7).double()) / world).backward()
        for index in mine:
            assert_grads(model[index], single[index], tolerance)
    norm = shardsync.clip_grad_norm_([model[index] for index in mine], 1e9)
    assert_near(norm, nn.utils.clip_grad_norm_(single.parameters(), 1e9), tolerance)


class Plain:
    def __init__(self, loss):
        self.parts = {"loss": loss}


@dataclasses.dataclass(slots=True)
class Slotted:
    loss: torch.Tensor


class Wrapping(Net):
    def forward(self, x, wrap):
        return wrap(super().forward(x))


@pytest.mark.parametrize("kind", ["object", "dataclass", "closure"])
@pytest.mark.parametrize("layers", [0, 2])
def test_outputs_of_any_type(kind, layers):
    wrap, unwrap = {
        "object": (Plain, lambda output: output.parts["loss"]),
        "dataclass": (Slotted, lambda output: output.loss),
        "closure": (lambda loss: lambda: loss, lambda output: output()),
    }[kind]
    model, single = twins(Wrapping(layers))
    shard(model, reshard_after_forward=True)
    backward(model, single, loss=lambda model, x, rank: unwrap(model(x, wrap)))
    assert_grads(model, single)


def test_an_output_that_hides_its_tensors_is_an_error():
    with pytest.raises(TypeError, match="returned a list_iterator"):
        shard(Wrapping(0))(data(), lambda loss: iter([loss]))
    model, stash = shard(Wrapping(0)), []
    model(data(), stash.append)
    stash[0].backward()
    with pytest.raises(RuntimeError, match=r"never reduced.*its output \(a NoneType\)"):
        model(data(), stash.append)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph():
    model, single = twins(Net())
    shard(model)(data()).backward(create_graph=True)
    for rank in range(4):
        (single(data(rank).double()) / 4).backward()
    assert_grads(model, single)
    with pytest.raises(RuntimeError, match=r"Use shardsync\.replicate"):
        model.out.weight.grad.to_local().square().sum().backward()
    model.zero_grad(set_to_none=False)
    model(data()).backward()
    assert_grads(model, single)


def test_sparse_gradients_are_densified():
    torch.manual_seed(0)
    model, single = twins(nn.Embedding(9, 3, sparse=True))
    shard(model, mp_policy=BF16)

    def loss(model, x, rank):
        return model(torch.tensor([rank, 7, 7])).square().sum()

    with shardsync.no_sync(model):
        backward(model, single, 0, loss)
    for step in (1, 2):
        backward(model, single, step, loss)
    assert_grads(model, single, 1e-2)


@pytest.mark.parametrize("recover", ["reset", "reset_iter_state"])
@pytest.mark.parametrize("sync", [True, False])
def test_an_exception_in_backward(recover, sync):
    model, single = twins(Net())
    shard(model, mesh(r=2, s=2))
    if recover != "reset" and not hasattr(model, recover):
        pytest.skip(f"this torch has no {recover}")
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def call(layer, x):
        return layer(Boom.apply(x) if layer is model.layers[1] else x)

    model.set_requires_gradient_sync(sync)
    with pytest.raises(ArithmeticError):
        model(data(step=5), call).backward()
    for attempt in (optimizer.step, lambda: model(data())):
        with pytest.raises(RuntimeError, match=r"shardsync\.reset\(model\)"):
            attempt()
    torch.optim.SGD(single.parameters(), lr=1).step()  # another model's optimiser is left alone

    if recover == "reset":
        shardsync.reset(model)
    else:
        model.reset_iter_state()
        optimizer.zero_grad()
    model.set_requires_gradient_sync(True)
    backward(model, single)
    assert_grads(model, single)


def test_a_first_forward_inside_jvp():
    def loss(model, x, rank):
        value, tangent = torch.func.jvp(model, (x,), (x.cos(),))
        return value + tangent

    if TORCH < (2, 13):
        pytest.skip("this torch's FSDP2 does not run under torch.func")
    model, single = twins(Net())
    backward(shard(model), single, loss=loss)
    assert_grads(model, single)


def test_a_gradient_that_is_a_wrapper_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    model, single = twins(Net().out)
    shard(model)(TwoTensor(data(), data())).square().sum().backward()
    sum(single(data(rank).double()).square().sum() / 4 for rank in range(4)).backward()
    assert_grads(model, single)


class Towers(Net):
    def forward(self, x, both):
        first, second = (layer(x) for layer in self.layers)
        return self.out(first + second if both else first).square().mean()


@pytest.mark.parametrize("options", [{}, {"mp_policy": BF16}], ids=["fp32", "bf16"])
def test_one_ranks_loss_ignores_a_modules_output(options):
    model, single = twins(Towers())
    shard(model, reshard_after_forward=False, **options)
    if not hasattr(model, "set_reduce_scatter_unused_params"):
        pytest.skip("this torch has no set_reduce_scatter_unused_params")
    model.set_reduce_scatter_unused_params(True)
    for step in range(2):
        backward(model, single, step, lambda model, x, rank: model(x, rank != 1))
    assert_grads(model, single, 3e-2 if options else 1e-5)
