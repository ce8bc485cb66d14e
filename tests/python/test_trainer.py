"""transformers' Trainer and accelerate, on the pool's 4 ranks, against the same in one process."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from peft import PeftModel
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import epflow
from mesh_cases import (
    ATTENTION,
    CLOSE,
    EXPERTS,
    adam,
    assert_rebalanced,
    mesh_of,
    on_mesh,
    rebalancing,
    weights_of,
    with_lora,
)
from reference_models import VOCABULARY, build

pytestmark = pytest.mark.nccl

RANKS, STEPS = 4, 4
FAMILY = "qwen3_moe"


@contextlib.contextmanager
def as_launched(peers):
    """accelerate reads its place from the environment, and keeps it for the process."""
    place = {}
    if peers is not None:
        place = {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": RANKS}
        place |= {"LOCAL_WORLD_SIZE": RANKS, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def examples(masks):
    tokens = torch.randint(VOCABULARY, (64, 8), generator=torch.Generator().manual_seed(0))
    # Ranks then have different numbers of labels, which Trainer's mean allows for.
    kept = [torch.arange(8) < (3 + at % 6 if masks else 8) for at in range(64)]
    return [{"input_ids": t, "labels": t.where(k, -100)} for t, k in zip(tokens, kept, strict=True)]


def make_model(peers, device, rebalance=False, lora=False, grid=False):
    model = build(FAMILY).train()
    if peers is not None:
        on_mesh(model, mesh_of(peers, device, grid), rebalance=rebalance)
    return with_lora(model, **ATTENTION, **EXPERTS) if lora else model


def make_trainer(model, ranks, device, folder, **changes):
    settings = {
        "max_steps": STEPS, "per_device_train_batch_size": 8 // ranks, "save_steps": 2,
        "gradient_accumulation_steps": 2, "max_grad_norm": 1.0, "learning_rate": 3e-3,
        "adam_epsilon": 1e-3, "weight_decay": 0.1, "logging_steps": 1, "disable_tqdm": True,
        "report_to": "none", "use_cpu": device.type == "cpu", "dataloader_pin_memory": False,
        "per_device_eval_batch_size": 8, "remove_unused_columns": False,
    }  # fmt: skip
    arguments = TrainingArguments(folder, **{**settings, **changes})
    trainer = Trainer(model, arguments, train_dataset=examples(masks=True))
    if arguments.fp16 and device.type == "cpu":  # accelerate makes a scaler only for a GPU
        trainer.accelerator.native_amp, trainer.accelerator.scaler = (
            True,
            torch.amp.GradScaler("cpu"),
        )
    return trainer


def run_trainer(peers, device, folder, options, changes, checkpoint=None):
    with as_launched(peers):
        model = make_model(peers, device, **options)
        trainer = make_trainer(model, RANKS if peers else 1, device, folder, **changes)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert_rebalanced(model, options.get("rebalance"))
        trainer.save_model(folder / "final")
        norms = [each["grad_norm"] for each in trainer.state.log_history if "grad_norm" in each]
        loss = trainer.evaluate(examples(masks=False))["eval_loss"]
        return {name: value.numpy() for name, value in weights_of(model).items()}, norms, loss


@rebalancing
@pytest.mark.parametrize("options", [{}, {"grid": True}, {"lora": True}], ids=["", "grid", "lora"])
def test_trainer_trains_saves_and_resumes(on_ranks, device, options, rebalance, tmp_path):
    expected = run_trainer(None, device, tmp_path / "plain", options, {})
    options, folder = {**options, "rebalance": rebalance}, tmp_path / "parallel"
    for checkpoint in (None, str(folder / "checkpoint-2")):
        output = folder / "resumed" if checkpoint else folder
        for found in on_ranks(RANKS, run_trainer, device, output, options, {}, checkpoint):
            torch.testing.assert_close(found, expected, **CLOSE)
        if options.get("lora"):
            saved = PeftModel.from_pretrained(build(FAMILY), output / "final", torch_device="cpu")
        else:
            saved = type(build(FAMILY)).from_pretrained(output / "final")
        weights = {name: value.numpy() for name, value in weights_of(saved).items()}
        torch.testing.assert_close(weights, expected[0], **CLOSE)


def assert_near_step(found, expected):
    """Narrow types round otherwise for other batch shapes, so the steps agree only so far."""
    start = weights_of(build(FAMILY))
    error = step = 0.0
    for name, value in start.items():
        error += ((found[name] - expected[name]) ** 2).sum()
        step += ((expected[name] - value.numpy()) ** 2).sum()
    assert error**0.5 < 0.2 * step**0.5


@rebalancing
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer_in_mixed_precision(on_ranks, device, precision, rebalance, tmp_path):
    changes = {precision: True, "gradient_checkpointing": True}
    expected, _, _ = run_trainer(None, device, tmp_path / "plain", {}, changes)
    results = on_ranks(RANKS, run_trainer, device, tmp_path, {"rebalance": rebalance}, changes)
    for found, _, _ in results:
        torch.testing.assert_close(found, results[0][0], rtol=0, atol=0)
    assert_near_step(results[0][0], expected)


def run_accelerate(peers, device, folder, rebalance, resumes=False, precision="no"):
    with as_launched(peers):
        accelerator = Accelerator(
            cpu=device.type == "cpu", gradient_accumulation_steps=2, mixed_precision=precision
        )
        model = make_model(peers, device, rebalance)
        loader = DataLoader(examples(masks=False), batch_size=8 // accelerator.num_processes)
        model, optimizer, loader = accelerator.prepare(model, adam(model), loader)
        dtypes = set()
        experts = (
            accelerator.unwrap_model(model, keep_fp32_wrapper=True).model.layers[0].mlp.experts
        )
        experts.act_fn.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
        if resumes:
            accelerator.load_state(folder / "state")
            loader = accelerator.skip_first_batches(loader, 4)
        for index, batch in enumerate(loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if index == 3 and not resumes:
                accelerator.save_state(folder / "state")
        assert dtypes == {torch.float32 if precision == "no" else torch.bfloat16}
        accelerator.unwrap_model(model).save_pretrained(
            folder / "final",
            is_main_process=accelerator.is_main_process,
            state_dict=accelerator.get_state_dict(model),
        )
        return {name: value.numpy() for name, value in weights_of(model).items()}


@rebalancing
def test_an_accelerate_loop_trains_saves_and_resumes(on_ranks, device, rebalance, tmp_path):
    expected = run_accelerate(None, device, tmp_path / "plain", False)
    for resumes in (False, True):
        for found in on_ranks(RANKS, run_accelerate, device, tmp_path, rebalance, resumes):
            torch.testing.assert_close(found, expected, **CLOSE)
    saved = weights_of(type(build(FAMILY)).from_pretrained(tmp_path / "final"))
    torch.testing.assert_close(
        {name: each.numpy() for name, each in saved.items()}, expected, **CLOSE
    )


def test_an_accelerate_loop_in_bfloat16(on_ranks, device, tmp_path):
    expected = run_accelerate(None, device, tmp_path / "plain", False, precision="bf16")
    results = on_ranks(RANKS, run_accelerate, device, tmp_path, False, False, "bf16")
    assert_near_step(results[0], expected)


def foreign_checkpoint(peers, folder):
    with as_launched(peers):
        trainer = make_trainer(make_model(peers, "cpu"), RANKS, torch.device("cpu"), folder)
        with pytest.raises(ValueError, match=r"the checkpoint has no .*experts"):
            trainer.train(resume_from_checkpoint=str(folder))


def test_a_checkpoint_whose_experts_trainer_would_skip_is_refused(on_ranks, tmp_path):
    build(FAMILY).save_pretrained(tmp_path)
    on_ranks(RANKS, foreign_checkpoint, tmp_path)


def too_few_processes(peers):
    with as_launched(None), pytest.raises(ValueError, match="1 processes, but the mesh has 4"):
        Accelerator(cpu=True).prepare(make_model(peers, "cpu"))


def test_accelerate_must_deal_batches_to_all_of_the_mesh(on_ranks):
    on_ranks(RANKS, too_few_processes)


def plain_experts(peers, folder, lora):
    cpu = torch.device("cpu")
    with as_launched(peers):
        model = build(FAMILY).train()
        if peers is not None:
            epflow.parallelize(model, peers)
        if not lora:
            with pytest.raises(ValueError, match=r"parallelize\(model, mesh\)"):
                make_trainer(model, RANKS, cpu, folder).train()
            with pytest.warns(RuntimeWarning, match=r"parallelize\(model, mesh\)"):
                Accelerator(cpu=True).prepare(epflow.parallelize(build(FAMILY), peers))
            return None
        model = with_lora(model, **ATTENTION)
        make_trainer(model, RANKS if peers else 1, cpu, folder).train()
        return {name: each.numpy() for name, each in weights_of(model).items() if "lora" in name}


def test_without_a_mesh_only_frozen_experts_are_admitted(on_ranks, tmp_path):
    on_ranks(RANKS, plain_experts, tmp_path, False)
    expected = plain_experts(None, tmp_path / "plain", True)
    for found in on_ranks(RANKS, plain_experts, tmp_path, True):
        torch.testing.assert_close(found, expected, **CLOSE)
    assert (tmp_path / f"checkpoint-{STEPS}" / "adapter_model.safetensors").is_file()
