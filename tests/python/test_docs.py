"""The docs' examples. Python's run, a page at a time on 4 ranks; C's are fragments, and compile."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import epflow
from epflow import deep_ep
from epflow.commands import main
from mesh_cases import batch_of
from reference_models import build
from test_trainer import RANKS, as_launched, examples

ROOT = Path(__file__).parents[2]


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    pages = sorted(ROOT.glob("docs/*.md"))
    found = [page for page in pages if any(kind == language for kind, _ in blocks_of(page))]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.stem)


def given_names(page, folder):
    """What the examples take for granted."""
    prompt = batch_of(dist.get_rank(), 0, "cpu")
    hidden = 7168 if page.stem == "pytorch" else 128
    logits, batch = torch.randn(5, 256), {"input_ids": prompt, "labels": prompt}
    weights, ids = epflow.gate(logits, 8)
    return {
        "torch": torch, "epflow": epflow, "deep_ep": deep_ep, "process_group": dist.group.WORLD,
        "device": "cpu", "device_type": "cpu", "folder": str(folder), "name": folder / "checkpoint",
        "load_model": lambda: build("mixtral"), "prompt": prompt, "requests": [prompt],
        "batch": batch, "batches": [batch], "dataset": examples(masks=False),
        "x": torch.randn(5, hidden).bfloat16(), "logits": logits, "ids": ids, "weights": weights,
        "k": 8, "rule": {"renormalize": True}, "my_experts": lambda rows, _: 2 * rows, "layer": 0,
        "sizes": {"topk": 8, "hidden": hidden, "dtype": torch.bfloat16},
        # 256 experts and 32 spare slots, and a staging slot on each rank.
        "tensors": [[torch.zeros(288 // RANKS + 1, 4)] for _ in range(58)],
        "copy_and_wait": print,
    }  # fmt: skip


def run_page(peers, page, folder):
    names = given_names(page, folder)
    with as_launched(peers), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for kind, code in blocks_of(page):
            if kind == "python":
                exec(compile(code, page.name, "exec"), names)
            elif page.stem == "rebalancing" and code.startswith("epflow plan"):
                assert peers.rank() > 0 or main(shlex.split(code)[1:]) == 0
            dist.barrier(peers)


@pages_with("python")
def test_python_examples_run(on_ranks, page, tmp_path):
    build("mixtral").save_pretrained(tmp_path / "checkpoint")
    on_ranks(RANKS, run_page, page, tmp_path)


C_PRELUDE = """
#include <epflow/epflow.h>
#include <stdio.h>
enum { RANKS = 4 };
epf_bootstrap bootstrap; epf_group_config config; epf_group_info info; epf_gate_args gate;
epf_group *group; epf_balancer *balancer; epf_rebalancer *rebalancer; epf_expert_tensor *tensors;
epf_routing routing; epf_receipt receipt;
int rank, ranks, tokens, layers, first_layer, agreed_step, tensor_count;
void *stream, *x, *y, *rows, *results, *ids, *weights, *logits, *bias, *counts, *slots, *plan;
void *new_plans, *map, *probabilities, *reports, *copies;
int cudaMalloc(void **, size_t);
epf_status run_step(epf_group *);
"""


@pages_with("c")
def test_c_examples_compile(page):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    fragments = [code for kind, code in blocks_of(page) if kind == "c"]
    source = C_PRELUDE + "".join(f"void f{i}(void) {{\n{c}}}\n" for i, c in enumerate(fragments))
    command = ["cc", "-std=c11", "-Werror", "-fsyntax-only", f"-I{ROOT}/include", "-xc", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
