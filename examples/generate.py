"""Greedy generation with a pretrained MoE model whose experts are split among the ranks.

    torchrun --nproc-per-node 2 examples/generate.py "Why is the sky blue?" "Name three primes."

The prompts are dealt to the ranks, which may then generate for different numbers of steps.
"""

import argparse
from typing import Any

import launch
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import epflow

PROMPTS = ["Why is the sky blue?", "What is the capital of France?", "Name three prime numbers."]


def answer(model: Any, tokenizer: Any, prompt: str, max_new_tokens: int) -> str:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    inputs = inputs.to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    return str(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--max-new-tokens", type=int, default=40)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    launch.add_device_option(parser)
    options = parser.parse_args()
    device = launch.join(options.device)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    dtype = options.dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # In invariant mode the sums over experts do not depend on the number of ranks.
    model = epflow.from_pretrained(options.model, launch.mesh(device), dtype=dtype, invariant=True)

    with epflow.uneven_ranks(model):
        for prompt in options.prompts[rank::ranks]:
            text = answer(model, tokenizer, prompt, options.max_new_tokens)
            print(f"[rank {rank}] {prompt} -> {text!r}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
