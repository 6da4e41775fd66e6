"""torchtitan's Trainer on its debug models, cut down to two layers.

Run: torchrun --nproc-per-node 4 -m shardsync run examples/torchtitan_trainer.py llama3 --tp 2
"""

import argparse
import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch

if ON_CPU := not torch.cuda.is_available():
    import torchtitan_cpu  # noqa: F401

from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import Configurable
from torchtitan.config.configs import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.observability.logging import init_logger
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

LENGTH = 32


class NoTokenizer(Configurable):
    """Takes the tokenizer's place, since `Bytes` yields tokens already."""

    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        """There is nothing to set."""

    def __init__(self, config: Config, tokenizer_path: str) -> None:
        pass


class Bytes(BaseDataLoader):
    """Python's reference manual, with a token for each byte, spread over the vocabulary."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """There is nothing to set."""

    def __init__(self, config: Config, dp_rank: int, dp_world_size: int, **unused: Any) -> None:
        text = torch.tensor(list(topics["types"].encode())) * 131 % 2048
        self.rows = text.unfold(0, LENGTH + 1, LENGTH)[dp_rank::dp_world_size]
        self.done = 0

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        for row in self.rows[self.done :]:
            self.done += 1
            yield TokenizedTrainingMicrobatch(
                input=row[:-1],
                labels=row[1:],
                positions=torch.arange(LENGTH),
                padding_mask=torch.zeros(LENGTH, dtype=torch.bool),
                loss_token_counts=torch.tensor(LENGTH),
                routing_token_counts=torch.tensor([LENGTH]),
            )

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.done = state_dict["done"]


def configure(
    family: str, tp: int, pp: int, ep: int, accumulate: int, defer: bool, bf16: bool, steps: int
) -> Trainer.Config:
    """Build the trainer's configuration from the command line's arguments."""
    dp = int(os.environ["WORLD_SIZE"]) // (tp * pp)
    parallelism = ParallelismConfig(  # FSDP2 takes the ranks that these leave
        tensor_parallel_degree=tp,
        pipeline_parallel_degree=pp,
        num_pp_microbatches=pp,
        expert_parallel_degree=ep,
        fsdp_defer_gradient_reduction=defer,
    )
    model = importlib.import_module(f"torchtitan.models.{family}").build_model_config(
        "debugmodel", parallelism=parallelism, seq_len=LENGTH, attn_backend="flex"
    )
    model.layers = model.layers[:2]
    model.local_compile_regions = []
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        tokenizer=NoTokenizer.Config(),
        dataloader=Bytes.Config(),
        loss=ChunkedLossWrapper.Config(
            loss_fn=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)
        ),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-4)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
            max_norm=100.0,  # high, so that the gradients keep their scale
        ),
        training=TrainingConfig(
            steps=steps,
            max_context_length=LENGTH,
            num_tokens_per_microbatch_per_dp_rank=LENGTH,
            num_tokens_per_train_step=LENGTH * pp * dp * accumulate,
            mixed_precision_param="bfloat16" if bf16 or not ON_CPU else "float32",
            disable_cuda_graphs=True,
        ),
        debug=DebugConfig(seed=0),
        metrics=MetricsProcessor.Config(log_freq=1),
        dump_folder="build/torchtitan",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("family", choices=["llama3", "deepseek_v3"])
    for axis in ("--tp", "--pp", "--ep"):
        parser.add_argument(axis, type=int, default=1)
    parser.add_argument("--accumulate", type=int, default=1, help="microbatches in a step")
    parser.add_argument("--defer", action="store_true", help="reduce only after the last of them")
    parser.add_argument("--bf16", action="store_true", help="compute in bf16 on the CPU too")
    parser.add_argument("--steps", type=int, default=3)
    init_logger()
    trainer = configure(**vars(parser.parse_args())).build()
    trainer.train()
    trainer.close()
    torch.distributed.destroy_process_group()
