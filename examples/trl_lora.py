"""TRL fine-tunes DistilGPT2 with LoRA on Python's reference manual, with DDP or with FSDP2.

Run: torchrun --nproc-per-node 2 -m shardsync run examples/trl_lora.py --fsdp
"""

import argparse
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer


def main(fsdp: bool) -> None:
    on_cpu = not torch.cuda.is_available()
    if fsdp and on_cpu:
        import accelerate_cpu

        accelerate_cpu.allow_fsdp()

    set_seed(0)
    arguments = SFTConfig(
        output_dir="build/trl",
        fsdp=fsdp or None,
        use_cpu=on_cpu,
        bf16=not on_cpu,
        max_steps=3,
        max_length=32,
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        max_grad_norm=100.0,  # high, so that the gradients keep their scale
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(
        "distilbert/distilgpt2",
        arguments,
        train_dataset=Dataset.from_dict({"text": [text[:400] for text in topics.values()]}),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True),
    )
    trainer.train()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fsdp", action="store_true")
    main(parser.parse_args().fsdp)
