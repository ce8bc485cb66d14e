"""Reads recorded loads. A file's contents decide its format, not its name."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from safetensors import SafetensorError, safe_open

from ...errors import ArgumentError
from ..planner import MAX_EXPERTS, Floats, Ids
from . import files
from .csv_table import parse_csv
from .files import MAX_LAYERS, as_array, blame, display_name, quote
from .plans import PlanFile, as_slot_table
from .torch_file import read_torch_file

# The plan that counts by slot were recorded under. Counts by expert have "none".
RecordedUnder: TypeAlias = PlanFile | Literal["none"] | None

_TRTLLM_META = "meta_info.json"
_TRTLLM_DTYPES = re.compile("[IU](8|16|32|64)|F(16|32|64)")


@dataclass(frozen=True, eq=False)
class Loads:
    table: Floats
    """[layers, experts], by the model's own layer numbers; a layer not recorded is all zero."""
    notes: list[str]
    """What the reader inferred or left out, which the user should know."""

    @property
    def moe_layers(self) -> Ids:
        """The layers with load, since dense ones are recorded as zeros; all, if none has any."""
        return _loaded_layers(self.table)


def _loaded_layers(table: Floats) -> Ids:
    loaded = np.flatnonzero(table.any(axis=1))
    return loaded if len(loaded) else np.arange(len(table))


def read_loads(
    paths: Sequence[Path], recorded_under: RecordedUnder = None, previous: PlanFile | None = None
) -> Loads:
    """Adds up the recordings in `paths`, each a file or an engine's folder.

    TensorRT-LLM's files do not say whether they count by slot or by expert. Unless
    `recorded_under` does, it is inferred from `previous`, the plan in force.
    """
    notes: list[str] = []
    total: Floats | None = None
    for path in [file for given in paths for file in recording_files(given)]:
        with blame(path), np.errstate(all="ignore"):
            table, source = _read_file(path, notes)
            plan = recorded_under
            if source == "trtllm" and plan is None:
                plan = _plan_of_trtllm_counts(table, previous, notes)
            if isinstance(plan, PlanFile):
                if source == "sglang":
                    raise ArgumentError("SGLang's files need no --recorded-under; leave it out")
                table = _fold_by_plan(table, plan, notes)
            if total is not None and table.shape != total.shape:
                raise ArgumentError(
                    f"it has {len(table)} layers of {table.shape[1]} experts, but the files "
                    f"before it have {len(total)} of {total.shape[1]}"
                )
            total = table if total is None else total + table
            if not np.isfinite(total.sum()):
                raise ArgumentError("the sum of the loads is too large for 64 bits")
    if total is None:
        raise ArgumentError("no file of loads was given")
    if not total.any():
        notes.append("every load is zero, so any plan is as good as another")
    return Loads(total, list(dict.fromkeys(notes)))


def _plan_of_trtllm_counts(
    table: Floats, previous: PlanFile | None, notes: list[str]
) -> RecordedUnder:
    if previous is None:
        notes.append(
            "the counts are read by expert; if TensorRT-LLM's balancer was on, they are by slot, "
            "so name its plan with --recorded-under"
        )
        return "none"
    width, slots, experts = table.shape[1], previous.rows.shape[1], previous.rows.max() + 1
    if width == slots > experts:
        return previous
    in_order = (previous.rows == np.arange(slots)).all() and not previous.changes_online
    if width == slots and not in_order:
        raise ArgumentError(
            f"cannot tell whether its {width} counts are by slot or by expert; pass "
            f"--recorded-under {display_name(previous.path)} if TensorRT-LLM ran that plan while "
            "it recorded, or --recorded-under none if its balancer was off"
        )
    if width != experts:
        raise ArgumentError(
            f"it has {width} counts a layer, but the previous plan has {experts} experts in "
            f"{slots} slots; name the plan that it was recorded under with --recorded-under"
        )
    return "none"


def _fold_by_plan(table: Floats, plan: PlanFile, notes: list[str]) -> Floats:
    name = display_name(plan.path)
    if plan.changes_online:
        raise ArgumentError(
            f"its counts are by slot, and {name} lets the engine move experts while it runs; "
            "record with layer_updates_per_iter: 0"
        )
    shape = (len(table), int(plan.rows.max()) + 1, table.shape[1])
    slot_to_expert, _ = plan.fit(shape, _loaded_layers(table), notes)
    notes.append(f"the counts are by slot, and are added up by expert as {name} places them")
    return _fold(table, slot_to_expert[: len(table)])


def recording_files(path: Path) -> list[Path]:
    folder = path.parent if path.name == _TRTLLM_META and path.exists() else path
    if not folder.is_dir():
        return [path]
    found = sorted(folder.glob("rank*.safetensors")) or sorted(
        folder.glob("expert_distribution_recorder_*.pt")
    )
    if not found:
        raise ArgumentError(
            f"{display_name(folder)}: the folder has neither TensorRT-LLM's rank<r>.safetensors "
            "nor SGLang's expert_distribution_recorder_*.pt"
        )
    return found


def input_files(path: Path) -> list[Path]:
    """Every file that reading `path` may open."""
    found = recording_files(path)
    return [path, *found, *{file.parent / _TRTLLM_META for file in found}]


def _read_file(path: Path, notes: list[str]) -> tuple[Floats, Literal["sglang", "trtllm", None]]:
    """Gives the counts, and the engine that wrote them if the file shows it."""
    magic = files.read_magic(path)
    if magic.startswith(files.NPY_MAGIC):
        return _sum_steps(files.read_npy(path), "the array"), None
    if magic.startswith(files.ZIP_MAGIC):
        return _from_document(read_torch_file(path))
    if magic[4:9] == b"\0\0\0\0{":  # the end of a header's length, and the header's start
        return _from_trtllm(path), "trtllm"
    if magic.startswith(files.PICKLE_MAGIC):
        raise ArgumentError("it is a bare pickle, which is not read because it could run code")
    text = files.read_text(path)
    if re.match(r"\s*(\{|\[\s*[-\[\]0-9])", text):
        return _from_document(files.parse_json(text))
    layers, rows = parse_csv(text, notes)
    _require_shape(max(layers) + 1, rows.shape[1])
    table = np.zeros((max(layers) + 1, rows.shape[1]))
    table[layers] = rows
    return table, None


def _from_document(document: object) -> tuple[Floats, Literal["sglang", None]]:
    if isinstance(document, dict):
        return _from_sglang(document), "sglang"
    return _sum_steps(document, "the saved value"), None


def _require_shape(layers: int, experts: int) -> None:
    if layers > MAX_LAYERS or experts > MAX_EXPERTS:
        raise ArgumentError(
            f"too large: it has {layers} layers of {experts} experts; "
            f"the limits are {MAX_LAYERS} and {MAX_EXPERTS}"
        )


def _as_counts(value: object, name: str, axes: Sequence[str]) -> Any:
    """Checks each count before any sum can hide it. `axes` names the last dimensions."""
    counts = as_array(value, name)
    if not 1 <= counts.ndim <= len(axes):
        shape = ", ".join(f"{axis}s" for axis in axes)
        raise ArgumentError(f"{name} is {list(counts.shape)}; it must be [{shape}]")
    if not (counts.min() >= 0 and np.isfinite(counts.max())):
        where = np.unravel_index(np.argmin((counts >= 0) & np.isfinite(counts)), counts.shape)
        place = zip(axes[-counts.ndim :], where, strict=True)
        raise ArgumentError(
            f"{name} holds {counts[where]:g} at {', '.join(f'{axis} {at}' for axis, at in place)}; "
            "loads must be finite and not negative"
        )
    return counts


def _sum_steps(value: object, name: str) -> Floats:
    array = as_array(value, name)
    _require_shape(*(1, 1, *array.shape)[-2:])
    counts = _as_counts(array, name, ("step", "layer", "expert"))
    return np.asarray(counts[(None,) * (3 - counts.ndim)].sum(axis=0, dtype=np.float64))


def _from_sglang(dump: dict[str, Any]) -> Floats:
    if "logical_count" in dump:
        return _sum_steps(dump["logical_count"], "logical_count")
    if "records" in dump and "last_physical_to_logical_map" in dump:
        return _from_sglang_records(dump["records"], dump["last_physical_to_logical_map"])
    keys = ", ".join(map(quote, list(dump)[:5])) or "none"
    raise ArgumentError(f"it has no 'logical_count', nor SGLang's 'records'; its keys are {keys}")


def _from_sglang_records(records: object, slot_map: object) -> Floats:
    """Records count by slot, and the dump keeps only the last of the plans that they ran under."""
    slot_to_expert = as_slot_table(slot_map, "last_physical_to_logical_map")
    if not isinstance(records, list):
        raise ArgumentError(f"'records' is {quote(records)}, not a list")
    seen: Counter[int] = Counter()  # a pickle can repeat a tensor at no cost, so each is added once
    tensors: dict[int, Any] = {}
    by_slot = np.zeros(slot_to_expert.shape)
    for number, record in enumerate(records):
        name = f"records[{number}].global_physical_count"
        counts = record.get("global_physical_count") if isinstance(record, dict) else None
        if not isinstance(counts, np.ndarray) or counts.shape != by_slot.shape:
            raise ArgumentError(f"{name} must be a tensor of {list(by_slot.shape)}, as the map is")
        if id(counts) not in tensors:
            tensors[id(counts)] = _as_counts(counts, name, ("layer", "slot"))
        seen[id(counts)] += 1
    for key, times in seen.items():
        by_slot += times * tensors[key].astype(np.float64)
    return _fold(by_slot, slot_to_expert)


def _fold(by_slot: Floats, slot_to_expert: Ids) -> Floats:
    experts = int(slot_to_expert.max()) + 1
    pairs = zip(slot_to_expert, by_slot, strict=True)
    return np.array([np.bincount(ids, counts, experts) for ids, counts in pairs], np.float64)


def _from_trtllm(path: Path) -> Floats:
    """One rank's file, with a vector of counts under each key `<iteration>_<layer>`."""
    experts = _trtllm_experts(path.with_name(_TRTLLM_META))
    rows: dict[int, Floats] = {}
    try:
        with safe_open(path, framework="numpy") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                parts, view = re.fullmatch("[0-9]+_([0-9]+)", key), file.get_slice(key)
                if not parts:
                    raise ArgumentError(f"the key {quote(key)} is not <iteration>_<layer>")
                shape, layer = view.get_shape(), files.layer_number(parts[1])
                experts = experts or (shape[0] if shape else 1)
                _require_shape(layer + 1, experts)
                if shape != [experts] or not _TRTLLM_DTYPES.fullmatch(view.get_dtype()):
                    raise ArgumentError(
                        f"{quote(key)} is {view.get_dtype()} {shape[:4]}; "
                        f"it must be the counts of {experts} experts"
                    )
                counts = _as_counts(file.get_tensor(key), quote(key), ("expert",))
                rows[layer] = rows.get(layer, 0) + counts.astype(np.float64)
    except SafetensorError as error:
        raise ArgumentError(f"the safetensors file is damaged: {quote(str(error))}") from None
    if not rows:
        raise ArgumentError("it holds no counts")
    return np.array([rows.get(layer, np.zeros(experts)) for layer in range(max(rows) + 1)])


def _trtllm_experts(meta: Path) -> int:
    """0 for a rank's file that was copied without its folder."""
    if not meta.is_file():
        return 0
    with blame(meta.name):
        document = files.parse_json(files.read_text(meta))
        experts = document.get("num_experts") if isinstance(document, dict) else None
        if type(experts) is not int or not 1 <= experts <= MAX_EXPERTS:
            raise ArgumentError(
                f"num_experts is {quote(experts)}; it must be from 1 to {MAX_EXPERTS}"
            )
    return experts
