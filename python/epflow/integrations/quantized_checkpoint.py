"""Reads FP8 and MXFP4 checkpoints: the experts as they are stored, and all else dequantised.

transformers' own quantisers widen the experts unless a GPU and hub kernels are at hand, so
`from_pretrained` builds the plain model, and this module gives its experts other parameters.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from .checkpoint import FLOATS, StoredExperts, dtype_of, find_experts, shape_of, stacked_shapes
from .layers import Layer, require_known_gate
from .peft import watch_peft
from .quantized import DEQUANTISE_ADVICE, FP8, MXFP4, Format, declare, format_of, matrices_of

_E4M3 = ("F8_E4M3", torch.float8_e4m3fn)
_BYTES = ("U8", torch.uint8)
# What a quantization_config may say of FP8, if it says anything.
_FP8_SETTINGS = {"weight_block_size": [128, 128], "activation_scheme": "dynamic", "fmt": "e4m3"}

Found = tuple[dict[str, StoredExperts | None], dict[str, Any]]


def take_settings(config: Any) -> dict[str, Any] | None:
    """Removes the `quantization_config`, and gives it. It refuses all but FP8 and MXFP4."""
    configs = (config, config.get_text_config(decoder=True))
    taken = [vars(each).pop("quantization_config", None) for each in configs]
    given = next((each for each in taken if each is not None), None)
    if given is None:
        return None
    settings: dict[str, Any] = dict(given) if isinstance(given, Mapping) else given.to_dict()
    method = settings.get("quant_method")
    wanted = _FP8_SETTINGS if method == "fp8" else {"quant_method": "mxfp4"}
    for key, value in wanted.items():
        found = settings.get(key, value if method == "fp8" else None)
        if (list(found) if isinstance(found, tuple) else found) != value:
            raise ArgumentError(
                f"the quantization_config's {key} is {found!r}, but epflow reads only FP8 with "
                f"128 x 128 block scales and dynamic activations, and MXFP4; {DEQUANTISE_ADVICE}"
            )
    return settings


def describe_in_config(model: Any, settings: Mapping[str, Any], layers: Sequence[Layer]) -> None:
    """Makes the config say what is still quantised, so that a saved model loads."""
    if not any(format_of(layer.experts) for layer in layers):
        return
    settings = {key: value for key, value in settings.items() if key != "dequantize"}
    if settings["quant_method"] == "fp8":
        # transformers matches the end of a module's name, and would convert any linear or experts.
        plain = {
            name.rpartition(".")[2] if isinstance(module, nn.Linear) else name
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear)
            or (name.endswith(".experts") and not format_of(module))
        }
        settings["modules_to_not_convert"] = sorted(plain)
        settings.pop("modules_to_convert", None)
    model.config.quantization_config = settings


def _give_parameters(layer: Layer, form: Format) -> None:
    """Puts codes and scales in the place of the module's matrices, on the meta device."""
    experts = layer.experts
    require_known_gate(layer)
    dtype = layer.dtype
    for matrix in matrices_of(experts):
        shape = getattr(experts, matrix).shape
        count, outputs, inputs = (shape[0], shape[2], shape[1]) if experts.is_transposed else shape
        form.require_sizes(f"{layer.name}.{matrix}", outputs, inputs)
        delattr(experts, matrix)
        for name, (sizes, kind) in form.parameters(matrix, count, outputs, inputs).items():
            empty = torch.empty(sizes, dtype=kind, device="meta")
            setattr(experts, name, nn.Parameter(empty, requires_grad=False))
    declare(experts, form, dtype)
    experts._is_hf_initialized = True
    watch_peft()


def _find_mxfp4(
    model: Any, layers: Sequence[Layer], tensors: Mapping[str, Any], transforms: Sequence[Any]
) -> Found:
    if any(key.endswith(f"down_proj{MXFP4.codes}") for key in tensors):
        for layer in layers:
            if (kind := type(layer.experts).__name__) != "GptOssExperts":
                raise ArgumentError(
                    f"{layer.name} is a {kind}, but epflow reads MXFP4 only for gpt-oss; "
                    f"{DEQUANTISE_ADVICE}"
                )
            _give_parameters(layer, MXFP4)
    wanted = stacked_shapes(model, [layer.experts for layer in layers])
    dtypes = {name: _BYTES for name in wanted if name.endswith((MXFP4.codes, MXFP4.scales))}
    return find_experts(model, tensors, transforms, wanted, dtypes)


@dataclasses.dataclass
class _Dequantised:
    """Stands in for safetensors' handle of a tensor, and computes it only when it is read."""

    codes: Any
    scales: Any

    def get_shape(self) -> list[int]:
        return list(shape_of(self.codes))

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        values: Tensor = self.codes[...].float()
        scales = self.scales[...].float().repeat_interleave(FP8.block, -1)[..., : values.shape[-1]]
        for at, rows in enumerate(values.split(FP8.block, -2)):
            rows.mul_(scales[..., at : at + 1, :])
        return values[index]


def _scales_by_weight(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each FP8 tensor's scales under its own name, once all are seen to fit."""
    scales = {}
    for key, stored in tensors.items():
        own = tensors.get(key + FP8.scales)
        if (dtype_of(stored) in _E4M3) != (own is not None):
            raise ArgumentError(
                f"the checkpoint has {key} of {dtype_of(stored)}, and "
                f"{'lacks' if own is None else 'also'} {key}{FP8.scales}; E4M3 weights, and only "
                f"they, must have such scales, or else {DEQUANTISE_ADVICE}"
            )
        if own is not None:
            shape = shape_of(stored)
            blocks = (*shape[:-2], *(-(-size // FP8.block) for size in shape[-2:]))
            if len(shape) < 2 or shape_of(own) != blocks or dtype_of(own) not in FLOATS:
                raise ArgumentError(
                    f"the checkpoint has {key}{FP8.scales} of {dtype_of(own)} {shape_of(own)}; for "
                    f"blocks of 128 x 128 it must be floats {blocks}"
                )
            scales[key] = own
    return scales


def _find_fp8(
    model: Any, layers: Sequence[Layer], tensors: Mapping[str, Any], transforms: Sequence[Any]
) -> Found:
    scales = _scales_by_weight(tensors)
    scale_keys = {key + FP8.scales for key in scales}
    weights = {key: each for key, each in tensors.items() if key not in scale_keys}
    wanted = stacked_shapes(model, [layer.experts for layer in layers])
    dtypes = dict.fromkeys(wanted, (*FLOATS, *_E4M3))
    found, rest = find_experts(model, weights, transforms, wanted, dtypes)
    for layer in layers:
        names = [f"{layer.name}.{name}" for name in layer.names if not name.endswith("_bias")]
        stored = [each for name in names if (each := found.get(name)) is not None]
        are_codes = [dtype in _E4M3 for each in stored for dtype in each.dtypes()]
        if not any(are_codes):
            continue
        if len(stored) < len(names) or not all(are_codes):
            raise ArgumentError(f"the checkpoint has only a part of {layer.name} in FP8")
        if layer.is_llama4 or layer.experts.is_transposed or any(x.interleaves for x in stored):
            raise ArgumentError(
                f"{layer.name} is transposed or interleaved, which FP8 experts must not be; "
                f"{DEQUANTISE_ADVICE}"
            )
        _give_parameters(layer, FP8)

    # Scales are joined as their weights are, so they are looked for under their weights' names.
    shapes = stacked_shapes(model, [layer.experts for layer in layers])
    of_scales = {name: shapes[name + FP8.scales] for name in wanted if name + FP8.scales in shapes}
    used = {key: each for key, each in scales.items() if key not in rest}
    for name, each in find_experts(model, used, transforms, of_scales)[0].items():
        found[name + FP8.scales] = each
    rest |= {key: _Dequantised(rest[key], each) for key, each in scales.items() if key in rest}
    return found, rest


def find_quantized(
    model: Any, layers: Sequence[Layer], settings: Mapping[str, Any], tensors: Mapping[str, Any],
    transforms: Sequence[Any],
) -> Found:  # fmt: skip
    """As `find_experts`. The layers that the checkpoint has quantised get their new parameters."""
    find = _find_fp8 if settings["quant_method"] == "fp8" else _find_mxfp4
    return find(model, layers, tensors, transforms)
