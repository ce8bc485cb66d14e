"""An all-gather through a process group's store, which a rank can leave at any moment.

A collective of gloo or NCCL cannot be taken back: it would pair with the peers' next one, whoever
makes it. Here each rank appends a record to a numbered log, and one that gives up appends a second.
The store orders appends, so all ranks read the same outcome: the all-gather took place if every
rank's record comes before any such withdrawal. Each rank passes through every log in turn, also
when it is late, so failures do not bring the numbers out of step.
"""

import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple, Protocol

from . import errors
from ._deadline import Deadline, poll

# A rank that comes for this waits on, while the peers in other calls fail.
RESET = "reset"

_HEADER = struct.Struct("<iiII")
_WITHDRAWN = -1
_LOOK_SECONDS = 0.02
# Longer than other waits' naps, since one server answers all ranks.
_LONGEST_NAP = 0.05
_PARTING_SECONDS = 0.15
_LINGER_SECONDS = 0.5


class Store(Protocol):
    """What this needs of a store of torch.distributed, whose annotations leave some of it out."""

    def add(self, key: str, amount: int, /) -> int: ...
    def append(self, key: str, value: bytes, /) -> None: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> bool: ...
    def get(self, key: str, /) -> bytes: ...
    def set(self, key: str, value: str, /) -> None: ...


class _Record(NamedTuple):
    rank: int
    number: int  # of the all-gather within its call, or _WITHDRAWN
    purpose: str
    data: bytes

    def pack(self) -> bytes:
        name = self.purpose.encode()
        return _HEADER.pack(self.rank, self.number, len(name), len(self.data)) + name + self.data


def _read_log(log: bytes, ranks: int) -> tuple[dict[int, _Record], int | None]:
    """Gives the records that count, and the rank that withdrew before all had come."""
    records: dict[int, _Record] = {}
    at = 0
    while at < len(log) and len(records) < ranks:
        rank, number, name_bytes, data_bytes = _HEADER.unpack_from(log, at)
        if number == _WITHDRAWN:
            return records, rank
        middle = at + _HEADER.size + name_bytes
        purpose = log[at + _HEADER.size : middle].decode()
        at = middle + data_bytes
        records[rank] = _Record(rank, number, purpose, log[middle:at])
    return records, None


def _name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 20} more" if len(ranks) > 20 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:20]))}{more}"


class StoreAllGather:
    """A `Bootstrap`'s all-gather. `hosts` tells that this process may be the store's server."""

    def __init__(self, store: Store, rank: int, ranks: int, hosts: bool) -> None:
        self._store, self._rank, self._ranks, self._hosts = store, rank, ranks, hosts

    def __call__(self, mine: bytes) -> bytes:
        return self.for_call("gather", Deadline(), Deadline.for_start)(mine)

    def gathers_made(self) -> int:
        """The same on all ranks between two collective calls."""
        return self._store.add(f"logs/{self._rank}", 0)

    def for_call(
        self, purpose: str, deadline: Deadline, limit: Callable[[Deadline], float], made: int = 0
    ) -> Callable[[bytes], bytes]:
        """Gives the all-gather of a call that has `made` some already.

        Each use waits for `limit(deadline)` seconds.
        """
        number = made - 1

        def allgather(mine: bytes) -> bytes:
            nonlocal number
            number += 1
            return self._gather(_Record(self._rank, number, purpose, mine), deadline, limit)

        return allgather

    def _gather(
        self, mine: _Record, deadline: Deadline, limit: Callable[[Deadline], float]
    ) -> bytes:
        """A thread talks to the store, whose calls block if its server has stopped."""
        # This thread sets `leaving` and the other reads it; the other fills `outcome`.
        leaving, outcome = threading.Event(), Future[bytes | list[int]]()

        def work() -> None:
            try:
                outcome.set_result(self._await_all(mine, leaving))
            except Exception as error:
                outcome.set_exception(error)

        start = time.monotonic()
        try:
            threading.Thread(target=work, name="epflow-bootstrap", daemon=True).start()
            while not (
                outcome.done() or deadline.aborted or time.monotonic() - start > limit(deadline)
            ):
                wait([outcome], _LOOK_SECONDS)
        finally:
            leaving.set()
            wait([outcome], _PARTING_SECONDS)
        try:
            result = outcome.result() if outcome.done() else []
        except errors.Error:
            raise
        except RuntimeError as error:
            raise errors.Error(
                f"could not {mine.purpose}: the process group's store failed: {error}"
            ) from error
        if isinstance(result, bytes):
            return result
        if deadline.aborted:
            raise errors.AbortedError(f"could not {mine.purpose}: the wait was aborted")
        silent = _name_ranks(result) if result else "the process group's store"
        raise errors.TimeoutError(
            f"could not {mine.purpose}: {silent} stayed silent past the deadline"
        )

    def _await_all(self, mine: _Record, leaving: threading.Event) -> bytes | list[int]:
        """Gives all ranks' bytes, or on `leaving` the ranks that had not come."""
        seen = {self._rank}
        while True:
            records, withdrawn = self._take_part(mine, leaving)
            if withdrawn is None and self._is_joint(mine, records):
                return b"".join(records[rank].data for rank in range(self._ranks))
            seen.update(records)
            if leaving.is_set():
                missing = [rank for rank in range(self._ranks) if rank not in records]
                # A peer that gave up a moment earlier was waiting too.
                return [rank for rank in missing if rank not in seen] or missing
            if mine.number > 0:
                raise errors.PeerError(f"could not {mine.purpose}: rank {withdrawn} gave up")

    def _is_joint(self, mine: _Record, records: dict[int, _Record]) -> bool:
        """False if this rank is to wait on in the next log, for peers that fail in this one."""
        for other in records.values():
            if other.number != mine.number and mine.number == 0:
                return False
        for other in records.values():
            if other.number != mine.number:
                raise errors.PeerError(f"could not {mine.purpose}: rank {other.rank} gave up")
            if other.purpose != mine.purpose and mine.purpose == RESET and mine.number == 0:
                return False
            if (other.purpose, len(other.data)) != (mine.purpose, len(mine.data)):
                raise errors.MismatchError(
                    f"could not {mine.purpose}: rank {other.rank} came to {other.purpose}, with "
                    f"{len(other.data)} bytes to this rank's {len(mine.data)}; all ranks must make "
                    "the same collective calls in the same order"
                )
        return True

    def _take_part(
        self, mine: _Record, leaving: threading.Event
    ) -> tuple[dict[int, _Record], int | None]:
        """Passes through this rank's next log.

        The rank that settles the outcome sets the key `end` after its append, and the others read
        the log after they have found that key. The last to have read deletes the keys.
        """
        store, ranks = self._store, self._ranks
        log = f"log/{store.add(f'logs/{self._rank}', 1)}"
        end, readers = f"{log}/end", f"{log}/readers"
        store.append(log, mine.pack())
        records, withdrawn = _read_log(store.get(log), ranks)
        if withdrawn is not None or len(records) == ranks:
            store.set(end, "1")
        else:
            poll(lambda: leaving.is_set() or store.check([end]), _LONGEST_NAP)
            if leaving.is_set():
                store.append(log, _Record(self._rank, _WITHDRAWN, "", b"").pack())
                store.set(end, "1")
            records, withdrawn = _read_log(store.get(log), ranks)
        if store.add(readers, 1) == ranks:
            for key in (log, readers, end):
                store.delete_key(key)
        elif self._hosts and withdrawn is None:
            # The store would end with this process, before the others have read.
            until = time.monotonic() + _LINGER_SECONDS
            poll(lambda: leaving.is_set() or time.monotonic() > until or not store.check([end]))
        return records, withdrawn
