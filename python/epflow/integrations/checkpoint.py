"""Finds the experts among a transformers checkpoint's tensors, and reads some of them.

transformers can read a DTensor's shard by itself, but it stacks a layer through two copies, takes
the experts after a missing one for their predecessors, and transposes a shard whose whole it would
not. So only its mapping of names is used here.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError

# As safetensors and torch name them.
FLOATS = ("BF16", "F16", "F32", "F64", torch.bfloat16, torch.float16, torch.float32, torch.float64)
# The conversions that join or reorder within each expert, with the settings under which they do.
_CONVERSIONS: dict[str, dict[str, object]] = {
    "MergeModulelist": {"dim": 0},
    "Concatenate": {"dim": 1},
    "Transpose": {"dim0": 1, "dim1": 2},
    "Interleave": {"dim": 1, "inverse": False},
    "ErnieFuseAndSplitTextVisionExperts": {"stack_dim": 0, "concat_dim": 1},
    "Inkling2LoopDequantizeExperts": {},  # passes floats through
}
_STACKING = ("MergeModulelist", "ErnieFuseAndSplitTextVisionExperts")


def shape_of(stored: Any) -> tuple[int, ...]:
    """`stored` is a tensor, or safetensors' handle of one."""
    return tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())


def dtype_of(stored: Any) -> object:
    return stored.dtype if isinstance(stored, Tensor) else stored.get_dtype()


def stacked_shapes(model: nn.Module, modules: Sequence[nn.Module]) -> dict[str, torch.Size]:
    """Of these experts modules' own parameters, under each name that they have in the model."""
    ids = set(map(id, modules))
    return {
        f"{path}.{name}": parameter.shape
        for path, module in model.named_modules(remove_duplicate=False)
        if id(module) in ids
        for name, parameter in module.named_parameters(recurse=False)
    }


@dataclass
class StoredExperts:
    """Where a checkpoint has the values of one parameter that stacks experts.

    Attributes:
        parts: They follow each other in an expert's rows, as the gate's and the up projection's do.
            Each is a stacked tensor, or a list with one tensor an expert.
    """

    shape: torch.Size
    parts: list[Any]
    transposes: bool = False
    interleaves: bool = False

    def dtypes(self) -> set[object]:
        lists = (part if isinstance(part, list) else [part] for part in self.parts)
        return {dtype_of(stored) for each in lists for stored in each}

    def read(self, own: range, dtype: torch.dtype, device: torch.device, pool: Executor) -> Tensor:
        """Gives the experts `own`. It needs no other memory on the way."""
        if own and device.type == "cpu" and (mapped := self._mapped(own, dtype)) is not None:
            return mapped
        result = torch.empty(len(own), *self.shape[1:], dtype=dtype, device=device)
        if device.type == "cpu" and not result.is_inference():
            list(pool.map(self._fill, result, own))
        else:  # the current stream and inference mode belong to this thread
            list(map(self._fill, result, own))
        return result

    def _mapped(self, own: range, dtype: torch.dtype) -> Tensor | None:
        """Leaves the values in the file's private mapping, as transformers does where it can."""
        stacked = self.parts[0]
        is_converted = len(self.parts) > 1 or self.transposes or self.interleaves
        if is_converted or isinstance(stacked, list | Tensor):
            return None
        view: Tensor = stacked[own.start : own.stop]
        if view.dtype != dtype or not view.is_contiguous():
            return None
        # Copying or pickling a view takes its whole storage, here with the other ranks' experts.
        start = int(view.storage_offset()) * view.itemsize
        storage = view.untyped_storage()[start : start + view.nbytes]
        return view.new_empty(0).set_(storage, 0, view.shape, view.stride())

    def _fill(self, target: Tensor, expert: int) -> None:
        start = 0
        for part in self.parts:
            values = part[expert][...] if isinstance(part, list) else part[expert]
            values = values.mT if self.transposes else values
            rows = target[start : start + len(values)]
            start += len(values)
            if self.interleaves:
                rows, values = rows.unflatten(0, (2, -1)), values.unflatten(0, (-1, 2))
                values = values.transpose(0, 1)
            rows.copy_(values)


def _in_order(keys: Sequence[str], count: int) -> list[str]:
    """`keys` differ in an expert's number."""
    matches = [re.fullmatch(r"(.*\.)(\d+)(\..*)", key) for key in keys]
    if not matches[0]:
        raise ArgumentError(f"the checkpoint's {keys[0]} should name an expert by its number")
    wanted = [f"{matches[0][1]}{expert}{matches[0][3]}" for expert in range(count)]
    if lacking := sorted(set(wanted) - set(keys), key=wanted.index):
        raise ArgumentError(f"the checkpoint lacks {lacking[0]}; it must have all {count} experts")
    if extra := sorted(set(keys) - set(wanted)):
        raise ArgumentError(f"the checkpoint has {extra[0]}, but its config has {count} experts")
    return wanted


def _require_shape(name: str, stored: StoredExperts, keys: Sequence[str]) -> None:
    shapes = []
    for part in stored.parts:
        if isinstance(part, list):
            shapes += [(len(part), *each) for each in sorted(set(map(shape_of, part)))]
        else:
            shapes.append(shape_of(part))
    turned = [(*s[:1], *s[:0:-1]) for s in shapes] if stored.transposes else shapes
    count, rows, *rest = stored.shape
    if (
        len(shapes) > len(stored.parts)
        or any(len(each) < 2 or (each[0], *each[2:]) != (count, *rest) for each in turned)
        or sum(each[1] for each in turned) != rows
    ):
        raise ArgumentError(
            f"the checkpoint's {' and '.join(keys)} give {' and '.join(map(str, shapes))}, but by "
            f"its config {name} must be {tuple(stored.shape)}"
        )


def _is_known(operation: object) -> bool:
    settings = _CONVERSIONS.get(type(operation).__name__)
    return settings is not None and settings.items() <= vars(operation).items()


def _describe(
    name: str, converter: Any, keys: Mapping[str | None, list[str]], tensors: Mapping[str, Any],
    wanted: Mapping[str, torch.Size],
) -> Iterator[tuple[str, StoredExperts]]:  # fmt: skip
    """`keys` are by the converter's pattern. ERNIE-4.5-VL's converter fills two parameters."""
    if converter is None:
        yield name, StoredExperts(wanted[name], [tensors[key] for key in keys[None]])
        return
    operations = {type(each).__name__: each for each in converter.operations}
    targets = converter.target_patterns
    groups = [keys[pattern] for pattern in converter.source_patterns if pattern in keys]
    for index, target in enumerate(name.replace(targets[0], each) for each in targets):
        shape, count = wanted[target], wanted[target][0]
        if operations.keys() & _STACKING:
            lists = (_in_order(each, count * len(targets)) for each in groups)
            parts = [[tensors[key] for key in each[index * count :][:count]] for each in lists]
        else:
            parts = [tensors[key] for each in groups for key in each]
        swap = operations.get("Transpose")
        transposes = swap is not None and not (swap.check_dims and shape_of(parts[0]) == shape)
        yield target, StoredExperts(shape, parts, transposes, "Interleave" in operations)


def find_experts(
    model: Any, tensors: Mapping[str, Any], transforms: Sequence[Any],
    wanted: Mapping[str, torch.Size], dtypes: Mapping[str, Sequence[object]] | None = None,
) -> tuple[dict[str, StoredExperts | None], dict[str, Any]]:  # fmt: skip
    """Every rank checks all experts' names, shapes and types, so all raise alike.

    Args:
        tensors: The checkpoint's, by their names there.
        transforms: transformers' renamings and converters for the model.
        wanted: The shapes of the parameters that stack experts, by their names in the model.
        dtypes: What the checkpoint may have for some of them, in place of floats.

    Returns:
        Those of `wanted` that the checkpoint has, with None for one that only transformers can
        convert; and the tensors that are left for transformers.
    """
    from transformers import core_model_loading as core

    def sort_out(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
        return renamings, [each for each in transforms if isinstance(each, core.WeightConverter)]

    # A renaming may depend on the names that it has seen, so transformers must get unused ones.
    renamings, converters = sort_out(copy.deepcopy(transforms))
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    known, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(tensors, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        if name in wanted:
            found[name][pattern].append(key)

    experts: dict[str, StoredExperts | None] = {}
    rest = dict(tensors)
    for name, keys in found.items():
        all_keys = [key for each in keys.values() for key in each]
        allowed = (dtypes or {}).get(name, FLOATS)
        for key in all_keys:
            if (dtype := dtype_of(tensors[key])) not in allowed:
                names = ", ".join(each for each in allowed if isinstance(each, str))
                why = ", as by its config it is not quantised" if allowed is FLOATS else ""
                raise ArgumentError(
                    f"the checkpoint has {key} of {dtype}; it must be one of {names}{why}"
                )
        converter = by_pattern.get(next(iter(keys)))
        if len({id(by_pattern.get(pattern)) for pattern in keys}) > 1:
            raise ArgumentError(f"the checkpoint has {name} both stacked and expert by expert")
        if converter is not None and not all(map(_is_known, converter.operations)):
            targets = converter.target_patterns
            experts |= {name.replace(targets[0], each): None for each in targets}
            continue
        firsts = [each[0] for each in keys.values()]
        for target, stored in _describe(name, converter, keys, tensors, wanted):
            _require_shape(target, stored, firsts)
            experts[target] = stored
        for key in firsts:  # `save_pretrained` reverses only the transforms that have matched
            core.rename_source_key(key, *sort_out(transforms))
        for key in all_keys:
            del rest[key]
    return experts, rest
