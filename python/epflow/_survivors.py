"""How the ranks of several hosts agree on who is dead, through their process group's store.

It is the protocol of src/group/membership.c. Each rank has a key with the latest epoch that it has
entered. It advances its own by compare-and-set, and a rank that has entered evicts another in the
same way, so one operation of the store decides whether a rank is a member.
"""

import time
from typing import Any

import torch.distributed as dist

from . import errors
from ._deadline import Deadline, poll
from ._store_gather import StoreAllGather
from .bootstrap import Bootstrap

_EVICTED = " evicted"
# A survivor that began to wait after this rank needs up to a deadline more.
_MARGIN_SECONDS = 2.0
_LONGEST_NAP = 0.05


class Survivors:
    """One group's. All ranks construct it between the same two of the store's all-gathers."""

    def __init__(self, allgather: StoreAllGather, rank: int, ranks: int) -> None:
        store: Any = allgather._store
        prefix = f"masks/{allgather.gathers_made()}"
        self._store: Any = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        self._rank, self._ranks, self._hosts, self._epoch = rank, ranks, allgather._hosts, 0

    def agree(self, dead: bytes | None, deadline: Deadline) -> Bootstrap:
        """Gives a bootstrap of the ranks that came. It does not wait for those set in `dead`."""
        if dead and dead[self._rank]:
            raise errors.ArgumentError(
                f"dead_ranks names this rank, {self._rank}; one that is to be masked makes no call"
            )
        try:
            members = self._find_members(dead or bytes(self._ranks), deadline)
        except errors.Error:
            raise
        except RuntimeError as error:
            message = f"could not mask: the process group's store failed: {error}"
            raise errors.Error(message) from error
        store: Any = dist.PrefixStore(f"epoch/{self._epoch}", self._store)  # type: ignore[attr-defined]
        rank = members.index(self._rank)
        return Bootstrap(rank, len(members), StoreAllGather(store, rank, len(members), self._hosts))

    def _swap(self, rank: int, expected: str, wanted: str) -> str:
        """An absent key counts as empty."""
        return str(self._store.compare_set(str(rank), expected, wanted).decode())

    def _read(self, rank: int) -> str:
        return self._store.get(str(rank)).decode() if self._store.check([str(rank)]) else ""

    def _has_entered(self, word: str) -> bool:
        return int(word.removesuffix(_EVICTED) or 0) >= self._epoch

    def _find_members(self, dead: bytes, deadline: Deadline) -> list[int]:
        self._epoch += 1
        if self._swap(self._rank, str(self._epoch - 1 or ""), str(self._epoch)).endswith(_EVICTED):
            raise errors.AbortedError(
                f"rank {self._rank}, this one, has been masked; it can only destroy the group"
            )
        end = time.monotonic() + deadline.seconds + _MARGIN_SECONDS
        members: list[int] = []
        undecided = set(range(self._ranks))

        def decide() -> bool:
            late = time.monotonic() >= end
            for rank in sorted(undecided):
                word = self._read(rank)
                if (late or dead[rank]) and not (self._has_entered(word) or _EVICTED in word):
                    word = self._swap(rank, word, word + _EVICTED)
                if self._has_entered(word):
                    members.append(rank)
                if self._has_entered(word) or _EVICTED in word:
                    undecided.remove(rank)
            return not undecided

        poll(decide, _LONGEST_NAP)
        return sorted(members)
