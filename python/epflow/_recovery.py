"""A group's faults, and its recovery from them."""

import array
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from . import _native, errors
from ._checks import require_size
from ._core import Core
from ._deadline import Deadline, poll
from ._followers import followers_of, reset_followers
from ._store_gather import RESET, StoreAllGather
from ._survivors import Survivors
from .bootstrap import (
    Bootstrap,
    Peers,
    allgather_for,
    allgather_for_creation,
    expert_group,
    to_bootstrap,
)

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._step_gather import GroupLike

CREATE = "create or rejoin the group"
# A reset waits this much longer than a step, and then this much for the peers that it has told.
_RESET_GRACE_SECONDS, _RESET_LAST_SECONDS = 0.2, 0.55


def _wait_for_all_ranks(bootstrap: Bootstrap, deadline: Deadline, cores: Sequence[Core]) -> None:
    """Waits until all ranks have come to reset, and leaves the `cores` aborted.

    A peer that waits for this rank in a step comes only after its own deadline, which may have
    begun later. So when time is up, this rank refuses that step, and waits a little longer.
    """

    def barrier(limit: Callable[[Deadline], float]) -> None:
        allgather_for(bootstrap, RESET, deadline, limit)(b"")

    try:
        try:
            barrier(lambda deadline: deadline.for_start() + _RESET_GRACE_SECONDS)
        finally:
            # Steps must fail if the reset does. Any earlier, this could cancel a refusal that is
            # still queued on the GPU, and that the peers need in order to come.
            for core in cores:
                _native.abort(core.native)
    except errors.TimeoutError:
        for core in cores:
            core.refuse("prepare", core.regime_of(None))
    else:
        return
    barrier(lambda _: _RESET_LAST_SECONDS)


def _dead_flags(dead_ranks: Iterable[int], ranks: int) -> bytes:
    """Gives a byte for each rank, which is 1 if it is dead."""
    dead = {require_size("a dead rank", rank, 0) for rank in dead_ranks}
    if max(dead, default=0) >= ranks:
        raise errors.ArgumentError(f"dead_ranks names rank {max(dead)}; there are {ranks} ranks")
    return bytes(rank in dead for rank in range(ranks))


class Recovery:
    """The methods of `Group` that deal with faults. Its constructor sets these attributes."""

    rank: int
    ranks: int
    device: torch.device
    mesh: DeviceMesh | None
    process_group: ProcessGroup | Bootstrap | None
    _native: "_native.Group"
    _core: Core
    _bootstrap: Bootstrap
    _deadline: Deadline
    _options: dict[str, Any]
    _variants: "dict[tuple[int, int], Self]"
    _is_variant: bool
    _closed: bool
    _resets: int
    transport: str
    _survivors: Survivors | None

    def _with_variants(self) -> "list[Self]":
        """The groups that a call on this one reaches: rebalanced layers step on its variants."""
        return [*(each for each in list(self._variants.values()) if not each._closed), self]

    def check(self) -> None:
        """Raises an error that the group's work has reported. It does not synchronise."""
        for group in self._with_variants():
            _native.check(group._native)

    def synchronize(self) -> None:
        """Waits for the current stream, then checks. Unlike torch's waits, Ctrl-C ends it."""
        self._wait_for_stream()
        self.check()

    def _wait_for_stream(self) -> None:
        if self.device.type == "cuda":
            try:
                poll(torch.cuda.current_stream(self.device).query)
            except KeyboardInterrupt:
                self.abort()
                raise

    def silent_ranks(self) -> list[int]:
        """After a time-out, the ranks that caused it, without those that only waited for them."""
        flags = [_native.silent_ranks(group._native) for group in self._with_variants()]
        return [rank for rank in range(self.ranks) if any(each[rank] for each in flags)]

    def set_timeout(self, seconds: float) -> None:
        """Changes the deadline, also of waits under way and of graphs. Safe from any thread."""
        for group in self._with_variants():
            _native.set_timeout(group._native, seconds)
            group._deadline.set(seconds)
            group._options["timeout"] = seconds
            for follower in followers_of(group):
                follower.set_timeout(seconds)

    def abort(self) -> None:
        """Ends this rank's waits, now and until a reset. Safe from any thread."""
        for group in self._with_variants():
            _native.abort(group._native)
            group._deadline.aborted = True
            for follower in followers_of(group):
                follower.abort()

    def reset(self) -> None:
        """Clears every error and brings the ranks back in step. Collective; handles go stale.

        If it fails, call it again.
        """
        self._interrupt_server()
        groups, deadline = self._with_variants(), self._deadline
        for group in groups:
            if masked := group.masked_ranks():
                raise errors.ArgumentError(
                    f"rank {masked[0]} is masked, and a reset needs all ranks; call mask again, or "
                    "rejoin"
                )
        deadline.aborted = False
        allgather = self._bootstrap.allgather
        if isinstance(allgather, StoreAllGather):
            _wait_for_all_ranks(self._bootstrap, deadline, [group._core for group in groups])
            allgather = allgather.for_call(RESET, deadline, Deadline.for_start, made=1)
        for group in groups:
            _native.reset(group._native, self.rank, self.ranks, allgather)
            group._begin_anew()
        self._reset_rebalancers()

    def _reset_rebalancers(self) -> None:
        """A failed step may have left their ranks with different plans."""
        for group in self._with_variants():
            # A variant's layers may be gone on only some ranks, and all must take part.
            if group._is_variant or followers_of(group):
                reset_followers(cast("GroupLike", group))
        if self._core.server is not None:
            self._core.server.resume()

    def _interrupt_server(self) -> None:
        if self._core.server is not None:
            self._core.server.interrupt()

    def _begin_anew(self) -> None:
        self._core.open_calls.clear()
        self._deadline.aborted = False
        self._resets += 1

    def mask(self, dead_ranks: Iterable[int] | None = None) -> list[int]:
        """Resets the group without its dead ranks, and gives all that are masked.

        Collective among the survivors, who all get the same list. A masked rank sends no tokens,
        and its experts give zeros; the receipt's `lost_choices` says to whom. Handles go stale,
        while graphs and arena tensors stay valid. If it fails, call it again.

        Args:
            dead_ranks: Ranks not to wait for. None: those that showed no sign of life at a
                time-out, and across nodes none. Any other rank has the deadline plus two seconds to
                make this call.
        """
        flags = None if dead_ranks is None else _dead_flags(dead_ranks, self.ranks)
        self._interrupt_server()
        # Variants come first, since that is where a rebalanced layer's time-out has named ranks.
        for group in self._with_variants():
            if group.transport == "nccl_gin":
                group._mask_across_nodes(flags)
            else:
                _native.mask(group._native, flags)
            group._begin_anew()
            flags = _native.masked_ranks(group._native)
        self._reset_rebalancers()
        return self.masked_ranks()

    def _prepare_for_masks(self) -> None:
        """Ends the group's creation."""
        allgather, self._survivors = self._bootstrap.allgather, None
        if self.transport == "nccl_gin" and isinstance(allgather, StoreAllGather):
            self._survivors = Survivors(allgather, self.rank, self.ranks)

    def _mask_across_nodes(self, flags: bytes | None) -> None:
        if self._survivors is None:
            raise errors.UnavailableError(
                "the survivors of several nodes agree through the store of a torch.distributed "
                "process group, and this group was made without one"
            )
        self._deadline.aborted = False
        survivors = self._survivors.agree(flags, self._deadline)
        allgather = allgather_for_creation(survivors, "mask the dead ranks", self._deadline)
        _native.mask_others(self._native, survivors.rank, survivors.ranks, allgather)

    def masked_ranks(self) -> list[int]:
        """The ranks that the group goes on without."""
        return [rank for rank, masked in enumerate(_native.masked_ranks(self._native)) if masked]

    def rejoin(self, process_group: Peers = None) -> None:
        """Makes the group whole again, while each replacement constructs its `Group`.

        Collective over `process_group`, a new one of all ranks. Rebalanced layers must be built
        again afterwards, as the replacements build theirs.
        """
        self._interrupt_server()
        bootstrap = to_bootstrap(process_group, self.device)
        self._deadline.aborted = False
        # Replacements join the survivors from `Group()`, so the purpose is the same.
        allgather = allgather_for_creation(bootstrap, CREATE, self._deadline)
        _native.rejoin(self._native, bootstrap.rank, bootstrap.ranks, allgather)
        self._bootstrap = bootstrap
        self._options["process_group"] = process_group
        self.mesh = process_group if isinstance(process_group, DeviceMesh) else None
        self.process_group = expert_group(process_group)
        for group in self._with_variants():
            group._begin_anew()
        self._variants.clear()

    def waiting_times(self) -> list[float]:
        """The seconds that this rank has waited for each rank, since the latest reset or mask."""
        times = [
            array.array("d", _native.waiting_times(each._native)) for each in self._with_variants()
        ]
        return [sum(for_rank) for for_rank in zip(*times, strict=True)]
