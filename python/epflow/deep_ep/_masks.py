"""DeepEP's mask buffer, on the masks of the low-latency groups.

DeepEP's kernels mask a silent rank by themselves, each rank alone. epflow's survivors agree on the
host, so here a time-out fails its step, and the mask follows once a host has seen the time-out.
"""

import contextlib
import functools
import os
import struct
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from .. import _native, errors
from .._checks import require_dimensions, require_size
from .._deadline import Deadline
from ..bootstrap import allgather_for
from ..group import Group
from ._runtime import Runtime, is_capturing

# The int32 columns of `_native.copy_peer_health`.
_COLUMNS, _SILENT, _MASKED = 6, 4, 5
# What a query that does not wait gives for a rank that is silent and not yet masked. It differs
# from the 1 that follows, so that repeating a step whenever the mask changes repeats each lost one.
_NOT_YET_MASKED = 2
_PROCESS = struct.Struct("<qq")


def _start_time(pid: int) -> int | None:
    """None if the process has ended or is hidden. The time tells it from another of its id."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])


def _mask(groups: Iterable[Group], dead: list[int]) -> None:
    for group in groups:
        dead = group.mask(dead)


def _queue_query(groups: list[Group], status: Tensor) -> None:
    """Steps that are still queued may time out, so their kernels' own record is read after them."""
    records = [status.new_empty(len(status), _COLUMNS) for _ in groups]
    for group, record in zip(groups, records, strict=True):
        _native.copy_peer_health(group._native, record)
    health = functools.reduce(torch.bitwise_or, records)
    status.copy_(health[:, _MASKED].add(health[:, _SILENT], alpha=_NOT_YET_MASKED))


class Masks:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._processes: dict[int, tuple[int, int]] | None = None
        self._queried = False

    def _groups(self) -> list[Group]:
        return [group for group in self._runtime.groups if group.max_tokens]

    def _groups_to_change(self) -> list[Group]:
        if is_capturing():
            raise errors.ArgumentError("masks are set on the host, so that cannot be captured")
        self._queried = False
        return self._groups()

    def before_dispatch(self) -> None:
        """Masks the ranks of a time-out that the latest query came too early to see."""
        if self._queried and not is_capturing():
            self._queried = False
            # Any other error is left for the end of a combine, where the ranks stay in step.
            if any(group.silent_ranks() for group in self._groups()):
                self._mask_silent_ranks()

    def learn_processes(self) -> None:
        """Collective, after a group was made. Ranks of other hosts or containers stay unknown."""
        if self._processes is None:
            mine = _PROCESS.pack(os.getpid(), _start_time(os.getpid()) or 0)
            everyone = enumerate(_PROCESS.iter_unpack(self._runtime.bootstrap.allgather(mine)))
            self._processes = {
                rank: (pid, start) for rank, (pid, start) in everyone if _start_time(pid) == start
            }

    def _ended_ranks(self) -> list[int]:
        processes = (self._processes or {}).items()
        return [rank for rank, (pid, start) in processes if _start_time(pid) != start]

    def _mask_silent_ranks(self) -> None:
        groups = self._groups()
        for group in groups:
            try:
                group.check()
            except errors.TimeoutError:
                _mask((other for other in groups if other is not group), group.mask())

    def query(self, status: Tensor) -> None:
        ranks = self._runtime.ranks
        require_dimensions("mask_status", status, 1, "[ranks]")
        if status.dtype != torch.int32 or len(status) != ranks:
            raise errors.ArgumentError(
                f"mask_status is {status.dtype} {list(status.shape)}; it must be torch.int32 "
                f"[{ranks}]"
            )
        groups = self._groups()
        # A copy to another device waits anyway.
        is_beside = bool(groups) and all(group.device == status.device for group in groups)
        if is_beside and is_capturing():
            _queue_query(groups, status)
        elif is_beside and not self._runtime.settings.query_waits:
            self._mask_silent_ranks()
            self._queried = True
            _queue_query(groups, status)
        else:
            self._wait_and_query(groups, status)

    def _wait_and_query(self, groups: list[Group], status: Tensor) -> None:
        if is_capturing():
            raise errors.ArgumentError(
                "a query can be captured only after the first low_latency_dispatch, and with "
                "mask_status on that call's device"
            )
        for group in groups:
            self._runtime.streams(group.device).stay()
            group._wait_for_stream()
        self._mask_silent_ranks()
        status.zero_()
        for rank in self._runtime.masked_ranks():
            status[rank] = 1

    def update(self, rank: int, masked: bool) -> None:
        runtime, groups = self._runtime, self._groups_to_change()
        if require_size("rank_to_mask", rank, 0) >= runtime.ranks:
            raise errors.ArgumentError(f"rank_to_mask is {rank}; there are {runtime.ranks} ranks")
        if masked == (rank in runtime.masked_ranks()):
            return
        if not masked:
            raise errors.UnavailableError(
                f"rank {rank} cannot be unmasked alone; call low_latency_clean_mask_buffer on all "
                "ranks"
            )
        if not groups:
            raise errors.UnavailableError(
                "no rank can be masked before the first low_latency_dispatch"
            )
        _mask(groups, [rank])

    def _all_ranks_come(self, groups: list[Group]) -> bool:
        deadline = min((group._deadline for group in groups), key=Deadline.for_step)
        barrier = allgather_for(
            self._runtime.bootstrap, "clean the mask", Deadline(deadline.seconds), Deadline.for_step
        )
        # The store, too, may have ended with a rank.
        with contextlib.suppress(errors.Error):
            barrier(b"")
            return True
        return False

    def clean(self) -> None:
        """It must leave the groups ready by itself, since a graph's replay may come next."""
        runtime, groups = self._runtime, self._groups_to_change()
        # Masking and rejoining abort whatever still waits, but DeepEP's call is in stream order.
        runtime.drain()
        if not groups:
            return
        ended = self._ended_ranks()
        if ended or not self._all_ranks_come(groups):
            _mask(groups, [*ended, *runtime.masked_ranks()])
        else:
            for group in groups:
                group.rejoin(runtime.bootstrap)
