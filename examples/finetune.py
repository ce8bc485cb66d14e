"""Fine-tunes a pretrained MoE model with LoRA under transformers' Trainer, its experts split.

    torchrun --nproc-per-node 2 examples/finetune.py --output finetuned --steps 4
    torchrun --nproc-per-node 2 examples/finetune.py --output finetuned --steps 8

The second run resumes from the first one's last checkpoint. Each merges the adapters, and writes
finetuned/merged, which transformers loads without epflow.
"""

import argparse
from pathlib import Path
from typing import Any

import launch
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import epflow

README = Path(__file__).parents[1] / "README.md"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, default=README, help="default: epflow's README")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--steps", type=int, default=4, help="with those of earlier runs")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    launch.add_device_option(parser)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8")).input_ids)
    if not 2 <= options.length <= len(tokens):
        parser.error(f"--length must be from 2 to the {len(tokens)} tokens of {options.text}")
    sequences = tokens.unfold(0, options.length, options.length)
    device = launch.join(options.device)

    # In bfloat16, merging would round most of a few steps' change away.
    base = epflow.from_pretrained(options.model, launch.mesh(device), dtype=torch.float32)
    torch.manual_seed(0)
    lora = LoraConfig(
        r=4,
        target_modules=["q_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model: Any = get_peft_model(base, lora)
    arguments = TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=1,
        learning_rate=5e-4,
        lr_scheduler_type="constant",
        # LoRA makes a changed copy of each layer's experts, which backward would otherwise keep.
        gradient_checkpointing=True,
        logging_steps=1,
        save_steps=2,
        save_total_limit=2,
        use_cpu=device.type == "cpu",
    )
    dataset = [{"input_ids": each, "labels": each} for each in sequences]
    trainer = Trainer(model, arguments, train_dataset=dataset)
    latest = get_last_checkpoint(options.output) if options.output.is_dir() else None
    trainer.train(resume_from_checkpoint=latest)

    merged = model.merge_and_unload().eval()
    merged.save_pretrained(options.output / "merged")
    with torch.no_grad():
        first = sequences[:1].to(device)
        loss = merged(first, labels=first).loss
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(options.output / "merged")
        print(f"the merged model's loss on the first sequence: {loss:.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
