"""Reads and writes the engines' plan files.

In memory a plan is [layers, slots] by the model's own layer numbers. SGLang's file has a row for
every layer; TensorRT-LLM's and vllm-ascend's list only the MoE layers.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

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


@dataclass(frozen=True, eq=False)
class PlanFile:
    path: Path
    rows: Ids
    format: Literal["sglang", "trtllm", "ascend", "array"]
    numbers: list[int] | None = None
    """The rows' layers, where the file has them."""
    changes_online: bool = False
    """Whether the engine only starts from these rows."""

    def fit(self, shape: tuple[int, int, int], loaded: Ids, notes: list[str]) -> tuple[Ids, Ids]:
        """Gives the plan for loads of (layers, experts, slots), and the numbers of its MoE layers.

        A layer that the file omits is in order. Layers after the `loaded` ones, such as draft
        layers, are kept, so the plan may have more than `layers` rows.
        """
        layers, experts, slots = shape
        with blame(self.path):
            numbers = self.numbers or self._number_rows(layers, loaded.tolist(), notes)
            if missing := set(loaded.tolist()) - set(numbers):
                raise ArgumentError(f"the plan lacks layer {min(missing)}, which the loads have")
            if self.rows.shape[1] != slots:
                raise ArgumentError(f"the plan has {self.rows.shape[1]} slots a layer, not {slots}")
            _require_all_experts(numbers, self.rows, experts, "the loads have")
        plan = plan_in_order(max(layers, max(numbers) + 1), slots, experts)
        plan[numbers] = self.rows
        if self.format in ("sglang", "array"):  # they have rows for dense layers too
            numbers = [*loaded, *(layer for layer in numbers if layer > loaded[-1])]
        return plan, np.unique(numbers)

    def _number_rows(self, layers: int, loaded: list[int], notes: list[str]) -> list[int]:
        count, first, last = len(self.rows), loaded[0], loaded[-1]
        if count == len(loaded):
            return loaded
        # Which layers are dense shows only in the loads. Among MoE layers that alternate with
        # dense ones, a further row could be anywhere.
        if self.format == "ascend" and count > len(loaded) == last - first + 1:
            start = first
        elif count == layers or (count > last and self.format != "ascend"):
            start = 0
        else:
            raise ArgumentError(
                f"the plan has {count} layers, but the loads have {layers}, "
                f"of which {len(loaded)} have load"
            )
        if start or count != layers:
            notes.append(
                f"the plan's {count} rows are read as layers {start} to {start + count - 1}"
            )
        return list(range(start, start + count))


def read_plan(path: Path, ranks: int | None) -> PlanFile:
    """Reads any engine's plan. A file that states its ranks is held to `ranks`."""
    with blame(path):
        document = _read_document(path)
        if isinstance(document, np.ndarray | list):
            return PlanFile(path, as_slot_table(document, "the plan"), "array")
        if isinstance(document, dict):
            for key in _SGLANG_KEYS:
                if key in document:
                    return PlanFile(path, as_slot_table(document[key], key), "sglang")
            if _TRTLLM_KEY in document:
                numbers, rows = _trtllm_rows(document[_TRTLLM_KEY])
                online = document.get("layer_updates_per_iter", "0") != "0"
                return PlanFile(path, rows, "trtllm", numbers, online)
            if "layer_list" in document:
                return PlanFile(path, _ascend_rows(document, ranks), "ascend")
        raise ArgumentError(
            f"not a plan: it has none of the keys {_SGLANG_KEYS[0]}, {_TRTLLM_KEY} and layer_list"
        )


def read_model_plan(path: Path, experts: int, layers: int, ranks: int) -> Ids:
    """Reads any engine's plan that has a row for each of a model's `layers` MoE layers."""
    file = read_plan(path, ranks)
    rows, numbers = file.rows, file.numbers or list(range(len(file.rows)))
    with blame(path):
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


def _ascend_rows(document: object, ranks: int | None) -> Ids:
    rows = []
    for number, layer in enumerate(_list_under(document, "layer_list", MAX_LAYERS)):
        devices = _list_under(layer, "device_list", MAX_SLOTS)
        ranks = ranks or max(len(devices), 1)
        if len(devices) != ranks:
            raise ArgumentError(f"layer {number} has {len(devices)} devices, not {ranks}")
        held = [_list_under(device, "device_expert", MAX_SLOTS // ranks) for device in devices]
        if len(set(map(len, held))) > 1:
            raise ArgumentError(f"the devices of layer {number} differ in their number of slots")
        rows.append([expert for experts in held for expert in experts])
    return as_slot_table(rows, "layer_list")
