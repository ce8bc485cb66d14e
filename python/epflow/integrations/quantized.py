"""Experts modules of transformers whose parameters are FP8 or MXFP4 codes and their scales."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..feed_forward import Weights
from .patching import override

# On such a module: its `Format`, and the dtype that its plain weights would have.
_FORMAT, _DTYPE = "_epflow_format", "_epflow_dtype"
DEQUANTISE_ADVICE = (
    "load the model with transformers, dequantised, and call parallelize(model, mesh) or save it"
)


@dataclass(frozen=True)
class Format:
    """The parameters are named as in transformers' `FP8Experts`, and in gpt-oss's checkpoints.

    Attributes:
        codes, scales: What follows a matrix's name, such as "down_proj", in theirs.
        block: H and I are multiples of it.
    """

    name: str
    codes: str
    scales: str
    code_dtype: torch.dtype
    scale_dtype: torch.dtype
    block: int

    def parameters(
        self, matrix: str, count: int, outputs: int, inputs: int
    ) -> dict[str, tuple[torch.Size, torch.dtype]]:
        """The codes and then the scales of `count` matrices [outputs, inputs]."""
        blocks = inputs // self.block
        if self.name == "FP8":
            codes, scales = [outputs, inputs], [outputs // self.block, blocks]
        else:
            codes, scales = [outputs, blocks, self.block // 2], [outputs, blocks]
        return {
            matrix + self.codes: (torch.Size([count, *codes]), self.code_dtype),
            matrix + self.scales: (torch.Size([count, *scales]), self.scale_dtype),
        }

    def require_sizes(self, name: str, outputs: int, inputs: int) -> None:
        if outputs % self.block or inputs % self.block:
            raise ArgumentError(
                f"{name} has matrices of {outputs} x {inputs}; in {self.name} both sizes must be "
                f"multiples of {self.block}, or else {DEQUANTISE_ADVICE}"
            )


FP8 = Format("FP8", "", "_scale_inv", torch.float8_e4m3fn, torch.float32, 128)
MXFP4 = Format("MXFP4", "_blocks", "_scales", torch.uint8, torch.uint8, 32)


def matrices_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def format_of(experts: nn.Module) -> Format | None:
    """Of a module that `declare` has seen."""
    found: Format | None = vars(experts).get(_FORMAT)
    return found


def row_dtype(experts: nn.Module) -> torch.dtype:
    dtype: torch.dtype = getattr(experts, _DTYPE)
    return dtype


def fixed_dtypes(experts: nn.Module) -> dict[str, torch.dtype]:
    """Of the module's codes and scales, if it has any."""
    if (form := format_of(experts)) is None:
        return {}
    matrices = matrices_of(experts)
    codes = {each + form.codes: form.code_dtype for each in matrices}
    return codes | {each + form.scales: form.scale_dtype for each in matrices}


def _apply(experts: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """Stands in for `_apply`, through which `to`, `half` and the like pass.

    Codes and scales go to the new device as they are, and rows take the new dtype.
    """
    fixed = [getattr(experts, name) for name in fixed_dtypes(experts)]

    def result_for(dtype: torch.dtype) -> Tensor:
        return fn(torch.empty(0, dtype=dtype, device=fixed[0].device))

    def convert(tensor: Tensor) -> Tensor:
        if any(tensor is each for each in fixed):
            like = result_for(tensor.dtype)
            if like.dtype != tensor.dtype:
                return tensor.to(like.device)
        return fn(tensor)

    setattr(experts, _DTYPE, result_for(row_dtype(experts)).dtype)
    return type(experts)._apply(experts, convert, recurse)


def _check_loaded(experts: nn.Module, state: Mapping[str, Any], prefix: str, *rest: object) -> None:
    """A copy would round other values to codes, and keep the old scales."""
    for name, dtype in fixed_dtypes(experts).items():
        if (found := getattr(state.get(prefix + name), "dtype", dtype)) != dtype:
            raise ArgumentError(
                f"the state dict has {prefix}{name} of {found}; for these quantised experts it "
                f"must be {dtype}"
            )


def declare(experts: nn.Module, form: Format, dtype: torch.dtype) -> None:
    """Notes that the module's parameters are of this format, and keeps them so."""
    vars(experts).update({_FORMAT: form, _DTYPE: dtype})
    override(experts, "_apply", _apply)
    experts.register_load_state_dict_pre_hook(_check_loaded)
    for parameter in experts.parameters(recurse=False):
        parameter.requires_grad_(False)


def is_transformers_fp8(experts: nn.Module) -> bool:
    owner = type(experts)
    return owner.__name__ == "FP8Experts" and owner.__module__.startswith("transformers.")


def adopt_transformers_fp8(name: str, experts: Any, dtype: torch.dtype) -> None:
    """Declares a module that transformers has loaded in FP8, if it has the library's format."""
    if tuple(experts.block_size or ()) != (FP8.block, FP8.block):
        raise ArgumentError(
            f"model's {name} has FP8 blocks of {experts.block_size}; they must be 128 x 128, or "
            f"else {DEQUANTISE_ADVICE}"
        )
    wanted: dict[str, tuple[torch.Size, torch.dtype]] = {}
    for matrix in matrices_of(experts):
        count, outputs, inputs = getattr(experts, matrix).shape
        FP8.require_sizes(f"model's {name}.{matrix}", outputs, inputs)
        wanted |= FP8.parameters(matrix, count, outputs, inputs)
    own = dict(experts.named_parameters(recurse=False))
    for key, parameter in own.items():
        shape, own_dtype = wanted.get(key, (None, None))
        is_scale = key.endswith(FP8.scales) and parameter.is_floating_point()
        if parameter.shape != shape or not (is_scale or parameter.dtype == own_dtype):
            raise ArgumentError(
                f"model has {name}.{key} of {parameter.dtype} {list(parameter.shape)}; FP8 experts "
                f"must have only E4M3 weights and their blocks' scales, or else {DEQUANTISE_ADVICE}"
            )
    for key, parameter in own.items():
        if parameter.dtype != wanted[key][1]:  # narrower scales, which float32 holds exactly
            setattr(experts, key, nn.Parameter(parameter.detach().float(), requires_grad=False))
    declare(experts, FP8, dtype)


def refuse_adapters() -> NoReturn:
    raise ArgumentError(
        "an adapter or parametrization on quantised experts would change their codes, not their "
        f"weights; {DEQUANTISE_ADVICE}"
    )


def weights_of(
    form: Format, own: Mapping[str, Tensor], matrices: tuple[str, str], dtype: torch.dtype
) -> Weights:
    """`own` stacks some experts' parameters by name. The biases are given in `dtype`."""
    codes = [own[each + form.codes] for each in matrices]
    for name, each in zip(matrices, codes, strict=True):
        if each.dtype != form.code_dtype:
            raise ArgumentError(
                f"the experts' {name}{form.codes} has been cast to {each.dtype}; {form.name} codes "
                f"must stay {form.code_dtype}, also under mixed precision"
            )
    biases = [own.get(f"{each}_bias") for each in matrices]
    return Weights(
        codes[0].flatten(2), codes[1].flatten(2),
        own[matrices[0] + form.scales], own[matrices[1] + form.scales],
        *(each if each is None else each.to(dtype) for each in biases),
    )  # fmt: skip
