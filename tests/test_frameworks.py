"""The examples, and the ways in which frameworks call FSDP2. Needs the `integrations` extra."""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

import shardsync
from shardsync._demo import text
from shardsync._demo.model import Config, Transformer, tensor_parallel
from tests.support.handover import placed
from tests.support.oracle import assert_grads, assert_near, backward, data, dp_ranks, twins
from tests.support.pool import mesh

pytestmark = [pytest.mark.ranks, pytest.mark.slow]


@contextlib.contextmanager
def strict():
    """Make `GradientWarning` an error. pytest's own filters do not reach the ranks."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", shardsync.GradientWarning)
        yield


def language_loss(model, x, rank):
    tokens = (x.abs() * 50).long()
    return model(tokens, labels=tokens).loss


@strict()
def test_the_llama_example():
    pytest.importorskip("transformers")
    from examples import llama_tp

    on = mesh(dp=2, tp=2)
    model, single = llama_tp.build(), llama_tp.build()
    llama_tp.parallelize(model, on)
    backward(model, single, loss=language_loss, ranks=dp_ranks(on["dp"]))
    assert_grads(model, single)
    losses = llama_tp.main("cpu")
    assert losses[-1] < losses[0]


def test_qwen3_with_its_per_head_norms_marked():
    transformers = pytest.importorskip("transformers")
    from examples import llama_tp

    on = mesh(dp=2, tp=2)
    config = transformers.Qwen3Config(**llama_tp.SIZES, head_dim=8)
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(transformers.Qwen3ForCausalLM(config))
    model, single = models
    llama_tp.parallelize(model, on)
    backward(model, single, loss=language_loss, ranks=dp_ranks(on["dp"]))
    with pytest.raises(RuntimeError, match=r"q_norm\.weight differs across mesh axis 'tp'"):
        shardsync.check_replicas(model)

    for layer in model.model.layers:
        shardsync.mark_partial(layer.self_attn.q_norm, on["tp"])
        shardsync.mark_partial(layer.self_attn.k_norm, on["tp"])
    model.zero_grad()
    single.zero_grad()
    backward(model, single, loss=language_loss, ranks=dp_ranks(on["dp"]))
    assert_grads(model, single)
    shardsync.check_replicas(model)


@strict()
def test_a_vit_under_replicate():
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        image_size=8, patch_size=4,
    )  # fmt: skip
    torch.manual_seed(0)
    model, single = twins(transformers.ViTModel(config))
    shardsync.replicate(model, bucket_mb=2e-3)

    def loss(model, x, rank):  # only rank 1 uses the pooler
        output = model(x)
        return (output.pooler_output if rank == 1 else output.last_hidden_state).sin().sum()

    for step in range(2):
        backward(model, single, step, loss, shape=(2, 3, 8, 8))
    got, want = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, single))
    assert_near(got, want)  # as one vector: a key's bias has a gradient of zero, but for rounding


@strict()
def test_the_accelerate_example():
    accelerate = pytest.importorskip("accelerate")
    from examples import accelerate_fsdp2 as example

    if torch.cuda.is_available():
        pytest.skip("this drives accelerate on the CPU")
    rank = str(dist.get_rank())
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, launcher):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        # On the CPU, accelerate would fall back to DDP.
        accelerator.state.distributed_type = accelerate.DistributedType.FSDP
        accelerator.state.fsdp_plugin = example.plugin()
        model = example.train(accelerator, [data(step=step) for step in range(4)])
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert len(shardsync.explain(model).buckets) == 2

    single = example.build().double()
    optimizer = torch.optim.SGD(single.parameters(), lr=0.1)
    for steps in ((0, 1), (2, 3)):
        batch = torch.cat([data(rank, step) for rank in range(4) for step in steps])
        single(batch.double()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for got, want in zip(model.parameters(), single.parameters(), strict=True):
        assert_near(got, want)


@pytest.mark.parametrize("tied", [False, True])
@strict()
def test_torchtitans_call_pattern(tied):
    """Meta device, module lists, no input casts, explicit prefetch, and no gradient division."""
    if tied and not hasattr(fsdp.FSDPModule, "reset_iter_state"):
        pytest.skip("this torch cannot split a module list across forward")
    on, config = mesh(dp=2, tp=2), Config(width=32, hidden=48, tied=tied)
    with torch.device("meta"):
        model = Transformer(config)
    tensor_parallel(model, on["tp"])
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    ends = [model.norm, model.head]
    for part in ([[model.embedding, *ends]] if tied else [model.embedding, ends]) + [*model.layers]:
        fsdp.fully_shard(part, mesh=on["dp"], mp_policy=policy, reshard_after_forward=part != ends)
    fsdp.fully_shard(model, mesh=on["dp"], mp_policy=policy)
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.set_gradient_divide_factor(1.0)
    model.layers[0].set_modules_to_forward_prefetch([model.layers[1]])
    model.layers[1].set_modules_to_backward_prefetch([model.layers[0]])
    shardsync.attach(model)

    single = Transformer(config)
    model.to_empty(device="cpu")
    for parameter, value in zip(model.parameters(), single.parameters(), strict=True):
        parameter.detach().copy_(placed(value, parameter.device_mesh, *parameter.placements))
    for _, batch in zip(range(2), text.batches(text.load(), 4, length=16)):
        (model(batch.chunk(2)[on["dp"].get_local_rank()]) / 2).backward()
        single(batch).backward()
    assert_grads(model, single, 4e-2)
