"""Notices a rank that has missed an optimizer step.

Such a rank skips no collective call, so nothing else would show that its weights have parted from
its peers'.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._step_gather import barrier
from .errors import MismatchError
from .group import Group


@dataclass
class _Count:
    """The optimizer steps on a model's parameters that have ended since the ranks last compared."""

    resets: int
    parameters: set[int]
    steps: int = 0


_counts: weakref.WeakKeyDictionary[nn.Module, _Count] = weakref.WeakKeyDictionary()


def _count_step(optimizer: Optimizer, *_: object) -> None:
    if is_compiling():
        return
    for count in list(_counts.values()):
        held = (id(each) for group in optimizer.param_groups for each in group["params"])
        count.steps += not count.parameters.isdisjoint(held)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def barrier_after_backward(
    model: nn.Module, group: Group, watched: Iterable[Tensor], sizes: Sequence[int] = ()
) -> None:
    """A barrier that also compares the optimizer steps that ranks have made since the last one.

    Collective. Call it before the gradients' all-reduce, which could not be taken back if a peer
    had failed in its backward pass. On CUDA it waits on the host. Only steps on the `watched`
    parameters count. `sizes` are those of the gradients, which the ranks also compare.
    """
    _watch_optimizers()
    count = _counts.get(model)
    steps = count.steps if count is not None and count.resets == group._resets else 0
    try:
        barrier(group, f"average the gradients after {steps} steps {list(sizes)}")
    except MismatchError as error:
        raise MismatchError(
            "a peer has left its backward pass, trains other parameters, or has not made the same "
            f"number of optimizer steps as this rank, {steps}, since gradients were last averaged; "
            "call the group's reset(), and in the last case load a checkpoint"
        ) from error
    _counts[model] = _Count(group._resets, set(map(id, watched)))
