"""State dicts of models and optimizers, between DTensors and whole tensors."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from ..errors import ArgumentError
from .tensors import local_part


def shard_like(whole: Tensor, like: DTensor) -> DTensor:
    """Local: every rank has the whole tensor."""
    return distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)


def _full_tensor(value: DTensor) -> Tensor:
    if value.dtype != torch.float8_e4m3fn:
        return value.full_tensor()
    # gloo has no FP8, and NCCL only from Hopper on.
    as_bytes = DTensor.from_local(
        local_part(value).view(torch.uint8), value.device_mesh, value.placements, run_check=False,
        shape=value.shape, stride=value.stride(),
    )  # fmt: skip
    return as_bytes.full_tensor().view(value.dtype)


def gather_state(state: Any, keep: bool = True) -> Any:
    """Gives nested dicts with each DTensor whole on the CPU. Collective.

    A rank that does not `keep` the result holds one whole tensor at a time, and gets Nones.
    """
    gathered: dict[tuple[int, int], Tensor | None] = {}

    def gather(value: Any) -> Any:
        if isinstance(value, dict):
            copy = type(value)((key, gather(each)) for key, each in value.items())
            getattr(copy, "__dict__", {}).update(getattr(value, "__dict__", {}))
            return copy
        if not isinstance(value, DTensor):
            return value
        # Tied weights stay one tensor, which is how savers tell them.
        local = local_part(value)
        key = (id(local.untyped_storage()), int(local.storage_offset()))
        if key not in gathered:
            with torch.no_grad():
                whole = _full_tensor(value)
            gathered[key] = whole.to("cpu", copy=True) if keep else None
        return gathered[key]

    return gather(state)


def _fit(value: Any, parameter: Tensor, name: str) -> Any:
    """Cuts a whole tensor that is for a DTensor, and refuses another rank's shard."""
    if not isinstance(parameter, DTensor) or not isinstance(value, Tensor):
        return value
    if not isinstance(value, DTensor):
        return shard_like(value, parameter) if value.shape == parameter.shape else value
    # A pickled DTensor keeps the coordinate of the rank that saved it.
    saved, own = value.device_mesh, parameter.device_mesh
    if saved.shape == own.shape and saved.get_coordinate() != own.get_coordinate():
        raise ArgumentError(
            f"{name} is the shard of the rank at {saved.get_coordinate()} in the mesh, and this "
            f"rank is at {own.get_coordinate()}; torch.save writes only one rank's experts, so "
            "save with torch.distributed.checkpoint or epflow.full_state_dict"
        )
    return value


def shard_state(
    module: nn.Module, state: MutableMapping[str, Any], prefix: str = "", *rest: object
) -> None:
    """Cuts the whole tensors in a state dict that are for DTensors. It serves as a load hook."""
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if (key := prefix + name) in state:
            state[key] = _fit(state[key], parameter, key)


def _fit_all(values: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    return {key: _fit(each, parameter, f"the optimizer's {key}") for key, each in values.items()}


def shard_saved_optimizer_state(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The same for an optimizer's state dict."""
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    numbers = (each for group in saved["param_groups"] for each in group["params"])
    state = dict(saved["state"])
    for number, parameter in zip(numbers, parameters, strict=False):
        if number in state:
            state[number] = _fit_all(state[number], parameter)
    return {**saved, "state": state}


def shard_optimizer_state(optimizer: Optimizer) -> None:
    """The same for the state that an optimizer has loaded."""
    for parameter, values in optimizer.state.items():
        if isinstance(parameter, DTensor):
            values.update(_fit_all(values, parameter))
