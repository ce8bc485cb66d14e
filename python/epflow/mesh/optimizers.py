"""Checks each optimizer at its first step with an expert-parallel model's parameters."""

import functools
import warnings
import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._torch_private import is_in_backward
from ..errors import ArgumentError
from .state import shard_optimizer_state

# On a parameter: the number of ranks over which its gradient is averaged.
_MARK = "_epflow_averaged"
# On a parameter of all experts that a model has given up for its own part.
_REPLACED_MARK = "_epflow_replaced"
# These take norms of a whole parameter as Python numbers, which for a DTensor are one shard's.
_UNFIT = ("Adafactor", "LBFGS")

_checked: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def note_averaged(parameters: Iterable[Tensor], ranks: int) -> None:
    for parameter in parameters:
        setattr(parameter, _MARK, ranks)


def note_replaced(parameter: Tensor) -> None:
    setattr(parameter, _REPLACED_MARK, True)
    watch_optimizers()


def _ranks_spanned(parameter: Tensor) -> int:
    return parameter.device_mesh.size() if isinstance(parameter, DTensor) else 1


def _check(optimizer: Optimizer, *arguments: object) -> None:
    if is_compiling() or optimizer in _checked:
        return
    held = [each for group in optimizer.param_groups for each in group["params"]]
    if any(each.requires_grad and hasattr(each, _REPLACED_MARK) for each in held):
        raise ArgumentError(
            "the optimizer holds the experts as they were before parallelize, and would never "
            "train them; make it after that call"
        )
    stepped = [each for each in held if each.grad is not None]
    averaged = [each for each in stepped if hasattr(each, _MARK)]
    if not averaged:
        return
    if is_in_backward():
        raise ArgumentError(
            "the optimizer steps within the backward pass, before the gradients are averaged over "
            "the mesh; step after backward() has returned"
        )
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


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)
