"""Loads a transformers checkpoint with only this rank's experts."""

import os
import threading
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_module_registration_hook

from ..balance.layers import Rebalance, is_wanted
from ..errors import ArgumentError
from ..mesh.tensors import as_shard, own_range
from .layers import is_experts, require_plain_weights
from .parallelize import mesh_device, split_experts

_GROUP_OPTIONS = (
    "max_tokens",
    "window_bytes",
    "arena_bytes",
    "invariant",
    "sms",
    "node",
    "timeout",
    "transport",
)
_PLACING = ("device_map", "distributed_config", "device_mesh", "tp_plan", "tp_size")


def _model_class(name_or_folder: str | os.PathLike[str], keywords: dict[str, Any]) -> Any:
    import transformers

    config = keywords.get("config")
    if not isinstance(config, transformers.PreTrainedConfig):
        source = name_or_folder if config is None else config
        config = transformers.AutoConfig.from_pretrained(source, **keywords)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or not config.architectures:
        return transformers.AutoModelForCausalLM
    return getattr(transformers, config.architectures[0], transformers.AutoModelForCausalLM)


def _split_unloaded(name: str, experts: nn.Module, ep: DeviceMesh) -> None:
    """transformers reads only this rank's part of a parameter that is a DTensor."""
    require_plain_weights(name, experts)
    for key, whole in list(experts.named_parameters(recurse=False)):
        count = len(whole)
        if -(-count // ep.size()) * (ep.size() - 1) >= count:
            raise ArgumentError(
                f"{count} experts leave the last of {ep.size()} ranks none, which transformers "
                "cannot load; use fewer ranks along 'ep', or load it whole and parallelize it"
            )
        own = whole.detach()[: len(own_range(count, ep))]
        setattr(experts, key, nn.Parameter(as_shard(own, count, ep), whole.requires_grad))


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    mesh: DeviceMesh,
    *,
    model_class: Any = None,
    topk: int | None = None,
    rebalance: Rebalance = False,
    **keywords: Any,
) -> Any:
    """Gives what `parallelize(model, mesh)` would, reading no other rank's experts. Collective.

    Args:
        name_or_folder: As for transformers' `from_pretrained`.
        mesh: A DeviceMesh with a dimension "ep". The model goes to its device.
        model_class: Such as `AutoModelForSequenceClassification`. None is `AutoModelForCausalLM`,
            or for other kinds of model the class that the checkpoint names.
        topk, rebalance: As for `parallelize`.
        **keywords: `max_tokens`, `window_bytes`, `arena_bytes`, `invariant`, `sms`, `node`,
            `timeout` and `transport` go to the group, and all others, such as `dtype`, to
            transformers.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is {mesh!r}; it must be a DeviceMesh with a dimension 'ep'")
    is_wanted(rebalance)  # refuses a wrong type before the long part
    device, ep, thread = mesh_device(mesh, None), mesh["ep"], threading.current_thread()
    for name in (each for each in _PLACING if keywords.pop(each, None) is not None):
        raise ArgumentError(f"{name} is given, but the mesh places the model; leave it out")
    options = {"max_tokens": 64} | {k: keywords.pop(k) for k in _GROUP_OPTIONS if k in keywords}
    returns_info = keywords.pop("output_loading_info", False)
    model_class = model_class or _model_class(name_or_folder, keywords)
    if device.type != "cpu":
        keywords["device_map"] = {"": device}

    def split(block: nn.Module, name: str, module: nn.Module | None) -> None:
        if threading.current_thread() is thread and module is not None and is_experts(module):
            _split_unloaded(f"{type(block).__name__}.{name}", module, ep)

    # The model is built on the meta device first, and each block takes its experts as a submodule.
    with register_module_module_registration_hook(split):
        model, info = model_class.from_pretrained(
            name_or_folder, output_loading_info=True, **keywords
        )
    exchange = split_experts(
        model, mesh, loaded_split=True, device=None, topk=topk, rebalance=rebalance, **options
    )
    assert exchange.sharded is not None
    # Only what the checkpoint lacks has been drawn at random.
    drawn = {*info["missing_keys"], *(each[0] for each in info["mismatched_keys"])}
    data_parallel = exchange.sharded.data_parallel
    data_parallel.note_equal(each for name, each in model.named_parameters() if name not in drawn)
    data_parallel.broadcast_new(model.parameters())
    return (model, info) if returns_info else model
