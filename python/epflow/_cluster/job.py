"""The ranks that a launcher started, and how they tell each other their results and failures.

They talk through the launcher's store alone, so the check needs neither gloo nor NCCL to say what
is wrong with the exchange.
"""

import contextlib
import datetime
import json
import os
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from .. import errors
from .._deadline import Deadline
from .._store_gather import StoreAllGather
from ..bootstrap import Bootstrap

T = TypeVar("T")

# torch's annotations do not export its stores.
_STORES: Any = dist

# Ranks whose waits run out together report within this time of each other.
_GRACE_SECONDS = 2.0
# A message's length and first bytes. Most fit, and so take one all-gather.
_HEAD = struct.Struct("<I60s")
_GAVE_UP = "it gave up, and has printed why"


class Launcher(NamedTuple):
    """Its name, and those of its environment variables."""

    name: str
    rank: str
    ranks: str
    local_rank: str


# Innermost first, as srun may start either of the others.
_LAUNCHERS = (
    Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    Launcher(
        "mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
    ),
    Launcher("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


class StageError(errors.Error):
    """A stage has failed. Each entry of `failures` has a rank, the stage and a message."""

    def __init__(self, stage: str, messages: dict[int, str], known_to_all: bool = False) -> None:
        self.known_to_all = known_to_all
        self.failures = [
            {"rank": rank, "stage": stage, "message": message} for rank, message in messages.items()
        ]
        ranks_by_message: dict[str, list[int]] = {}
        for rank, message in messages.items():
            ranks_by_message.setdefault(message, []).append(rank)
        lines = [f"{name_ranks(ranks)}: {text}" for text, ranks in ranks_by_message.items()]
        super().__init__("\n  ".join([f"failed to {stage}", *lines]))


def name_ranks(ranks: list[int]) -> str:
    """Gives "ranks 0-3, 8" for ascending ranks."""
    present = set(ranks)
    firsts = [rank for rank in ranks if rank - 1 not in present]
    lasts = [rank for rank in ranks if rank + 1 not in present]
    runs = [str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(runs)}"


def _read_number(name: str, least: int, most: int) -> int:
    text = os.environ.get(name)
    if text is None or not text.isdecimal() or not least <= int(text) <= most:
        raise errors.ArgumentError(
            f"{name} is {'not set' if text is None else repr(text)}; it must be a number from "
            f"{least} to {most}"
        )
    return int(text)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, errors.Error) else f"{type(error).__name__}: {error}"


class Job:
    """This process's place among the ranks. Without a launcher it is the only one.

    Args:
        on_stuck: Called on another thread if a stage outlasts every deadline of epflow's, as it
            can inside NCCL, MPI or the driver. It must end the process.
    """

    def __init__(self, timeout: float, on_stuck: Callable[[StageError], None]) -> None:
        self.rank, self.ranks, self.local_rank, self.launcher = 0, 1, 0, "none"
        self.timeout, self._on_stuck = timeout, on_stuck
        self.bootstrap = Bootstrap(0, 1, bytes)
        self._allgather: StoreAllGather | None = None
        found = next((each for each in _LAUNCHERS if each.ranks in os.environ), None)
        if found is not None:
            self.launcher = found.name
            self.ranks = _read_number(found.ranks, 1, 2**31 - 1)
            self.rank = _read_number(found.rank, 0, self.ranks - 1)
            # srun sets PMI's variables too, but has no MPI_LOCALRANKID.
            local = [name for name in (found.local_rank, "SLURM_LOCALID") if name in os.environ]
            self.local_rank = _read_number(local[0], 0, self.ranks - 1) if local else self.rank

    def connect(self) -> None:
        if self.ranks == 1:
            return
        stage = "reach the other ranks"
        with self._watched(stage):
            try:
                store, hosts = self._open_store()
            except (RuntimeError, OSError) as error:
                raise StageError(stage, {self.rank: str(error).partition("\n")[0]}) from error
        # torchrun keeps its store when it restarts the ranks.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")

        def allgather_under(name: str) -> StoreAllGather:
            part = _STORES.PrefixStore(f"epflow/check/{attempt}/{name}", store)
            return StoreAllGather(part, self.rank, self.ranks, hosts)

        self._allgather = allgather_under("results")
        self.bootstrap = Bootstrap(self.rank, self.ranks, allgather_under("group"))

    def _open_store(self) -> tuple[object, bool]:
        host = os.environ.get("MASTER_ADDR")
        if not host:
            raise errors.ArgumentError(
                "MASTER_ADDR is not set; give every rank the host of rank 0 in it, and a free "
                "port there in MASTER_PORT"
            )
        port = _read_number("MASTER_PORT", 1, 65535)
        hosts = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        limit = datetime.timedelta(seconds=self.timeout)
        try:
            store = _STORES.TCPStore(host, port, None, hosts, limit, wait_for_workers=False)
        except RuntimeError as error:
            raise errors.Error(f"no store at {host}:{port}, the host of rank 0: {error}") from error
        return store, hosts

    @contextlib.contextmanager
    def _watched(self, stage: str) -> Iterator[None]:
        seconds = 2 * (self.timeout + _GRACE_SECONDS)
        stuck = StageError(stage, {self.rank: f"a call has not returned in {seconds:g} seconds"})
        timer = threading.Timer(seconds, self._on_stuck, [stuck])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _gather(self, value: object, seconds: float) -> list[Any]:
        mine = json.dumps(value).encode()
        if self._allgather is None:
            return [json.loads(mine)]
        gather = self._allgather.for_call("hear from all ranks", Deadline(), lambda _: seconds)
        heads = list(_HEAD.iter_unpack(gather(_HEAD.pack(len(mine), mine))))
        if all(length <= len(text) for length, text in heads):
            return [json.loads(text[:length]) for length, text in heads]
        room = max(length for length, _ in heads)
        texts = gather(mine.ljust(room))
        return [json.loads(texts[at : at + room]) for at in range(0, len(texts), room)]

    def run(self, stage: str, work: Callable[[], T]) -> list[T]:
        """Collective. Gives every rank's result, through JSON, or raises StageError on all.

        Args:
            stage: Completes "failed to ...".
        """
        result, failure, seconds = None, None, self.timeout + _GRACE_SECONDS
        with self._watched(stage):
            try:
                result = work()
            except Exception as error:
                failure = _describe(error)
                # The silent rank has had its time.
                seconds = _GRACE_SECONDS if isinstance(error, errors.TimeoutError) else seconds
        try:
            outcomes = self._gather([result, failure], seconds)
        except errors.Error as error:
            message = str(error) if failure is None else f"{failure}; then {error}"
            raise StageError(stage, {self.rank: message}) from error
        if failures := {rank: text for rank, (_, text) in enumerate(outcomes) if text is not None}:
            raise StageError(stage, failures, known_to_all=_GAVE_UP not in failures.values())
        return [each for each, _ in outcomes]

    def leave(self) -> None:
        """A launcher ends all ranks once one has failed, so they wait for each other to print."""
        with contextlib.suppress(errors.Error):
            # A late rank reads this as the outcome of its stage.
            self._gather([None, _GAVE_UP], _GRACE_SECONDS)
