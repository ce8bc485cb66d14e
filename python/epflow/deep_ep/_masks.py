"""DeepEP's mask buffer, on the masks of the low-latency groups.

DeepEP's kernels mask a silent rank by themselves, each rank alone. epflow's survivors agree on the
host, so here a time-out fails its step, and the mask follows in one of these calls.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import errors
from .._checks import require_dimensions, require_size
from ..group import Group
from ._runtime import Runtime, is_capturing


def _groups(runtime: Runtime) -> list[Group]:
    if is_capturing():
        raise errors.ArgumentError("masks are kept on the host, so they cannot be graph captured")
    return [group for group in runtime.groups if group.max_tokens]


def _mask(groups: Iterable[Group], dead: list[int]) -> None:
    for group in groups:
        dead = group.mask(dead)


def query(runtime: Runtime, status: Tensor) -> None:
    require_dimensions("mask_status", status, 1, "[ranks]")
    if status.dtype != torch.int32 or len(status) != runtime.ranks:
        raise errors.ArgumentError(
            f"mask_status is {status.dtype} {list(status.shape)}; it must be torch.int32 "
            f"[{runtime.ranks}]"
        )
    groups = _groups(runtime)
    for group in groups:
        runtime.streams(group.device).stay()
        try:
            group.synchronize()
        except errors.TimeoutError:
            _mask((other for other in groups if other is not group), group.mask())
    status.zero_()
    for rank in runtime.masked_ranks():
        status[rank] = 1


def update(runtime: Runtime, rank: int, masked: bool) -> None:
    groups = _groups(runtime)
    if require_size("rank_to_mask", rank, 0) >= runtime.ranks:
        raise errors.ArgumentError(f"rank_to_mask is {rank}; there are {runtime.ranks} ranks")
    if masked == (rank in runtime.masked_ranks()):
        return
    if not masked:
        raise errors.UnavailableError(
            f"rank {rank} cannot be unmasked alone; call low_latency_clean_mask_buffer on all ranks"
        )
    if not groups:
        raise errors.UnavailableError("no rank can be masked before the first low_latency_dispatch")
    _mask(groups, [rank])


def clean(runtime: Runtime) -> None:
    groups = _groups(runtime)
    # Rejoining aborts whatever still waits, whereas DeepEP's call is in stream order.
    runtime.drain()
    for group in groups:
        group.rejoin(runtime.bootstrap)
