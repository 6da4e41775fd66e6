"""The transformers Trainer on a small Llama, with DDP or, given --fsdp, with FSDP2.

Run: torchrun --nproc-per-node 2 -m shardsync run examples/transformers_trainer.py --fsdp
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed


def main(fsdp: bool, bf16: bool, steps: int) -> None:
    on_cpu = not torch.cuda.is_available()
    if fsdp and on_cpu:
        import accelerate_cpu

        accelerate_cpu.allow_fsdp()

    set_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    rows = torch.tensor(list(topics["assignment"].encode()[:2048])).view(-1, 32)
    arguments = TrainingArguments(
        output_dir="build/transformers",
        fsdp=fsdp or None,
        bf16=bf16,
        use_cpu=on_cpu,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=100.0,  # high, so that the gradients keep their scale
        save_strategy="no",
        report_to="none",
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=dataset)
    trainer.train()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--bf16", action="store_true", help="compute in bf16")
    parser.add_argument("--steps", type=int, default=3)
    main(**vars(parser.parse_args()))
