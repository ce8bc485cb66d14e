"""PEFT's adapters on the experts: right under a mesh, and refused without one."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from ..errors import MESH_ADVICE, ArgumentError
from ..marks import group_of_experts
from .patching import patch_class

# The attribute under which PEFT's layers hold the module that they adapt.
WRAPPED = "base_layer"


def is_peft(module: nn.Module) -> bool:
    # FSDP gives a module a class of its own, derived from the first.
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _merge(
    original: Callable[..., None], layer: Any, safe_merge: bool = False,
    adapter_names: list[str] | None = None,
) -> None:  # fmt: skip
    """PEFT's safe merge assigns to `data`, which leaves a DTensor's values as they were."""
    if safe_merge and isinstance(layer.get_param(), DTensor):
        safe_merge = False
        for name in layer.active_adapters if adapter_names is None else adapter_names:
            if name in layer.lora_A and not layer.get_delta_weight(name).isfinite().all():
                raise ArgumentError(f"adapter {name} has weights that are not finite")
    original(layer, safe_merge=safe_merge, adapter_names=adapter_names)


def admit_adapter(wrapper: nn.Module, on_mesh: bool, ranks: int) -> None:
    """For a module that wraps experts."""
    if not is_peft(wrapper):
        return
    if not on_mesh and ranks > 1:
        raise ArgumentError(
            f"PEFT's {type(wrapper).__name__} would take each rank's experts, and their adapters, "
            f"for the same ones; {MESH_ADVICE}"
        )
    if on_mesh and hasattr(wrapper, "get_param"):
        patch_class(type(wrapper), "merge", _merge)


def _on_wrap(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    if name == WRAPPED and module is not None and (group := group_of_experts(module)) is not None:
        admit_adapter(wrapper, group.mesh is not None, group.ranks)


@functools.cache
def watch_peft() -> None:
    register_module_module_registration_hook(_on_wrap)
