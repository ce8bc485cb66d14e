"""`epflow check`: under its launchers, and with faults injected in the pool's ranks."""

import contextlib
import importlib.util
import io
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch

import epflow
from epflow._cluster import job, links, stages, workload
from epflow.commands import main

REGIMES = ["low_latency", "high_throughput"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def check_here(*arguments, environment=(), fault=None):
    """Gives the exit status and both outputs, of a check with few tokens."""
    out, err = io.StringIO(), io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        for name, value in dict(environment).items():
            patch.setenv(name, str(value))
        patch.setattr(stages, "_DECODE_TOKENS", 8)
        patch.setattr(stages, "_PREFILL_TOKENS", {"cpu": 16, "cuda": 16})
        patch.setattr(stages, "_LINK_TOKENS", {"cpu": 16, "cuda": 16})
        patch.setattr(stages, "_MOST_STEPS", 2)
        patch.setattr(stages, "_LINKS_SECONDS", 300)
        if fault:
            fault(patch)
        try:
            status = main(["check", *arguments])
        except SystemExit as end:
            status = end.code
    return status, out.getvalue(), err.getvalue()


def check_as_rank(peers, port, arguments, faults):
    rank = peers.rank()
    environment = {
        "RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": peers.size(), "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }  # fmt: skip
    torch.distributed.barrier(peers)
    return check_here(*arguments, environment=environment, fault=faults.get(rank))


@pytest.fixture
def check_on(on_ranks):
    def run(ranks, *arguments, faults=None, device="cpu"):
        arguments = ["--device", device, *arguments]
        return on_ranks(ranks, check_as_rank, free_port(), arguments, faults or {})

    return run


def assert_complete(report, nodes, regimes=REGIMES, all_links=True):
    """On a busy machine, the links of a check at its full size may run out of time."""
    assert report["passed"] and report["failures"] == [] and report["exact"] == regimes
    assert [place["node"] for place in report["ranks"]] == nodes
    pairs = sorted((link["source"], link["destination"]) for link in report["links"])
    assert pairs == list(itertools.product(range(len(nodes)), repeat=2)) if all_links else pairs
    assert all(link["bytes_per_second"] > 0 for link in report["links"])
    assert [trip["regime"] for trip in report["round_trips"]] == ["low_latency", *regimes]
    assert all(trip["seconds"] > 0 for trip in report["round_trips"])
    assert not all_links or all(trip["floor_seconds"] > 0 for trip in report["round_trips"])


def test_alone(device):
    status, out, err = check_here("--device", device.type)
    assert (status, err) == (0, "")
    assert "exact results: low latency, high throughput\n" in out and out.endswith("\npassed\n")


def test_under_torchrun(device):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launcher, *place, "-m", "epflow", "check", "--json", "--device", device.type]
    done = subprocess.run([*command, "--timeout", "120"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_complete(json.loads(done.stdout), [0, 0], all_links=False)


def test_over_mpi_under_mpirun():
    if not (importlib.util.find_spec("mpi4py") and shutil.which("mpirun")):
        pytest.skip("needs mpi4py and mpirun")
    settings = {
        "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo",
        "OMPI_MCA_oob_tcp_if_include": "lo",
    }  # fmt: skip
    command = ["mpirun", "-n", "3", sys.executable, "-m", "epflow", "check", "--json"]
    options = ["--device=cpu", "--transport=mpi", "--ranks-per-node=2", "--timeout=120"]
    done = subprocess.run(command + options, env=os.environ | settings, capture_output=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["transport"] == "mpi"
    assert_complete(report, [0, 0, 1], all_links=False)


def test_uneven_nodes(check_on, device):
    first, *others = check_on(3, "--json", "--ranks-per-node", "2", device=device.type)
    assert first[0] == 0 and others == [(0, "", "")] * 2
    report = json.loads(first[1])
    assert_complete(report, [0, 0, 1])
    kinds = {(link["source"], link["destination"]): link["kind"] for link in report["links"]}
    assert [kinds[1, to] for to in range(3)] == ["same_node", "same_rank", "between_nodes"]


def peer_memory_for_nvshmem(patch):
    def create(peers, **options):
        assert options["window_bytes"] == 0
        return epflow.Group(peers, **{**options, "transport": "auto"})

    patch.setattr(stages, "Group", create)


def test_a_transport_without_high_throughput(check_on):
    faults = dict.fromkeys(range(2), peer_memory_for_nvshmem)
    (_, out, _), _ = check_on(2, "--json", "--transport", "nvshmem", faults=faults)
    assert_complete(json.loads(out), [0, 0], ["low_latency"])


def no_time_for_links(patch):
    patch.setattr(stages, "_LINKS_SECONDS", -1)


def test_links_end_when_their_time_is_up(check_on):
    (status, out, _), _ = check_on(2, faults=dict.fromkeys(range(2), no_time_for_links))
    assert status == 0 and "(1 of 4 measured)" in out
    assert re.search(r"high throughput +16 +[\d,.]+ +-\n", out)


class FlipBit:
    """Changes one bit in the results of the calls that have these keywords."""

    def __init__(self, call, **keywords):
        self.call, self.keywords = call, keywords

    def __call__(self, patch):
        real = getattr(epflow.Group, self.call)

        def flipping(*arguments, **keywords):
            result = real(*arguments, **keywords)
            if all(keywords.get(name) == value for name, value in self.keywords.items()):
                (result[0] if self.call == "dispatch" else result).view(torch.int16)[0, -1] ^= 1
            return result

        patch.setattr(epflow.Group, self.call, flipping)


def another_version(patch):
    patch.setattr(stages, "__version__", "9.9")


def no_memory(patch):
    def fail(_):
        raise MemoryError("no room")

    patch.setattr(stages, "Rows", fail)


def no_plugin(patch):
    patch.setenv("EPFLOW_PLUGIN_PATH", "/nonexistent")


@pytest.mark.parametrize(
    ("fault", "stage", "message"),
    [
        (FlipBit("dispatch"), "in low latency", r"dispatch gave 1 wrong rows of \d+, from rank \d"),
        (FlipBit("dispatch", low_latency=False), "in high throughput", "dispatch gave 1 wrong"),
        (FlipBit("dispatch", layout="by_token"), "from rank 0 to rank 1", "dispatch gave 1 wrong"),
        (FlipBit("combine"), "in low latency", "combine gave 1 wrong rows of 8"),
        (another_version, "same settings on all ranks", "epflow is 9.9, but .* on rank 0"),
        (no_memory, "its device", "MemoryError: no room"),
    ],
)
def test_a_rank_that_differs_is_named(check_on, fault, stage, message):
    (status, out, err), other = check_on(2, "--json", faults={1: fault})
    assert status == 1 and other == (1, "", "")
    report = json.loads(out)
    (failure,) = report["failures"]
    assert not report["passed"] and failure["rank"] == 1 and failure["stage"].endswith(stage)
    assert re.search(f"{stage}\n  rank 1: {message}", err)


def test_an_absent_transport_says_what_to_install(check_on):
    faults = dict.fromkeys(range(2), no_plugin)
    (status, out, err), _ = check_on(2, "--transport", "mpi", faults=faults)
    assert status == 1 and "ranks 0-1: host" in out and out.endswith("FAILED\n")
    assert "failed to create a group" in err and "install MPI" in err


class LeaveAt:
    """The rank goes without a word when it comes to this function."""

    def __init__(self, owner=None, name=None):
        self.owner, self.name = owner, name

    def __call__(self, patch):
        patch.setattr(job, "_GRACE_SECONDS", 0.2)
        # On a busy machine it could end the pool's process.
        patch.setattr(job.Job, "_watched", lambda *_: contextlib.nullcontext())
        if self.owner:
            patch.setattr(self.owner, self.name, lambda *_, **__: sys.exit(9))


@pytest.mark.parametrize(
    "leave", [LeaveAt(job.Job, "connect"), LeaveAt(epflow.Group, "combine")], ids=["start", "step"]
)
def test_a_silent_rank_is_named(check_on, leave):
    faults = {0: LeaveAt(), 1: leave}
    (status, out, err), _ = check_on(2, "--json", "--timeout", "1.5", faults=faults)
    assert status == 1 and "rank 1 stayed silent" in err
    assert not json.loads(out)["passed"]


def impatient(patch):
    real = job.Job._gather

    def gather(self, value, _):
        return real(self, value, 0.1 if value[1] is None else 30)

    patch.setattr(job.Job, "_gather", gather)


def late(patch):
    real = stages.Rows
    patch.setattr(job, "_GRACE_SECONDS", 0.2)
    patch.setattr(stages, "Rows", lambda device: time.sleep(1) or real(device))


def test_a_rank_that_comes_too_late_fails_too(check_on):
    first, second = check_on(2, faults={0: impatient, 1: late})
    assert first[0] == 1 and "rank 1 stayed silent" in first[2]
    assert second[0] == 1 and "rank 0: it gave up" in second[2]


def test_a_call_that_never_returns_ends_the_process():
    ended = threading.Event()

    def hang(patch):
        def end(status):
            assert status == 1
            ended.set()

        patch.setattr(job, "_GRACE_SECONDS", 0)
        patch.setattr(os, "_exit", end)
        patch.setattr(stages, "Rows", lambda _: ended.wait(30) and sys.exit(1))

    _, out, err = check_here("--device=cpu", "--timeout=0.05", fault=hang)
    assert ended.is_set() and out.endswith("FAILED\n")
    assert "rank 0: a call has not returned in 0.1 seconds" in err


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["--timeout", "nan"], {}, "'nan' is not above 0"),
        (["--ranks-per-node", "0"], {}, "'0' is not a whole number above 0"),
        (["--device=cpu", "--transport=nccl"], {}, "for the cuda back end only"),
        ([], {"WORLD_SIZE": 2, "RANK": 2}, "RANK is '2'; it must be a number from 0 to 1"),
        ([], {"WORLD_SIZE": 2, "RANK": 1, "MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        ([], {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 0, "MASTER_ADDR": ""}, "MASTER_ADDR"),
    ],
)
def test_bad_settings_are_refused(arguments, environment, message):
    status, _, err = check_here(*arguments, environment=environment)
    assert status in (1, 2) and message in err


def test_every_rank_is_in_the_first_links():
    nodes = [0, 0, 0, 1, 1, 1, 2, 2]
    pairs = list(links.pairs_in_order(nodes))
    assert sorted(pairs) == list(itertools.product(range(8), repeat=2))
    for kind in ("same_node", "between_nodes"):
        assert {a for a, b in pairs[:17] if links.kind_of(a, b, nodes) == kind} == set(range(8))


def test_the_floor_counts_a_token_once_for_a_rank_or_node():
    nodes, destinations = [0, 0, 1, 1], torch.tensor([[0, 1, 1, 2], [2, 3, 3, 2], [1, 0, 0, 0]])

    def floor(relayed, **rows_per_second):
        rates = {kind: rows * workload.ROW_BYTES for kind, rows in rows_per_second.items()}
        return links.floor_seconds(0, destinations, nodes, rates, relayed)

    assert floor(False, same_rank=100, same_node=100, between_nodes=1) == 2 * 3
    assert floor(True, same_rank=100, same_node=100, between_nodes=1) == 2 * 2
    assert floor(True, same_rank=100, same_node=0.5, between_nodes=1) == 2 * 2 / 0.5
    assert floor(True, same_rank=100, same_node=100) is None
