"""`save_pretrained` for models whose experts are split."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .. import errors
from .._deadline import Deadline, wait
from ..errors import MESH_ADVICE, ArgumentError
from ..group import Group
from ..mesh import collectives
from ..mesh.state import gather_state
from .exchange import exchange_of
from .patching import patch_class, replaced
from .peft import is_peft
from .quantized import FP8, format_of, matrices_of


def saves_adapters(model: nn.Module) -> bool:
    """PEFT's own models, and those that transformers has given adapters, save nothing else."""
    return is_peft(model) or getattr(model, "_hf_peft_config_loaded", False)


def gather_model(model: nn.Module, group: Group, keep: bool) -> dict[str, Tensor]:
    """Gives what the model's `save_pretrained` needs as its `state_dict`. Collective."""
    try:
        collectives.barrier(group, "save")
    except (errors.TimeoutError, errors.MismatchError) as error:
        raise type(error)(
            f"saving gathers the experts, so all ranks must call it: {error}"
        ) from None
    state = model.state_dict()
    if saves_adapters(model):
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if (
                isinstance(parameter, DTensor)
                and parameter.ndim > 2
                and not parameter.requires_grad
            ):
                state.pop(name, None)
    gathered: dict[str, Tensor] = gather_state(state, keep)
    return gathered


@contextlib.contextmanager
def while_others_wait(group: Group) -> Iterator[None]:
    """Holds all ranks until the files are written, which may outlast the deadline of a step."""
    assert group.mesh is not None
    failures = torch.ones(1, dtype=torch.int32, device=group.device)
    try:
        yield
        failures.zero_()
    finally:
        seconds = Deadline().for_start() + group._deadline.seconds
        for peers in collectives.groups_with_copies(None, group.mesh):
            work = dist.all_reduce(failures, group=peers, async_op=True)
            wait(work, seconds, "wait for the files to be written")
    if failures.item():
        raise errors.PeerError("another rank has failed to write the files")


def _require_whole(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Refuses a state dict of this rank's experts alone."""
    layers = {id(layer.experts): layer for layer in exchange_of(model).layers}
    for prefix, module in model.named_modules():
        for name in layers[id(module)].names if id(module) in layers else ():
            value, count = state.get(f"{prefix}.{name}"), layers[id(module)].count
            if value is not None and (len(value) != count or f"{prefix}.slot_experts" in state):
                raise ArgumentError(
                    f"state_dict's {prefix}.{name} holds only this rank's part of the {count} "
                    f"experts; pass epflow.full_state_dict(model), or {MESH_ADVICE}"
                )


def _keeping_state(model: nn.Module, state: object) -> contextlib.AbstractContextManager[None]:
    """With a quantiser, transformers drops the given state dict, and would save this rank's."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None or state is None:
        return contextlib.nullcontext()
    original = quantizer.get_state_dict_and_metadata

    def get(*arguments: Any, **named: Any) -> tuple[object, object]:
        own, metadata = original(*arguments, **named)
        if own is not None:
            raise ArgumentError(
                f"{type(quantizer).__name__} saves a state dict of its own, which would have only "
                "this rank's experts; save epflow.full_state_dict(model) yourself"
            )
        return state, metadata

    return replaced(quantizer, "get_state_dict_and_metadata", get)


def _revert_with_scales(
    original: Callable[..., dict[str, Tensor]], model: nn.Module, state: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Gives a state dict the checkpoint's layout, with FP8 experts' scales beside their weights."""
    names = [
        f"{path}.{matrix}"
        for path, module in model.named_modules(remove_duplicate=False)
        for matrix in (matrices_of(module) if format_of(module) == FP8 else ())
        if f"{path}.{matrix}" in state and f"{path}.{matrix}{FP8.scales}" in state
    ]
    if not names:
        return original(model, state)
    rest = dict(state)
    scales = {name: rest.pop(name + FP8.scales) for name in names}
    reverted = original(model, rest)
    for key, each in original(model, scales).items():
        # transformers 5.17 drops dimensions of one element.
        *stack, outputs, inputs = reverted[key].shape
        reverted[key + FP8.scales] = each.reshape(*stack, outputs // FP8.block, inputs // FP8.block)
    return reverted


def save_scales_with_weights() -> None:
    from transformers import modeling_utils

    patch_class(modeling_utils, "revert_weight_conversion", _revert_with_scales)  # type: ignore[arg-type]


def save_pretrained(
    model: Any, save_directory: Any, is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None, *arguments: Any, **named: Any,
) -> Any:  # fmt: skip
    """Stands in for a model's `save_pretrained`."""
    group = exchange_of(model).group

    def save(state: dict[str, Any] | None) -> Any:
        if state is not None:
            _require_whole(model, state)
        plain = type(model).save_pretrained
        with _keeping_state(model, state):
            return plain(model, save_directory, is_main_process, state, *arguments, **named)

    if group.mesh is None:
        if state_dict is None and not saves_adapters(model):
            raise ArgumentError(
                "this rank holds only its own experts; call epflow.full_state_dict(model) on all "
                f"ranks and pass the result as state_dict, or {MESH_ADVICE}"
            )
        return save(state_dict)
    if 0 not in group.mesh.mesh:
        raise ArgumentError(
            "transformers writes only on the world's rank 0, which this model's mesh lacks; save "
            "epflow.full_state_dict(model) yourself"
        )
    writes = is_main_process and dist.get_rank() == 0
    if state_dict is not None and not any(isinstance(v, DTensor) for v in state_dict.values()):
        return save(state_dict) if writes else None
    if named.get("distributed_checkpoint"):
        raise ArgumentError("distributed_checkpoint is True; use torch.distributed.checkpoint.save")
    if state_dict is None:
        state_dict = gather_model(model, group, writes)
    else:
        collectives.barrier(group, "save")
        state_dict = gather_state(state_dict, writes)
    with while_others_wait(group):
        return save(state_dict) if writes else None
