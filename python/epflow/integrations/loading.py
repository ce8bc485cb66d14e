"""Loads a transformers checkpoint with only this rank's experts."""

import contextlib
import dataclasses
import inspect
import itertools
import json
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..balance.copier import Copies, wants_copies
from ..balance.layers import Rebalance, is_wanted
from ..errors import ArgumentError
from ..group import Group
from ..mesh.tensors import as_shard, own_range
from .checkpoint import find_experts, stacked_shapes
from .layers import describe_layers
from .parallelize import mesh_device, split_experts
from .patching import patch_class
from .quantized import DEQUANTISE_ADVICE, fixed_dtypes
from .quantized_checkpoint import describe_in_config, find_quantized, take_settings

# All of the group's but those that the model and the mesh decide.
_GROUP_OPTIONS = inspect.signature(Group).parameters.keys() - {
    "process_group", "experts", "topk", "hidden", "dtype", "device", "identity_experts",
}  # fmt: skip
_PLACING = ("device_map", "distributed_config", "device_mesh", "tp_plan", "tp_size")
_QUANTISING = ("quantization_config", "gguf_file")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# As many as transformers reads with.
_THREADS = min(4, os.cpu_count() or 4)


def _read_config(
    name_or_folder: str | os.PathLike[str], model_class: Any, keywords: Mapping[str, Any]
) -> Any:
    from transformers import AutoConfig, PreTrainedConfig
    from transformers.utils.peft_utils import find_adapter_config_file

    source = keywords.get("config") or name_or_folder
    if isinstance(source, PreTrainedConfig):
        return source
    hub = {key: keywords[key] for key in _HUB_OPTIONS if key in keywords}
    # A folder with only an adapter names its base model, which has revisions of its own.
    adapter = find_adapter_config_file(os.fspath(source), **hub)
    if adapter is not None and not os.path.exists(os.path.join(source, "config.json")):
        with open(adapter, encoding="utf-8") as file:
            source = json.load(file)["base_model_name_or_path"]
        hub = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
    # A caller's own class may have a config that AutoConfig does not know.
    reader = getattr(model_class, "config_class", None) or AutoConfig
    return reader.from_pretrained(
        source, trust_remote_code=keywords.get("trust_remote_code"), **hub
    )


def _model_class(config: Any) -> Any:
    import transformers

    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or not config.architectures:
        return transformers.AutoModelForCausalLM
    return getattr(transformers, config.architectures[0], transformers.AutoModelForCausalLM)


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    """Hides transformers' progress bars in this thread."""
    from transformers.utils.logging import set_tqdm_hook

    thread = threading.current_thread()

    def hook(factory: Callable[..., Any], arguments: Any, named: dict[str, Any]) -> Any:
        if threading.current_thread() is thread:
            return factory(*arguments, **{**named, "disable": True})
        return before(factory, arguments, named) if before else factory(*arguments, **named)

    before = None
    before = set_tqdm_hook(hook)
    try:
        yield
    finally:
        set_tqdm_hook(before)


def _planned_dtype(name: str, parameter: Tensor, plan: Mapping[str, torch.dtype]) -> torch.dtype:
    """A model class may keep some modules in float32."""
    planned = (dtype for glob, dtype in plan.items() if re.search(glob.replace("*", ".*"), name))
    return next(planned, parameter.dtype)


def _require_all(model: Any, wanted: Mapping[str, object], found: Mapping[str, object]) -> None:
    """transformers would draw missing experts at random."""
    source_of = model.all_tied_weights_keys
    present = {source_of.get(name, name) for name in found}
    for name in wanted:
        if source_of.get(name, name) not in present:
            raise ArgumentError(
                f"the checkpoint has nothing for {name} of {type(model).__name__}; it must have "
                "all experts"
            )


@dataclasses.dataclass
class _Load:
    """One call of `from_pretrained`.

    Attributes:
        read: The tensors whose values come from the checkpoint, and so are equal on all ranks.
        quantization: The checkpoint's `quantization_config`, which transformers does not see.
    """

    mesh: DeviceMesh
    device: torch.device
    read: list[Tensor] | None = None
    quantization: dict[str, Any] | None = None

    def fill(
        self, original: Callable[..., Any], model: Any, state_dict: Mapping[str, Any],
        load_config: Any, **named: Any,
    ) -> Any:  # fmt: skip
        """Reads the experts into a model on the meta device, and has transformers read the rest."""
        from transformers.utils.logging import tqdm

        layers, transforms = describe_layers(model, False), load_config.weight_mapping or []
        modules = [layer.experts for layer in layers]
        if self.quantization is None:
            found, rest = find_experts(
                model, state_dict, transforms, stacked_shapes(model, modules)
            )
        else:
            found, rest = find_quantized(model, layers, self.quantization, state_dict, transforms)
            describe_in_config(model, self.quantization, layers)
        wanted = stacked_shapes(model, modules)
        _require_all(model, wanted, found)
        experts = {name: stored for name, stored in found.items() if stored is not None}
        if unknown := [name for name in found if name not in experts]:
            warnings.warn(
                f"epflow does not know how transformers converts {unknown[0]}, so each rank reads "
                "all of its experts before it keeps its own",
                stacklevel=1,
            )

        ep, is_first = self.mesh["ep"], not any(self.mesh.get_coordinate() or ())
        hidden = {} if is_first else {"disable": True}
        bar = tqdm(total=len(experts) + 1, desc="Loading weights", **hidden)
        with bar, ThreadPoolExecutor(_THREADS) as pool:
            for name, stored in experts.items():
                empty, count = model.get_parameter(name), stored.shape[0]
                path, _, last = name.rpartition(".")
                module = model.get_submodule(path)
                dtype = _planned_dtype(name, empty, load_config.dtype_plan or {})
                dtype = fixed_dtypes(module).get(last, dtype)
                own = stored.read(own_range(count, ep), dtype, self.device, pool)
                parameter = nn.Parameter(as_shard(own, count, ep), empty.requires_grad)
                parameter._is_hf_initialized = True  # type: ignore[attr-defined]
                setattr(module, last, parameter)
                bar.update()
            # Given a device_map from the start, transformers reserves room for all experts there.
            load_config = dataclasses.replace(load_config, device_map={"": self.device})
            with _without_bars():
                result = original(model=model, state_dict=rest, load_config=load_config, **named)
            bar.update()
        info = result[0]
        info.missing_keys.difference_update(experts)
        for name, found_shape, shape in info.mismatched_keys:
            if name in wanted:
                raise ArgumentError(f"the checkpoint's {name} is {found_shape}; it must be {shape}")
        unread = info.missing_and_mismatched()
        tensors = model.state_dict(keep_vars=True)
        self.read = [each for name, each in tensors.items() if name not in unread]
        return result


_current_load: ContextVar[_Load | None] = ContextVar("epflow_load", default=None)


def _convert_and_load(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if (load := _current_load.get()) is None:
        return original(*arguments, **named)
    if load.read is None:
        return load.fill(original, *arguments, **named)
    with _without_bars():  # an adapter
        return original(*arguments, **named)


def _get_quantizer(original: Callable[..., Any], config: Any, *arguments: Any, **named: Any) -> Any:
    if (load := _current_load.get()) is not None and load.read is None:
        load.quantization = take_settings(config)
    return original(config, *arguments, **named)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    mesh: DeviceMesh,
    *,
    model_class: Any = None,
    topk: int | None = None,
    rebalance: Rebalance = False,
    copies: Copies = False,
    **keywords: Any,
) -> Any:
    """Gives what `parallelize(model, mesh)` would, reading no other rank's experts. Collective.

    Args:
        name_or_folder: As for transformers' `from_pretrained`. The checkpoint must have all
            experts. Those in FP8 with 128 x 128 block scales, or in MXFP4, stay so.
        mesh: A DeviceMesh with a dimension "ep". The model goes to its device.
        model_class: Such as `AutoModelForSequenceClassification`. None is `AutoModelForCausalLM`,
            or for other kinds of model the class that the checkpoint names.
        topk, rebalance, copies: As for `parallelize`.
        **keywords: Options of `Group`, such as `invariant` and `timeout`, go to the group.
            `dtype` and all others go to transformers.
    """
    from transformers import modeling_utils

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is {mesh!r}; it must be a DeviceMesh with a dimension 'ep'")
    is_wanted(rebalance)  # refuses a wrong type before the long part
    wants_copies(copies)
    load = _Load(mesh, mesh_device(mesh, None))
    for name in (each for each in _PLACING if keywords.pop(each, None) is not None):
        raise ArgumentError(f"{name} is given, but the mesh places the model; leave it out")
    for name in (each for each in _QUANTISING if keywords.get(each) is not None):
        raise ArgumentError(
            f"{name} is given, but experts are kept as the checkpoint has them; leave it out, or "
            f"{DEQUANTISE_ADVICE}"
        )
    options = {"max_tokens": 64} | {k: keywords.pop(k) for k in _GROUP_OPTIONS if k in keywords}
    config = _read_config(name_or_folder, model_class, keywords)

    patch_class(modeling_utils, "get_hf_quantizer", _get_quantizer)  # type: ignore[arg-type]
    patch_class(modeling_utils, "convert_and_load_state_dict_in_model", _convert_and_load)  # type: ignore[arg-type]
    token = _current_load.set(load)
    try:
        loaded = (model_class or _model_class(config)).from_pretrained(name_or_folder, **keywords)
    finally:
        _current_load.reset(token)
    model = loaded[0] if keywords.get("output_loading_info") else loaded
    exchange = split_experts(
        model, mesh, loaded_split=load.read is not None, device=None, topk=topk,
        rebalance=rebalance, copies=copies, **options,
    )  # fmt: skip
    assert exchange.sharded is not None
    data_parallel = exchange.sharded.data_parallel
    data_parallel.note_equal(load.read or ())
    # What the checkpoint lacks, such as a new head, has been drawn at random.
    data_parallel.broadcast_new(itertools.chain(model.parameters(), model.buffers()))
    return loaded
