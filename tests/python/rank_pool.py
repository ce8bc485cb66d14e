"""Processes that many tests share as ranks, since starting one takes seconds."""

import datetime
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

RANKS = 4
DEADLINE_SECONDS = 300


def _serve(rank, backend, store_path, connection):
    faulthandler.enable()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # NCCL takes several ranks on one GPU only if it believes them to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        f"file://{store_path}",
        rank=rank,
        world_size=RANKS,
        timeout=datetime.timedelta(seconds=DEADLINE_SECONDS),
    )
    groups = {size: dist.new_group(list(range(size))) for size in range(1, RANKS + 1)}
    while True:
        try:
            ranks, function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, function(groups[ranks], *arguments)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


class RankPool:
    def __init__(self, backend="gloo"):
        self._backend = backend
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["pytest", "transformers.modeling_utils"])
        self._processes, self._connections = [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(RANKS):
            ours, theirs = self._context.Pipe()
            arguments = (rank, self._backend, f"{self._folder.name}/store", theirs)
            self._processes.append(self._context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._connections = [], []

    def run(self, ranks, function, *arguments):
        """Gives each rank's result. After a failure the processes are replaced."""
        __tracebackhide__ = True
        if not self._processes:
            self._start()
        waiting = {self._connections[rank]: rank for rank in range(ranks)}
        results = [None] * ranks
        try:
            for connection in waiting:
                connection.send((ranks, function, arguments))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, DEADLINE_SECONDS)
                assert ready, f"ranks {sorted(waiting.values())} did not finish"
                rank = waiting.pop(ready[0])
                succeeded, results[rank] = ready[0].recv()
                if not succeeded:
                    raise AssertionError(f"rank {rank} failed:\n{results[rank]}")
        except BaseException:
            self.stop()
            raise
        return results
