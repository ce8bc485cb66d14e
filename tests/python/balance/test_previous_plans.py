"""`epflow plan` with a plan in force: counts by slot, and layers that the loads lack."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from epflow import balance
from epflow.balance.formats.plans import WRITERS, read_plan
from epflow.commands import main

EXPERTS, RANKS = 16, 4
# Layer 0 is dense. The loads divide evenly among any number of replicas that occurs.
LOADS = 840 * np.random.default_rng(0).lognormal(2, size=(3, EXPERTS)).round().astype(np.int32)
LOADS[0] = 0


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(["plan", *line.split(), f"--ranks={RANKS}"]) == status
        return "".join(capsys.readouterr())

    return run


def write_previous(slots, engine="trtllm", layers=3):
    """A plan for other loads, of layers 1 and up."""
    stale = np.random.default_rng(1).lognormal(size=(layers, EXPERTS))
    plan = balance.plan(stale, slots, RANKS).slot_to_expert
    Path("old").write_text(WRITERS[engine](plan, np.arange(1, layers), RANKS))
    return plan


def by_slot(plan):
    replicas = np.array([np.bincount(row) for row in plan])
    return np.take_along_axis(LOADS // replicas, plan, axis=1).astype(np.int32)


def record(counts):
    Path("stats").mkdir()
    Path("stats/meta_info.json").write_text(json.dumps({"num_experts": counts.shape[1]}))
    for rank in range(2):
        save_file({f"5_{at}": counts[at] // 2 for at in (1, 2)}, f"stats/rank{rank}.safetensors")


def check_figures(output, previous):
    """The command's figures, against what the true loads give."""
    for name, plan in (("before", previous[1:]), ("after", read_plan(Path("new"), RANKS).rows)):
        truth = balance.measure(LOADS[1:], plan, RANKS).balance.mean()
        assert float(re.search(rf"balance {name} +([0-9.]+)", output)[1]) == round(truth, 4)


@pytest.mark.parametrize(("slots", "flag"), [(20, ""), (16, "--recorded-under old")])
def test_counts_by_slot_are_folded(run, slots, flag):
    previous = write_previous(slots)
    record(by_slot(previous))
    output = run(f"stats --slots {slots} --previous old {flag} --format trtllm -o new")
    check_figures(output, previous)
    assert output.count("the counts are by slot") == 1


@pytest.mark.parametrize(("slots", "flag"), [(20, ""), (16, "--recorded-under none")])
def test_counts_by_expert_are_not(run, slots, flag):
    previous = write_previous(slots)
    record(LOADS)
    output = run(f"stats --slots {slots} --previous old {flag} --format trtllm -o new")
    check_figures(output, previous)


@pytest.mark.parametrize("loads", ["stats", "slots.npy"])
def test_the_new_plan_may_have_other_slots_than_the_recording(run, loads):
    counts = by_slot(write_previous(20))
    record(counts)
    np.save("slots.npy", counts)
    run(f"{loads} --slots 24 --recorded-under old --format trtllm -o new")
    expected = balance.plan(LOADS[1:], 24, RANKS).slot_to_expert
    assert read_plan(Path("new"), RANKS).rows.tolist() == expected.tolist()


def test_doubt_names_the_flag(run):
    record(by_slot(write_previous(16)))
    assert "name its plan with --recorded-under" in run("stats --slots 16")
    output = run("stats --slots 16 --previous old", status=1)
    assert "--recorded-under old if" in output and "--recorded-under none if" in output


def test_counts_that_no_plan_can_fold(run):
    record(by_slot(write_previous(20)))
    Path("online").write_text(Path("old").read_text().replace("iter: 0", "iter: 2"))
    assert "layer_updates_per_iter: 0" in run("stats --slots 20 --previous online", status=1)
    Path("a.json").write_text(json.dumps({"logical_count": LOADS.tolist()}))
    assert "need no --recorded-under" in run("a.json --slots 20 --recorded-under old", status=1)
    write_previous(24)
    assert "it has 20 counts a layer" in run("stats --slots 24 --previous old", status=1)


@pytest.mark.parametrize("written", WRITERS)
@pytest.mark.parametrize("read", WRITERS)
@pytest.mark.parametrize("zero_rows", [0, 1])
def test_a_draft_layer_keeps_its_row(run, read, written, zero_rows):
    previous = write_previous(20, read, layers=4)
    np.save("loads.npy", np.pad(LOADS, ((0, zero_rows), (0, 0))))
    output = run(f"loads.npy --slots 20 --previous old --format {written} -o new")
    planned = balance.plan(LOADS[1:], 20, RANKS, previous=previous[1:3]).slot_to_expert
    rows = read_plan(Path("new"), RANKS).rows
    assert rows[written == "sglang" :].tolist() == [*planned.tolist(), previous[3].tolist()]
    assert "without load keep their rows" in output
    if written == "trtllm":
        document = yaml.safe_load(Path("new").read_text())
        assert list(document["initial_global_assignments"]) == [1, 2, 3]
