"""Waits on the host that end at a deadline, on abort and on Ctrl-C."""

import math
import numbers
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import errors

if TYPE_CHECKING:
    from torch.distributed import Work

DEFAULT_SECONDS = 100.0
# As long as torch.distributed waits by default.
_START_SECONDS = 1800.0


class Deadline:
    """The limit of each of an object's waits.

    Any thread writes `seconds` and `aborted`, and a waiting one reads them between its naps. They
    guard no data, so the GIL is all the ordering that they need.
    """

    def __init__(self, seconds: object = DEFAULT_SECONDS) -> None:
        self.aborted = False
        self.set(seconds)

    def set(self, seconds: object) -> None:
        """0 is the default. So is a bad value, since its rank still joins the others to fail."""
        given = float(seconds) if isinstance(seconds, numbers.Real) else math.nan
        self.seconds = given if given > 0 else DEFAULT_SECONDS

    def for_step(self) -> float:
        return self.seconds

    def for_start(self) -> float:
        """Ranks that load a model come minutes apart, which only a shortened timeout forbids."""
        short = self.seconds < DEFAULT_SECONDS
        return self.seconds if short else max(self.seconds, _START_SECONDS)


def poll(is_done: Callable[[], bool], longest_nap: float = 0.01) -> None:
    """Naps add little to a wait, since they grow with it. Ctrl-C ends them."""
    start = time.monotonic()
    while not is_done():
        time.sleep(min((time.monotonic() - start) / 16, longest_nap))


def wait(work: "Work", timeout: float | Deadline, what: str) -> None:
    """Waits for a collective of torch.distributed that was made with `async_op=True`.

    torch cannot take a collective back. After an error here it is still under way, and pairs with
    the peers' next one on that process group.

    Args:
        timeout: Seconds, or a group's `_deadline`, which also follows `set_timeout` and `abort`.
        what: Completes "could not ...", as in "average the gradients".
    """
    deadline = timeout if isinstance(timeout, Deadline) else Deadline(timeout)
    start = time.monotonic()

    def is_done() -> bool:
        if work.is_completed():
            return True
        if deadline.aborted:
            raise errors.AbortedError(f"could not {what}: the wait was aborted")
        if time.monotonic() - start > deadline.seconds:
            raise errors.TimeoutError(
                f"could not {what}: a rank of the process group stayed silent for "
                f"{deadline.seconds:g} seconds"
            )
        return False

    poll(is_done)
    work.wait()  # raises the collective's own error, and on CUDA orders the current stream after it
