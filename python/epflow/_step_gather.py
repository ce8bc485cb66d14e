"""A barrier and an all-gather that are steps of the group.

They have a step's deadline, abort and Ctrl-C, and a failure breaks the group until a reset. A rank
that comes with another call, such as its next batch, raises a mismatch at once. Layers with
`copies` step on another group, so there the ranks time out.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .errors import ArgumentError, PeerError
from .handle import Handle


class GroupLike(Protocol):
    """What these calls need of a `Group`, whose own reset uses them."""

    device: torch.device
    max_tokens: int
    _options: dict[str, Any]

    def prepare(
        self, ids: Tensor, *, low_latency: bool, capacity: int, receipt: Sequence[str],
        statistics: Tensor | None, tag: int,
    ) -> Handle: ...  # fmt: skip
    def check(self) -> None: ...
    def masked_ranks(self) -> list[int]: ...
    def _wait_for_stream(self) -> None: ...


def wait_for_stream(group: GroupLike) -> None:
    """Unlike a copy to or from the device, it hears Ctrl-C."""
    if group.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ArgumentError("this call waits on the host, so it cannot be captured in a CUDA graph")
    group._wait_for_stream()


def _step(group: GroupLike, purpose: str, statistics: Tensor | None) -> Tensor | None:
    digest = hashlib.blake2b(purpose.encode(), digest_size=7).digest()
    handle = group.prepare(
        torch.empty(0, 1, dtype=torch.int32, device=group.device),
        low_latency=group.max_tokens > 0,
        capacity=0,
        receipt=[] if statistics is None else ["statistics"],
        statistics=statistics,
        tag=int.from_bytes(digest, "little"),
    )
    wait_for_stream(group)
    return handle.receipt.get("statistics")


def barrier(group: GroupLike, purpose: str) -> None:
    """Returns once all ranks have come with the same `purpose`. On CUDA it waits on the host.

    Before a collective of torch.distributed, it keeps any rank from starting one that a failed peer
    will never join.
    """
    _step(group, purpose, None)
    group.check()


def allgather(group: GroupLike, purpose: str, mine: bytes) -> bytes:
    """A `Bootstrap`'s all-gather, for a group that carries statistics. Masked ranks give zeros."""
    most = 4 * (group._options["max_statistics"] - 1)
    parts = []
    for first in range(0, len(mine), most):
        part = mine[first : first + most]
        # The first word is not 0, since a routing that failed gives zeros.
        words = bytearray(len(mine).to_bytes(4, "little") + part + bytes(-len(part) % 4))
        statistics = torch.frombuffer(words, dtype=torch.int32).to(group.device)
        gathered = _step(group, f"{purpose} {len(mine)} {first}", statistics)
        assert gathered is not None
        rows = gathered.cpu().numpy()
        if not rows[:, 0].all() and np.count_nonzero(rows[:, 0] == 0) > len(group.masked_ranks()):
            group.check()
            raise PeerError(f"could not {purpose}: the step failed on another rank")
        parts.append(rows.view(np.uint8)[:, 4 : 4 + len(part)])
    return np.concatenate(parts, axis=1).tobytes()
