"""`epflow plan`, from the arguments to the files that the engines read."""

import json
import os
import re
import subprocess
import sys
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from epflow import balance
from epflow.commands import main

LOADS = np.random.default_rng(0).lognormal(5, size=(2, 5, 32)).round()
LOADS[:, :2] = 0  # two dense layers
SHAPE = "--slots 40 --ranks 8"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("old.npy", LOADS[0])
    np.save("new.npy", LOADS[1])


@pytest.fixture
def run(capsys):
    def run(line, *more, status=0):
        assert main(["plan", *line.split(), *more]) == status
        return "".join(capsys.readouterr())

    return run


def moe_rows(engine, path):
    """Reads the file as its engine does, holding it to the engine's rules."""
    text = Path(path).read_text()
    if engine == "sglang":
        ((key, rows),) = json.loads(text).items()
        assert key == "physical_to_logical_map" and len(rows) == 5
        assert all(len(row) == 40 and set(row) == set(range(32)) for row in rows)
        return np.array(rows[2:])
    if engine == "trtllm":
        document = yaml.safe_load(text)
        rows = document.pop("initial_global_assignments")
        assert document == {"num_slots": 40, "layer_updates_per_iter": 0}
        assert list(rows) == [2, 3, 4]
        return np.array(list(rows.values()))
    document = json.loads(text)
    layers = document["layer_list"]
    assert document["moe_layer_count"] == 3 and [one["layer_id"] for one in layers] == [0, 1, 2]
    for layer in layers:
        assert layer["device_count"] == 8
        assert [device["device_id"] for device in layer["device_list"]] == list(range(8))
    rows = [[device["device_expert"] for device in layer["device_list"]] for layer in layers]
    return np.array(rows).reshape(3, 40)


def figure(output, name):
    return float(re.search(rf"^{name} +([0-9.]+)", output, re.MULTILINE)[1])


@pytest.mark.parametrize("engine", ["sglang", "trtllm", "ascend"])
def test_plan_then_replan(run, engine):
    output = run(f"old.npy {SHAPE} --format {engine} -o plan.json")
    fresh = balance.plan(LOADS[0, 2:], 40, 8)
    old = moe_rows(engine, "plan.json")
    assert (old == fresh.slot_to_expert).all()
    by_rank = LOADS[0, 2:].reshape(3, 8, 4).sum(axis=2)
    before = (by_rank.max(axis=1) / by_rank.mean(axis=1)).mean()
    assert figure(output, "balance before") == round(before, 4)
    assert figure(output, "balance after") == round(fresh.balance.mean(), 4)
    assert figure(output, "lower bound") == round(fresh.bound.mean(), 4)

    output = run(f"new.npy {SHAPE} --previous plan.json --max-moved 0.1 -o plan.json")
    moved = (moe_rows("sglang", "plan.json") != old).sum(axis=1)
    assert moved.max() == 4 and figure(output, "slots moved") == moved.sum()
    before = balance.measure(LOADS[1, 2:], old, 8).balance.mean()
    assert figure(output, "balance after") < figure(output, "balance before") == round(before, 4)


def test_dense_layers_keep_their_previous_rows(run):
    previous = np.tile(np.arange(40)[::-1] % 32, (5, 1))
    np.save("previous.npy", previous)
    run(f"new.npy {SHAPE} --previous previous.npy -o plan.json")
    rows = json.loads(Path("plan.json").read_text())["physical_to_logical_map"]
    assert rows[:2] == previous[:2].tolist()


def test_groups(run):
    assert "4 groups kept on 2 nodes" in run(f"old.npy {SHAPE} --groups 4 --nodes 2")
    output = run("old.npy --slots 48 --ranks 12 --groups 8 --nodes 3")
    assert "3 nodes do not divide 8 groups" in output


def test_pipes():
    command = [sys.executable, "-m", "epflow", "plan", "/dev/stdin", "--slots=4", "--ranks=2"]
    output = subprocess.check_output(command, input="10,10,1,1\n", text=True)
    assert figure(output, "balance after") == 1


def test_a_failed_write_leaves_the_old_plan(run, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    Path("plan.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space left on device: 'plan.json'" in run(f"old.npy {SHAPE} -o plan.json", status=1)
    assert Path("plan.json").read_text() == "old"
    assert sorted(os.listdir()) == ["new.npy", "old.npy", "plan.json"]


def test_writing_keeps_links_and_permissions(run):
    Path("real.json").touch(0o640)
    Path("link.json").symlink_to("real.json")
    with open("real.json") as reader:
        run(f"old.npy {SHAPE} -o link.json")
        assert reader.read() == ""
    assert Path("link.json").is_symlink() and Path("real.json").stat().st_mode & 0o777 == 0o640
    assert moe_rows("sglang", "real.json").shape == (3, 40)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("may_chown", [True, False])
def test_writing_keeps_the_owner(run, monkeypatch, may_chown):
    def refuse(*arguments):
        raise PermissionError

    Path("plan.json").touch(0o600)
    os.chown("plan.json", 1234, 5678)
    if not may_chown:
        monkeypatch.setattr(os, "chown", refuse)
    run(f"old.npy {SHAPE} -o plan.json")
    status = os.stat("plan.json")
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 5678, 0o600)
    assert moe_rows("sglang", "plan.json").shape == (3, 40)
    assert sorted(os.listdir()) == ["new.npy", "old.npy", "plan.json"]


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/{}", "log"])
def test_a_redirected_stream_is_appended_to(run, name):
    run(f"old.npy {SHAPE} -o plan.json")
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        command = f"-m epflow plan old.npy {SHAPE} -o {name.format(log.fileno())}".split()
        streams = {"stdout": log, "stderr": subprocess.PIPE, "pass_fds": [log.fileno()]}
        done = subprocess.run([sys.executable, *command], check=True, **streams)
    assert Path("log").read_text() == "earlier\n" + Path("plan.json").read_text()
    assert b"balance after" in done.stderr


def test_a_plan_that_began_as_an_array_is_updated_in_place(run):
    with open("plan", "wb") as file:
        np.save(file, np.tile(np.arange(40) % 32, (5, 1)))
    for loads in ("old.npy", "new.npy"):
        run(f"{loads} {SHAPE} --previous plan -o beside")
        run(f"{loads} {SHAPE} --previous plan -o plan")
        assert Path("plan").read_text() == Path("beside").read_text()


def test_no_name_of_an_input_is_written(run):
    Path("stats").mkdir()
    Path("stats/meta_info.json").write_text('{"num_experts": 32}')
    save_file({"0_2": LOADS[0, 2]}, "stats/rank0.safetensors")
    np.save("previous.npy", np.tile(np.arange(40) % 32, (5, 1)))
    with zipfile.ZipFile("dump.pt", "w") as dump:
        dump.writestr("dump/data.pkl", b"")
    os.link("old.npy", "link.npy")
    for line in (
        "stats -o stats/meta_info.json",
        "stats/rank0.safetensors --report stats/meta_info.json",
        "old.npy -o link.npy",
        "old.npy --previous dump.pt -o dump.pt",
        "old.npy --recorded-under previous.npy -o previous.npy",
    ):
        assert "would overwrite" in run(f"{line} {SHAPE}", status=1)


@pytest.mark.parametrize(
    ("engine", "setting"),
    [("sglang", "--ep-num-redundant-experts"), ("ascend", "num_redundant_experts")],
)
def test_the_engines_demands_are_named(run, engine, setting):
    output = run(f"old.npy {SHAPE} --format {engine} -o plan")
    assert f"{setting} set to 8" in output and "ends in .json" in output
    assert "note" not in run(f"old.npy --slots 32 --ranks 8 --format {engine} -o plan.json")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"absent.csv {SHAPE}", "absent.csv"),
        ("old.npy --slots 24 --ranks 8", "fewer than the 32 experts"),
        ("old.npy --slots 36 --ranks 8", "multiple of --ranks, 8, such as 40"),
        ("old.npy --slots 40 --ranks 0", "--ranks is 0"),
        (f"old.npy {SHAPE} --max-moved 0.1", "needs --previous"),
        (f"old.npy {SHAPE} --previous plan.json --max-moved 10", "from 0 to 1"),
        ("old.npy --slots 48 --ranks 8 --previous plan.json", "40 slots a layer, not 48"),
        ("old.npy --slots 40 --ranks 4 --previous plan.json", "8 devices, not 4"),
        (f"old.npy {SHAPE} --previous new.npy", "32 slots a layer, not 40|not an expert id"),
        (f"old.npy {SHAPE} -o old.npy", "would overwrite the loads"),
        (f"old.npy {SHAPE} -o out --report ./out", "would overwrite the plan"),
        (f"old.npy {SHAPE} --previous plan.json --report plan.json", "the previous plan"),
        (f"old.npy {SHAPE} -o absent/plan.json", "folder does not exist"),
        (f"old.npy {SHAPE} -o .", "is a folder"),
    ],
)
def test_refusals(run, line, words):
    run(f"old.npy {SHAPE} --format ascend -o plan.json")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    output = run(line, status=1)
    assert re.search(words, output) and output.count("\n") == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"initial_global_assignments: {{2: {list(range(40))}}}", "lacks layer 3"),
        ("initial_global_assignments: " + "[" * 500, "nested too deeply"),
        (json.dumps([[0] * 40] * 5), "layer 0 has no slot for expert 1"),
        (json.dumps([[0] * 40] * 4), "the plan has 4 layers"),
        ('{"logical_count": [[1]]}', "not a plan"),
    ],
    ids=range(5),
)
def test_bad_previous_plans(run, text, words):
    Path("previous").write_text(text)
    assert words in run(f"old.npy {SHAPE} --previous previous", status=1)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_text_as_text(run):
    name = "<img src=x onerror=alert(1)>&amp;\udcff.csv"
    Path(name).write_text("<script>alert(1)</script>\nlayer,e0,e1,e2,e3\n0,9,1,1,1\n1,2,8,1,1\n")
    output = run("--slots 6 --ranks 2 --report page.html", name)
    page = Page("page.html")
    assert name.replace("\udcff", "?") in page.text
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    links = [value for key, value in page.attributes if key in ("href", "src")]
    assert len(links) == 1 and links[0].startswith("data:image/png")
    assert page.tags.count("svg") == 8
    for name in ("balance before", "balance after"):
        assert f"{figure(output, name):.4f}" in page.text


def test_the_report_shows_what_spare_slots_gain_in_decode(run):
    np.save("even.npy", np.ones((2, 32)))
    output = run("even.npy --slots 48 --ranks 8 --decode-rows 32 --report page.html")
    assert "planned for decode steps of 32 choices" in output
    text = " ".join(Page("page.html").text.split())
    found = re.search(r"takes ([\d.]+)% less with the shared rule, and [\d.]+% longer with", text)
    assert found and 10 < float(found[1]) < 40


@pytest.mark.parametrize(
    ("loads", "shape"),
    [
        (np.zeros((2, 4)), "--slots 4 --ranks 2"),
        (np.ones((1, 1)), "--slots 1 --ranks 1"),
        (np.eye(2, 4) * 1e-320, "--slots 16 --ranks 16"),
        (np.ones((300, 8)), "--slots 64 --ranks 4 --groups 2 --nodes 2"),
    ],
)
def test_reports_of_odd_shapes(run, loads, shape):
    np.save("odd.npy", loads)
    run(f"odd.npy {shape} --report page.html")
    page = Page("page.html")
    drawn = " ".join(value for key, value in page.attributes if key != "href")
    assert page.tags.count("svg") == 8 and not re.search(r"\b(nan|inf)\b", page.text + drawn)
