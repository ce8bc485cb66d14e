"""A damaged file gives a sound result or an ArgumentError of one line, and nothing else.

EPFLOW_FUZZ_ROUNDS lengthens the run.
"""

import io
import json
import os
import random
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from epflow.balance.formats.loads import read_loads
from epflow.balance.formats.plans import WRITERS, plan_in_order, read_plan
from epflow.errors import ArgumentError

# Python's own parsers warn of the odd string literals that they meet in damaged files.
pytestmark = pytest.mark.filterwarnings("ignore:.*invalid (.* )?(escape|literal)")

ROUNDS = int(os.environ.get("EPFLOW_FUZZ_ROUNDS", "1000"))
TABLE = np.array([[90, 4, 17, 0], [3, 250, 8, 41]], np.int32)
PLAN = plan_in_order(2, 6, 4)
WORDS = [
    *(bytes([letter]) for letter in b",;\t\n\r \"'.-#[]{}:&*!e\0\xff"),
    *b"nan 1e999 null true [] {} layer total 0 -1 99999999999999999999 \xd9\xa3 \xc2\xb2".split(),
]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 1, 4, 20, len(data)])
        pieces = [b"", rng.choice(WORDS), data[other : other + 12], rng.randbytes(1)]
        if rng.random() < 0.4 and start < len(data):
            data[start] = rng.choice([data[start] ^ 1 << rng.randrange(8), data[other - 1]])
        else:
            data[start:end] = rng.choice(pieces)
    return bytes(data)


def check_loads(path):
    table = read_loads([path]).table
    assert table.ndim == 2 and table.size and np.isfinite(table).all() and table.min() >= 0


def check_plan(path):
    plan, _ = read_plan(path, 2).fit((2, 4, 6), np.arange(2), [])
    assert plan[:2].shape == (2, 6) and all(set(row) == {0, 1, 2, 3} for row in plan.tolist())


def fuzz(tmp_path, check, seed, wrap=bytes):
    path, rng, refused = tmp_path / "input", random.Random(len(seed)), 0
    path.write_bytes(wrap(seed))
    check(path)
    for _ in range(ROUNDS):
        data = mutate(seed, rng)
        path.unlink()
        path.write_bytes(wrap(data))
        try:
            check(path)
        except ArgumentError as error:
            assert str(error).isprintable() and len(str(error)) < 1000, data
            refused += 1
        except Exception as error:
            raise AssertionError(f"on {data!r}") from error
    assert refused > 0


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


@pytest.mark.parametrize(
    "seed",
    [
        b"layer,expert_0,expert_1,total\n0,90,4,94\n1,3,250,253\n",
        b'\xef\xbb\xbfLoads;;\r\n;0;1\r\n\r\nL0;1.234,5;"4"\r\nL1;3;2,5\r\n',
        b"0 9.0e+01 4\n1 3 250\n2 7 7\n",
        "0\t1\n90\t4\n".encode("utf-16"),
        json.dumps({"logical_count": [TABLE.tolist()] * 2}).encode(),
        saved(lambda file: np.save(file, TABLE)),
        safetensors.numpy.save({"7_0": TABLE[0], "7_1": TABLE[1]}),
    ],
    ids=["csv", "spreadsheet", "bare", "utf-16", "json", "npy", "safetensors"],
)
def test_loads(tmp_path, seed):
    fuzz(tmp_path, check_loads, seed)


@pytest.mark.parametrize("engine", WRITERS)
def test_plans(tmp_path, engine):
    fuzz(tmp_path, check_plan, WRITERS[engine](PLAN, np.arange(2), 2).encode())


@pytest.mark.parametrize("part", ["archive", "pickle"])
@pytest.mark.parametrize("kind", ["statistics", "records"])
def test_torch_files(tmp_path, part, kind):
    torch = pytest.importorskip("torch")
    dump = {"rank": 0, "logical_count": torch.from_numpy(TABLE)[None]}
    if kind == "records":
        records = [{"global_physical_count": torch.ones(2, 6), "input_ids": [1, 2]}] * 2
        dump = {"last_physical_to_logical_map": torch.from_numpy(PLAN), "records": records}
    seed = saved(lambda file: torch.save(dump, file))
    if part == "archive":
        return fuzz(tmp_path, check_loads, seed)

    # Checksums would catch every change to the pickle, so each gets a sound archive around it.
    with zipfile.ZipFile(io.BytesIO(seed)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def wrap(pickle):
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in {**members, "archive/data.pkl": pickle}.items():
                archive.writestr(name, data)
        return file.getvalue()

    fuzz(tmp_path, check_loads, members["archive/data.pkl"], wrap)
