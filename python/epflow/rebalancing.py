"""The calls on a model that was made with `rebalance`."""

import torch
from torch import nn
from torch.optim import Optimizer

from .balance.layers import live_layers
from .balance.rebalancer import Rebalancer
from .errors import ArgumentError
from .mesh.experts import sharded_experts


def _rebalances_on_mesh(model: nn.Module) -> bool:
    return any(each.replicas is not None for each in sharded_experts(model))


def rebalancer_of(model: nn.Module) -> Rebalancer:
    """Gives the rebalancer of an `MoE` layer, or of a model from `parallelize`."""
    found = live_layers(model)
    if not found and _rebalances_on_mesh(model):
        raise ArgumentError(
            "model is on a mesh, where it rebalances by itself and has no Rebalancer; "
            "epflow.record_loads gives its loads"
        )
    if len(found) != 1:
        raise ArgumentError(
            f"model has {len(found)} rebalancers; it must be one layer or one transformers model "
            "that was made with rebalance"
        )
    return found[0].rebalancer


@torch.no_grad()
def commit_rebalancing(model: nn.Module, *optimizers: Optimizer) -> None:
    """Rebalances a model in training, once its interval has passed. Collective.

    Call it between steps, when no backward pass is still to come. Experts move with their
    gradients and with their state in `optimizers`. On a mesh there is nothing for it to do.
    """
    found = live_layers(model)
    if not found and not _rebalances_on_mesh(model):
        raise ArgumentError("model has no layer that was made with rebalance")
    for live in found:
        live.commit(optimizers)
