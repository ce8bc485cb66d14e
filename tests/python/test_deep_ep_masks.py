"""Going on without a rank through DeepEP's mask calls, as vLLM makes them."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

from deep_ep_cases import Step, environment
from epflow import errors
from epflow.deep_ep import Buffer, _masks
from epflow.deep_ep._settings import read_settings
from test_deep_ep import low_latency_round_trip

LOST = 0


class Survivor:
    def __init__(self, peers, device, timeout, waits=0):
        with environment(TIMEOUT=60, QUERY_WAITS=waits):
            self.buffer = Buffer(peers, enable_shrink=True)
        self.step, self.without = Step(peers, device), Step(peers, device)
        self.without.own.weights.masked_fill_(
            torch.isin(self.step.own.ids, self.step.held[LOST]), 0
        )
        self.status = torch.full((self.step.ranks,), 7, dtype=torch.int32, device=device)
        self.step.check(self.run(), quantized=True)
        assert not any(self.query())
        dist.barrier(peers)
        self.set_timeout(timeout)

    def set_timeout(self, seconds):
        self.buffer.runtime.groups[0].set_timeout(seconds)

    def run(self):
        return low_latency_round_trip(self.buffer, self.step)

    def query(self):
        self.buffer.low_latency_query_mask_buffer(self.status)
        return self.status.tolist()

    def time_out(self):
        # On CUDA the step may return before its kernels give up.
        with contextlib.suppress(errors.TimeoutError):
            self.run().cpu()

    def recover(self):
        self.buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        self.buffer.low_latency_clean_mask_buffer()
        self.buffer.low_latency_update_mask_buffer(LOST, True)
        self.set_timeout(60)
        assert self.query() == [1, 0, 0]
        self.without.check(self.run(), quantized=True)


def stalled(peers, device, noticed):
    rank = Survivor(peers, device, 0.3 if device.type == "cpu" else 2)
    if rank.step.rank != LOST:
        if noticed:
            rank.time_out()
            assert rank.query() == [1, 0, 0]
        else:
            rank.buffer.low_latency_update_mask_buffer(LOST, True)
        rank.recover()
    # The wait that the survivors gave up leaves all ranks able to come together later.
    dist.barrier(peers)
    rank.set_timeout(60)
    rank.buffer.low_latency_clean_mask_buffer()
    assert rank.query() == [0, 0, 0]
    rank.step.check(rank.run(), quantized=True)


@pytest.mark.parametrize("noticed", [True, False])
def test_survivors_alone_clean_the_mask(on_ranks, device, noticed):
    on_ranks(3, stalled, device, noticed)


def killed(rank, device, path, ended):
    """The deadline is long, so only knowing of the death ends the survivors' wait in time."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=3)
    survivor = Survivor(dist.group.WORLD, device, 60)
    if rank == LOST:
        os.kill(os.getpid(), signal.SIGKILL)
    assert ended.wait(200)
    for _ in ("unmasked", "masked"):
        start = time.monotonic()
        survivor.recover()
        assert time.monotonic() - start < 30


def test_survivors_do_not_wait_for_a_killed_rank(device, tmp_path):
    context = multiprocessing.get_context("forkserver")
    store, ended = tmp_path / "store", context.Event()
    ranks = [context.Process(target=killed, args=(n, device, store, ended)) for n in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(200)
        process.kill()
        ended.set()
    assert [process.exitcode for process in ranks] == [-signal.SIGKILL, 0, 0]


def early_query(peers, device):
    rank = Survivor(peers, device, 0.3 if device.type == "cpu" else 2)
    if rank.step.rank != LOST:
        rank.time_out()
        # On CUDA a query usually comes before the host has seen the time-out.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rank.buffer.runtime.groups[0], "check", lambda: None)
            assert rank.query() == [2, 0, 0]
        rank.set_timeout(60)
        rank.without.check(rank.run(), quantized=True)
        assert rank.query() == [1, 0, 0]
    dist.barrier(peers)


def test_the_dispatch_after_an_early_query_sets_the_mask(on_ranks, device):
    on_ranks(3, early_query, device)


def waiting_query(peers, device):
    rank = Survivor(peers, device, 0.3 if device.type == "cpu" else 2, waits=1)
    if rank.step.rank != LOST:
        group = rank.buffer.runtime.groups[0]
        if device.type == "cpu":
            # As on CUDA, the step times out only while the host waits for the stream.
            group._wait_for_stream = rank.time_out
        else:
            rank.run()
        assert rank.query() == [1, 0, 0] and group.masked_ranks() == [LOST]
        rank.set_timeout(60)
        rank.without.check(rank.run(), quantized=True)
    dist.barrier(peers)


def test_one_query_sets_the_mask_after_a_step_that_is_still_queued(on_ranks, device):
    on_ranks(3, waiting_query, device)


def test_queries_wait_except_in_vllm(monkeypatch):
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    assert read_settings().query_waits
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert not read_settings().query_waits
    with environment(QUERY_WAITS=1):
        assert read_settings().query_waits


def test_a_process_that_may_not_be_read_is_unknown(monkeypatch):
    """A rank on another host may have the id of another user's process on this one."""

    def refuse(path):
        raise PermissionError(path)

    assert _masks._start_time(os.getpid()) is not None
    monkeypatch.setattr(_masks.Path, "read_bytes", refuse)
    assert _masks._start_time(os.getpid()) is None


def replayed(peers, device):
    # A group that an earlier test left to the collector would synchronise during a capture.
    gc.collect()
    rank = Survivor(peers, device, 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = rank.run()
    if rank.step.rank != LOST:
        graph.replay()
        rank.buffer.low_latency_query_mask_buffer(rank.status)
        assert not torch.cuda.current_stream().query()
        assert rank.status.tolist()[LOST] == 2
        assert rank.query() == [1, 0, 0]
        rank.buffer.low_latency_clean_mask_buffer()
        rank.buffer.low_latency_update_mask_buffer(LOST, True)
        graph.replay()
        rank.without.check(y, quantized=True)
    dist.barrier(peers)


def test_a_query_does_not_wait_but_shows_a_later_time_out(on_ranks, cuda):
    on_ranks(3, replayed, cuda)
