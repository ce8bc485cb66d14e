"""Reads and writes the engines' plan files.

In memory a plan is [layers, slots] by the model's own layer numbers. SGLang's file has a row for
every layer; TensorRT-LLM's and vllm-ascend's list only the MoE layers.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ...errors import ArgumentError
from ..planner import MAX_EXPERTS, MAX_SLOTS, Ids
from . import files
from .files import MAX_LAYERS, as_array, blame, quote
from .torch_file import read_torch_file

MAX_YAML_BYTES = 8 << 20
_MAX_YAML_DEPTH = 8
_SGLANG_KEYS = ("physical_to_logical_map", "last_physical_to_logical_map")
_TRTLLM_KEY = "initial_global_assignments"


def plan_in_order(layers: int, slots: int, experts: int) -> Ids:
    """What an engine runs without a plan: the experts in order, again and again."""
    return np.tile(np.arange(slots) % experts, (layers, 1))


def _sglang_text(plan: Ids, moe_layers: Ids, ranks: int) -> str:
    # SGLang passes the object on as keyword arguments, so it must have no other key.
    rows = ",\n".join(json.dumps(row) for row in plan.tolist())
    return f'{{"{_SGLANG_KEYS[0]}": [\n{rows}\n]}}\n'


def _trtllm_text(plan: Ids, moe_layers: Ids, ranks: int) -> str:
    rows = "".join(f"  {layer}: {plan[layer].tolist()}\n" for layer in moe_layers)
    return f"num_slots: {plan.shape[1]}\nlayer_updates_per_iter: 0\n{_TRTLLM_KEY}:\n{rows}"


def _ascend_text(plan: Ids, moe_layers: Ids, ranks: int) -> str:
    layers = [
        {
            "layer_id": number,
            "device_count": ranks,
            "device_list": [
                {"device_id": rank, "device_expert": experts}
                for rank, experts in enumerate(plan[layer].reshape(ranks, -1).tolist())
            ],
        }
        for number, layer in enumerate(moe_layers)
    ]
    return json.dumps({"moe_layer_count": len(layers), "layer_list": layers}) + "\n"


WRITERS: dict[str, Callable[[Ids, Ids, int], str]] = {
    "sglang": _sglang_text,
    "trtllm": _trtllm_text,
    "ascend": _ascend_text,
}


def as_slot_table(value: object, name: str) -> Ids:
    table = as_array(value, name)
    if table.ndim != 2 or len(table) > MAX_LAYERS or table.shape[1] > MAX_SLOTS:
        raise ArgumentError(
            f"{name} is {list(table.shape)}; it must be [layers, slots], "
            f"at most [{MAX_LAYERS}, {MAX_SLOTS}]"
        )
    with np.errstate(invalid="ignore"):
        good = (table >= 0) & (table < MAX_EXPERTS) & (table % 1 == 0)
    if not good.all():
        row, slot = np.argwhere(~good)[0]
        raise ArgumentError(f"{name}[{row}][{slot}] is {table[row, slot]:g}, not an expert id")
    return np.array(table, np.int64)


def read_plan(path: Path, shape: tuple[int, int, int], moe_layers: Ids, ranks: int) -> Ids:
    """Reads any engine's plan for (layers, experts, slots); a layer that it omits is in order."""
    layers, experts, slots = shape
    with blame(path):
        numbers, rows = _find_rows(_read_document(path), ranks)
        if numbers is None:  # every layer, or only the MoE layers
            numbers = list(range(layers)) if len(rows) == layers else moe_layers.tolist()
        if len(rows) != len(numbers):
            raise ArgumentError(
                f"the plan has {len(rows)} layers, but the loads have {layers}, "
                f"of which {len(moe_layers)} have load"
            )
        if missing := set(moe_layers.tolist()) - set(numbers):
            raise ArgumentError(f"the plan lacks layer {min(missing)}, which the loads have")
        if max(numbers) >= layers:
            raise ArgumentError(f"the plan has layer {max(numbers)}, which the loads lack")
        if rows.shape[1] != slots:
            raise ArgumentError(f"the plan has {rows.shape[1]} slots a layer, not {slots}")
        _require_all_experts(numbers, rows, experts, "the loads have")
    plan = plan_in_order(layers, slots, experts)
    plan[numbers] = rows
    return plan


def read_model_plan(path: Path, experts: int, layers: int, ranks: int) -> Ids:
    """Reads any engine's plan that has a row for each of a model's `layers` MoE layers."""
    with blame(path):
        numbers, rows = _find_rows(_read_document(path), ranks)
        numbers = list(range(len(rows))) if numbers is None else numbers
        if len(rows) != layers:
            raise ArgumentError(
                f"the plan has {len(rows)} layers; it must have one for each of the {layers} MoE "
                "layers that it is given to"
            )
        if rows.shape[1] < experts or rows.shape[1] % ranks:
            raise ArgumentError(
                f"the plan has {rows.shape[1]} slots a layer; for this model they must be at "
                f"least its {experts} experts, and a multiple of its {ranks} ranks"
            )
        _require_all_experts(numbers, rows, experts, "the model has")
    return rows[np.argsort(numbers)]


def _require_all_experts(numbers: list[int], rows: Ids, experts: int, owner_has: str) -> None:
    for layer, row in zip(numbers, rows, strict=True):
        if row.max() >= experts:
            raise ArgumentError(
                f"layer {layer} holds expert {row.max()}, but {owner_has} {experts} experts"
            )
        if (counts := np.bincount(row, minlength=experts)).min() == 0:
            raise ArgumentError(
                f"layer {layer} has no slot for expert {counts.argmin()}, but {owner_has} "
                f"{experts} experts"
            )


def _read_document(path: Path) -> object:
    magic = files.read_magic(path)
    if magic.startswith(files.NPY_MAGIC):
        return files.read_npy(path)
    if magic.startswith(files.ZIP_MAGIC):
        return read_torch_file(path)
    text = files.read_text(path)
    is_json = text.lstrip()[0] in "{[" and _TRTLLM_KEY not in text
    return files.parse_json(text) if is_json else _parse_yaml(text)


def _parse_yaml(text: str) -> object:
    """Gives every scalar as a string: the base loader knows no tags, and builds no objects."""
    files.require_size(len(text), MAX_YAML_BYTES, "a YAML file")
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0  # loading recurses in C, so deep nesting would overflow the stack
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_YAML_DEPTH:
                raise ArgumentError("its YAML is nested too deeply")
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        cause = files.display_name(" ".join(str(error).split()))
        raise ArgumentError(f"not valid YAML: {cause[:300]}") from None


def _find_rows(document: object, ranks: int) -> tuple[list[int] | None, Ids]:
    """Gives the layers' numbers, where the file has them, and their rows."""
    if isinstance(document, np.ndarray | list):
        return None, as_slot_table(document, "the plan")
    if isinstance(document, dict):
        for key in _SGLANG_KEYS:
            if key in document:
                return None, as_slot_table(document[key], key)
        if _TRTLLM_KEY in document:
            return _trtllm_rows(document[_TRTLLM_KEY])
        if "layer_list" in document:
            return None, _ascend_rows(document, ranks)
    raise ArgumentError(
        f"not a plan: it has none of the keys {_SGLANG_KEYS[0]}, {_TRTLLM_KEY} and layer_list"
    )


def _trtllm_rows(assignments: object) -> tuple[list[int], Ids]:
    if not isinstance(assignments, dict) or len(assignments) > MAX_LAYERS:
        raise ArgumentError(f"{_TRTLLM_KEY} must map layer numbers to lists of expert ids")
    numbers, rows = [files.layer_number(key) for key in assignments], []
    for layer, row in zip(numbers, assignments.values(), strict=True):
        if not isinstance(row, list) or len(row) > MAX_SLOTS:
            raise ArgumentError(f"layer {layer} must be a list of at most {MAX_SLOTS} expert ids")
        rows.append([int(id_) if _is_id(id_) else id_ for id_ in row])
    return numbers, as_slot_table(rows, _TRTLLM_KEY)


def _is_id(value: object) -> bool:
    return isinstance(value, str) and value.isdecimal() and len(value) < 10


def _list_under(parent: object, key: str, most: int) -> list[Any]:
    value = parent.get(key) if isinstance(parent, dict) else None
    if not isinstance(value, list) or len(value) > most:
        raise ArgumentError(f"{key} is {quote(value)}; it must be a list of at most {most} entries")
    return value


def _ascend_rows(document: object, ranks: int) -> Ids:
    rows = []
    for number, layer in enumerate(_list_under(document, "layer_list", MAX_LAYERS)):
        devices = _list_under(layer, "device_list", MAX_SLOTS)
        if len(devices) != ranks:
            raise ArgumentError(f"layer {number} has {len(devices)} devices, not {ranks}")
        held = [_list_under(device, "device_expert", MAX_SLOTS // ranks) for device in devices]
        if len(set(map(len, held))) > 1:
            raise ArgumentError(f"the devices of layer {number} differ in their number of slots")
        rows.append([expert for experts in held for expert in experts])
    return as_slot_table(rows, "layer_list")
