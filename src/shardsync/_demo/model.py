"""A small Llama-style model of bytes, and its tensor-parallel plan."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from .._fsdp.api import fully_shard


@dataclass(frozen=True)
class Config:
    """The model's sizes. With `tied`, the head shares the embedding's weight."""

    width: int = 64
    hidden: int = 176
    layers: int = 2
    heads: int = 4
    vocabulary: int = 256
    tied: bool = True


def _rotate(x: torch.Tensor) -> torch.Tensor:
    """Rotary position embedding."""
    length, half = x.shape[-2], x.shape[-1] // 2
    rates = 10_000 ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(length, device=x.device)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class Attention(nn.Module):
    """Causal self-attention with rotary position embeddings."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head_width = config.width // config.heads
        self.wq, self.wk, self.wv, self.wo = (
            nn.Linear(config.width, config.width, bias=False) for _ in range(4)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            rearrange(w(x), "b s (h d) -> b h s d", d=self.head_width)
            for w in (self.wq, self.wk, self.wv)
        )
        mixed = F.scaled_dot_product_attention(_rotate(q), _rotate(k), v, is_causal=True)
        return self.wo(rearrange(mixed, "b h s d -> b s (h d)"))


class FeedForward(nn.Module):
    """A SwiGLU feed-forward layer."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.width, config.hidden, bias=False)
        self.w2 = nn.Linear(config.hidden, config.width, bias=False)
        self.w3 = nn.Linear(config.width, config.hidden, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    """One transformer layer, with an RMSNorm before each of its two parts."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(config.width, 1e-5), Attention(config)
        self.mlp_norm, self.mlp = nn.RMSNorm(config.width, 1e-5), FeedForward(config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """A language model of bytes. Equal seeds give equal weights on every rank."""

    def __init__(self, config: Config, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.config = config
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, 1e-5)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.tie()

    def tie(self) -> None:
        if self.config.tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The mean loss of predicting each token from those before it."""
        x = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            x = layer(x)
        logits = self.head(self.norm(x)).flatten(0, 1)
        wide = torch.promote_types(logits.dtype, torch.float32)
        return F.cross_entropy(logits.to(wide), tokens[:, 1:].flatten())


def tensor_parallel(model: Transformer, mesh: DeviceMesh, sequence_parallel: bool = True) -> None:
    """Split `model`'s layers over the TP `mesh`, in place."""
    between = Shard(1) if sequence_parallel else Replicate()
    plan: dict[str, Any] = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "layers.*.attention.w[qkv]": ColwiseParallel(),
        "layers.*.attention.wo": RowwiseParallel(output_layouts=between),
        "layers.*.mlp.w[13]": ColwiseParallel(),
        "layers.*.mlp.w2": RowwiseParallel(output_layouts=between),
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    if sequence_parallel:
        gather = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        plan |= dict.fromkeys(("layers.*.attention", "layers.*.mlp"), gather)
        plan |= dict.fromkeys(("layers.*.*_norm", "norm"), SequenceParallel())
    parallelize_module(model, mesh, plan)
    model.tie()


def shard(model: Transformer, mesh: DeviceMesh, **kwargs: Any) -> Transformer:
    """Apply `fully_shard` with `kwargs` to each block, and then to the whole model."""
    for block in model.layers:
        fully_shard(block, mesh=mesh, **kwargs)
    return fully_shard(model, mesh=mesh, **kwargs)
