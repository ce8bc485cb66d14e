"""PEFT's adapters on a model on a mesh."""

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel, PromptTuningConfig, get_peft_model
from torch.distributed.fsdp import fully_shard

import epflow
from mesh_cases import (
    ATTENTION,
    EXPERTS,
    assert_rebalanced,
    assert_same_logits,
    assert_same_weights,
    batch_of,
    mesh_of,
    on_mesh,
    pair,
    rebalancing,
    train_both,
    with_lora,
)
from reference_models import build

pytestmark = pytest.mark.nccl

TARGETS = {"attention": ATTENTION, "both": {**ATTENTION, **EXPERTS}}


def lora(peers, device, family, targets, before, rebalance, folder):
    mesh, targets = mesh_of(peers, device), TARGETS[targets]
    # Each rank draws other adapters, and must end up with the first one's.
    seed = 1 + peers.rank()
    if before:
        model = on_mesh(with_lora(build(family), seed, **targets), mesh, rebalance=rebalance)
    else:
        model = with_lora(on_mesh(build(family), mesh, rebalance=rebalance), seed, **targets)
    plain = with_lora(build(family), **targets).to(device)
    train_both(model.train(), plain.train(), mesh)
    assert_rebalanced(model, rebalance)

    # A rank that has finished serves its experts with their adapters.
    prompt, length = batch_of(peers.rank(), 0, device), 1 + 5 * peers.rank()
    tokens, expected = (m.eval().generate(prompt, max_new_tokens=length) for m in (model, plain))
    assert torch.equal(tokens, expected)

    if peers.rank() == 0:
        model.save_pretrained(folder / "adapter")
    dist.barrier(peers)
    assert_same_weights(PeftModel.from_pretrained(build(family), folder / "adapter"), plain)
    again = PeftModel.from_pretrained(on_mesh(build(family), mesh), folder / "adapter")
    assert_same_logits(again, plain)

    model.merge_and_unload(safe_merge=before).save_pretrained(folder / "merged")
    merged = plain.merge_and_unload()
    assert_same_weights(type(merged).from_pretrained(folder / "merged"), merged)


@rebalancing
@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    ("family", "ranks", "targets"),
    [("mixtral", 2, "attention"), ("qwen3_moe", 3, "both"), ("gpt_oss", 2, "both")],
)
def test_lora_trains_saves_and_merges(
    on_ranks, device, family, ranks, targets, before, rebalance, tmp_path
):
    on_ranks(ranks, lora, device, family, targets, before, rebalance, tmp_path)


def lora_under_fsdp(peers, device):
    mesh = mesh_of(peers, device, grid=True)
    model, plain = (with_lora(each, **TARGETS["both"]) for each in pair("mixtral", mesh))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    train_both(model, plain, mesh)


def test_lora_under_fsdp2_and_checkpointing(on_ranks, device):
    on_ranks(4, lora_under_fsdp, device)


def prompt_tuning(peers, device):
    mesh, tuned = mesh_of(peers, device), []
    for seed, model in zip((peers.rank(), 0), pair("mixtral", mesh), strict=True):
        torch.manual_seed(seed)
        config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        tuned.append(get_peft_model(model, config))
    train_both(*tuned, mesh)


def test_parameters_outside_the_base_model_are_averaged(on_ranks, device):
    on_ranks(2, prompt_tuning, device)


def one_rank_without_adapter(peers):
    model = with_lora(on_mesh(build("mixtral"), mesh_of(peers, "cpu")), **EXPERTS)
    if peers.rank() == 1:
        model.disable_adapter_layers()
    with pytest.raises(epflow.errors.MismatchError), torch.no_grad():
        model(batch_of(0, 0, "cpu"))


def test_ranks_must_agree_on_the_experts_adapter(on_ranks):
    on_ranks(2, one_rank_without_adapter)


def modules_to_save(peers):
    mesh, saved = mesh_of(peers, "cpu"), {**ATTENTION, "modules_to_save": ["experts"]}
    with pytest.raises(ValueError, match="apply PEFT before"):
        with_lora(on_mesh(build("mixtral"), mesh), **saved)
    with pytest.raises(ValueError, match=r"parallelize\(model, mesh\)"):
        epflow.parallelize(with_lora(build("mixtral"), **saved), peers)
    model, plain = (with_lora(build("mixtral"), **saved).train() for _ in range(2))
    train_both(on_mesh(model, mesh), plain, mesh, steps=2)


def test_experts_among_the_modules_to_save(on_ranks):
    on_ranks(2, modules_to_save)
