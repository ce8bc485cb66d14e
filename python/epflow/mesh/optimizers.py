"""Checks each optimizer at its first step with parameters whose gradients epflow averages."""

import warnings
import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import ArgumentError
from .state import shard_optimizer_state

# On a parameter: the number of ranks over which its gradient is averaged.
_MARK = "_epflow_averaged"
# These take norms of a whole parameter as Python numbers, which for a DTensor are one shard's.
_UNFIT = ("Adafactor", "LBFGS")

_checked: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def note_averaged(parameters: Iterable[Tensor], ranks: int) -> None:
    for parameter in parameters:
        setattr(parameter, _MARK, ranks)


def _ranks_spanned(parameter: Tensor) -> int:
    return parameter.device_mesh.size() if isinstance(parameter, DTensor) else 1


def _check(optimizer: Optimizer, *arguments: object) -> None:
    if optimizer in _checked:
        return
    stepped = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    averaged = [each for each in stepped if hasattr(each, _MARK)]
    if not averaged:
        return
    name, kinds = type(optimizer).__name__, [kind.__name__ for kind in type(optimizer).__mro__]
    if any(_ranks_spanned(each) > 1 for each in averaged) and set(kinds) & set(_UNFIT):
        raise ArgumentError(
            f"{name} would take each rank's shard of the experts for the whole parameter; use an "
            "optimizer that treats elements one by one, such as AdamW"
        )
    shard_optimizer_state(optimizer)
    optimizer.register_load_state_dict_post_hook(shard_optimizer_state)
    _checked.add(optimizer)
    ranks = max(getattr(each, _MARK) for each in averaged)
    for parameter in stepped:
        if not hasattr(parameter, _MARK) and _ranks_spanned(parameter) < ranks:
            warnings.warn(
                f"{name} holds a parameter of shape {list(parameter.shape)} whose gradient epflow "
                "does not average, so its copies will part unless you average it; call "
                "epflow.parallelize(model, mesh) on a module that holds all parameters",
                RuntimeWarning,
                stacklevel=3,
            )
            return


def watch() -> None:
    register_optimizer_step_pre_hook(_check)
