"""PEFT's adapters on the experts: right under a mesh, and refused without one."""

import functools
from typing import NoReturn

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..errors import MESH_ADVICE, ArgumentError
from ..marks import split_parameters
from .quantized import format_of, refuse_adapters

# The attributes under which PEFT holds a module that it adapts, and one of `modules_to_save`.
WRAPPED, SAVED = "base_layer", "original_module"


def is_peft(module: nn.Module) -> bool:
    # FSDP gives a module a class of its own, derived from the first.
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def refuse_plain_experts(wrapper: nn.Module) -> NoReturn:
    raise ArgumentError(
        f"PEFT's {type(wrapper).__name__} would take each rank's experts, and their adapters, for "
        f"the same ones; {MESH_ADVICE}"
    )


def _on_wrap(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    if name not in (WRAPPED, SAVED) or module is None or not is_peft(wrapper):
        return
    if name == WRAPPED and format_of(module) is not None:
        refuse_adapters()
    for _, _, group in split_parameters(module):
        if group.mesh is None and group.ranks > 1:
            refuse_plain_experts(wrapper)
        if group.mesh is not None and name == SAVED:
            raise ArgumentError(
                "modules_to_save would copy experts that are split already; apply PEFT before "
                "parallelize, or adapt the experts with target_parameters"
            )


@functools.cache
def watch_peft() -> None:
    register_module_module_registration_hook(_on_wrap)
