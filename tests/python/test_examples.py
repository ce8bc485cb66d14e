"""The README's example and examples/*.py, as a user runs them."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from reference_models import VOCABULARY, build

ROOT = Path(__file__).parents[2]


def torchrun(ranks, script, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, *launcher, *place, script, *map(str, arguments)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readme_example(tmp_path):
    readme = ROOT / "README.md"
    if not readme.exists():
        pytest.skip("needs the README")
    code = re.search(r"```python\n(.*?)```", readme.read_text(), re.DOTALL)[1]
    assert code in (ROOT / "examples/quickstart.py").read_text()
    (tmp_path / "quickstart.py").write_text(code)
    output = torchrun(2, tmp_path / "quickstart.py")
    rows = re.findall(r"rank \d: (\d+) rows in, output \[32, 256\]", output)
    assert len(rows) == 2 and sum(map(int, rows)) == 2 * 32 * 2


def test_train(device, tmp_path):
    options = ["--steps", 21, "--device", device.type, "--save", tmp_path]
    output = torchrun(2, ROOT / "examples/train.py", *options)
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < 0.7 * first
    assert (tmp_path / "model.safetensors").exists()


def save_model(folder):
    """Its words are the numbers of its tokens."""
    words = Tokenizer(models.WordLevel({str(word): word for word in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model = build("mixtral")
    model.save_pretrained(folder)
    return model


def test_generate(device, tmp_path):
    model = save_model(tmp_path)
    prompts = ["1 2 3", "4 5", "6"]
    options = ["--model", tmp_path, "--max-new-tokens", 5, "--device", device.type]
    output = torchrun(2, ROOT / "examples/generate.py", *prompts, *options, "--dtype", "float32")
    for prompt in prompts:
        tokens = torch.tensor([list(map(int, prompt.split()))])
        expected = model.generate(tokens, max_new_tokens=5)[0, -5:].tolist()
        assert f"{prompt} -> '{' '.join(map(str, expected))}'" in output


def test_finetune(device, tmp_path):
    base, text, output = save_model(tmp_path / "base"), tmp_path / "text", tmp_path / "output"
    text.write_text(" ".join(str(word % 7) for word in range(64)))
    options = ["--model", tmp_path / "base", "--text", text, "--length", 8, "--output", output]
    # Gathering DTensors takes NCCL on GPUs, and that a GPU for each rank.
    ranks = 2 if device.type == "cpu" else min(2, torch.cuda.device_count())
    losses = []
    for steps in (2, 4):
        script = ROOT / "examples/finetune.py"
        printed = torchrun(ranks, script, *options, "--steps", steps, "--device", device.type)
        assert printed.count("'grad_norm'") == 2  # so the second run has resumed
        losses.append(float(re.search(r"first sequence: (\S+)", printed)[1]))

    merged, first = (
        AutoModelForCausalLM.from_pretrained(output / "merged"),
        torch.arange(8)[None] % 7,
    )
    assert merged(first, labels=first).loss.item() == pytest.approx(losses[1], rel=1e-4)
    assert losses[1] < losses[0] < base(first, labels=first).loss
    for name, weight in base.state_dict().items():
        is_adapted = any(part in name for part in ("q_proj", "v_proj", ".experts."))
        assert torch.equal(weight, merged.state_dict()[name]) != is_adapted, name
