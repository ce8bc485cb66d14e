"""The parts of a group's reset and mask that come before the library's call."""

from collections.abc import Callable, Iterable, Sequence

from . import _native, errors
from ._checks import require_size
from ._core import Core
from ._deadline import Deadline
from ._store_gather import RESET
from .bootstrap import Bootstrap, allgather_for

# A reset waits this much longer than a step, and then this much for the peers that it has told.
_RESET_GRACE_SECONDS, _RESET_LAST_SECONDS = 0.2, 0.55


def wait_for_all_ranks(bootstrap: Bootstrap, deadline: Deadline, cores: Sequence[Core]) -> None:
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


def dead_flags(dead_ranks: Iterable[int], ranks: int) -> bytes:
    """Gives a byte for each rank, which is 1 if it is dead."""
    dead = {require_size("a dead rank", rank, 0) for rank in dead_ranks}
    if max(dead, default=0) >= ranks:
        raise errors.ArgumentError(f"dead_ranks names rank {max(dead)}; there are {ranks} ranks")
    return bytes(rank in dead for rank in range(ranks))
