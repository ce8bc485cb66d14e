"""The engines' recordings, written here with the libraries that the engines write them with."""

import collections
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

from epflow.balance.formats import files
from epflow.balance.formats.loads import read_loads
from epflow.errors import ArgumentError

STEPS = np.random.default_rng(0).integers(1, 100, size=(3, 5, 8), dtype=np.int32)
STEPS[:, :2] = 0  # two dense layers
TOTAL = STEPS.sum(axis=0).tolist()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def read(*paths):
    return read_loads(paths).table.tolist()


def refuses(path, words):
    with pytest.raises(ArgumentError, match=words) as caught:
        read(path)
    assert path.name in str(caught.value)


@pytest.mark.parametrize("array", [STEPS, np.array(TOTAL, ">f4", order="F")])
def test_npy_and_json(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    (tmp_path / "a.json").write_text(json.dumps({"logical_count": array.tolist()}), "utf-8-sig")
    (tmp_path / "bare").write_text(json.dumps(array.tolist()))
    for name in ("a.npy", "a.json", "bare"):
        assert read(tmp_path / name) == TOTAL
    assert read_loads([tmp_path / "a.npy"]).moe_layers.tolist() == [2, 3, 4]


def test_sums_do_not_overflow(tmp_path):
    np.save(tmp_path / "a.npy", np.full((4, 1, 2), 2**31 - 1, np.int32))
    assert read(tmp_path / "a.npy", tmp_path / "a.npy") == [[8 * (2**31 - 1)] * 2]


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("protocol", [2, 4])
def test_sglang_statistics(tmp_path, torch, dtype, protocol):
    buffer = torch.zeros(9, 7, 4, dtype=getattr(torch, dtype))
    view = buffer.permute(2, 1, 0)[1:, 2:, 1:]
    view.copy_(torch.from_numpy(STEPS))
    dump = collections.OrderedDict(
        rank=0, logical_count=view, average_utilization_rate_over_window=None, empty=view[:0]
    )
    torch.save(dump, tmp_path / "dump.pt", pickle_protocol=protocol)
    assert read(tmp_path / "dump.pt") == TOTAL


def test_sglang_records_of_several_ranks(tmp_path, torch):
    slot_to_expert = torch.tensor([[0, 1, 2, 0], [2, 2, 1, 0]])
    record = {
        "forward_pass_id": 1,
        "gatherer_key": "primary",
        "global_physical_count": torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]], dtype=torch.int32),
        "input_ids": [5, 70000, 2**40],
        "misc_objects": [{"layer_id": 0, 3: (1.5, True)}],
    }
    for rank in range(2):
        dump = {"last_physical_to_logical_map": slot_to_expert, "records": [record] * (rank + 1)}
        torch.save(dump, tmp_path / f"expert_distribution_recorder_17.5_{rank}.pt")
    assert read(tmp_path) == [[15, 6, 9], [24, 21, 33]]


def test_pickled_code_is_not_run(tmp_path, torch):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"logical_count": torch.ones(2, 4), "extra": MakesFolder()}, tmp_path / "a.pt")
    refuses(tmp_path / "a.pt", "asks for 'posix.mkdir'")
    (tmp_path / "rank_0.pkl").write_bytes(pickle.dumps(MakesFolder()))
    refuses(tmp_path / "rank_0.pkl", "bare pickle")
    np.save(tmp_path / "a.npy", np.array([MakesFolder()]))
    refuses(tmp_path / "a.npy", "not an NPY array of numbers")
    assert not (tmp_path / "ran").exists()


def test_tensors_stay_within_their_storage_and_the_limit(tmp_path, torch):
    torch.save({"logical_count": torch.ones(1).expand(2**20, 64, 64)}, tmp_path / "a.pt")
    refuses(tmp_path / "a.pt", "too large")
    torch.save({"logical_count": torch.ones(4, 4)}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: -4 if name.endswith("data/0") else None])
    refuses(tmp_path / "b.pt", "past its storage")


@pytest.mark.parametrize("kind", ["view", "views", "lists", "compressed"])
def test_a_small_file_cannot_cost_much(tmp_path, torch, kind):
    table = torch.zeros(16, 3600, dtype=torch.uint8)
    dump = {
        "view": lambda: table.expand(30_000, -1, -1),
        "views": lambda: [table[:] for _ in range(200)],
        "lists": lambda: [[[0] * 4000] * 1000] * 8,
        "compressed": lambda: table.repeat(200, 1, 1),
    }[kind]()
    torch.save({"logical_count": dump}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED * (kind == "compressed"))
    assert (tmp_path / "b.pt").stat().st_size < 100_000
    refuses(tmp_path / "b.pt", "too large: .* expands to")


def test_trtllm_folder(tmp_path):
    meta = tmp_path / "meta_info.json"
    meta.write_text('{"num_experts": 8, "num_experts_per_token": 2}')
    for rank, steps in enumerate(([0, 1], [2])):
        counts = {f"{100 + at}_{layer}": STEPS[at, layer] for at in steps for layer in (2, 3, 4)}
        save_file(counts, tmp_path / f"rank{rank}.safetensors")
    assert read(tmp_path) == read(meta) == TOTAL
    assert read(tmp_path / "rank1.safetensors") == STEPS[2].tolist()
    meta.write_text('{"num_experts": 16}')
    refuses(tmp_path, "counts of 16 experts")
    save_file({"weight": STEPS[0, 0]}, tmp_path / "rank0.safetensors")
    refuses(tmp_path, "'weight' is not <iteration>_<layer>")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"logical_count": [[1, 2], [3]]}', r"logical_count\[1\] has 1 entries"),
        ('{"logical_count": [[1, 2], [3, "4"]]}', r"logical_count\[1\]\[1\] is '4'"),
        ('{"logical_count": [[1, 2], [3, null]]}', r"\[1\]\[1\] is None"),
        ('{"logical_count": [[1, NaN]]}', "nan at layer 0, expert 1"),
        ('{"logical_count": [[[1, 5]], [[1, -2]]]}', "-2 at step 1, layer 0, expert 1"),
        ('{"logical_count": [[1e308, 1e308]]}', "too large for 64 bits"),
        ('{"logical_count": []}', "is empty"),
        ('{"logical_count": 5}', r"must be \[steps, layers, experts\]"),
        ('{"physical_to_logical_map": [[0]]}', "its keys are 'physical_to_logical_map'"),
        ('{"logical_count": [[1, 2', "not valid JSON"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_json(tmp_path, text, words):
    (tmp_path / "a.json").write_text(text)
    refuses(tmp_path / "a.json", words)


@pytest.mark.parametrize(
    ("start", "limit"),
    [(b"1,2\n", files.MAX_TEXT_BYTES), (files.NPY_MAGIC, files.MAX_BINARY_BYTES)],
)
def test_files_past_the_limit(tmp_path, start, limit):
    with (tmp_path / "big").open("wb") as file:
        file.write(start)
        file.truncate(limit + 1)
    refuses(tmp_path / "big", f"{limit >> 20:,} MiB")


def test_files_that_disagree(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 4)))
    np.save(tmp_path / "b.npy", np.ones((2, 6)))
    with pytest.raises(ArgumentError, match=r"b\.npy: it has 2 layers of 6 experts"):
        read(tmp_path / "a.npy", tmp_path / "b.npy")
    refuses(tmp_path, "the folder has neither")
