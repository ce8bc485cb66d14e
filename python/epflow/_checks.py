"""The checks that Python needs before it can allocate. The extension makes all the others."""

import numpy as np
import torch
from torch import Tensor

from .errors import ArgumentError

TAG_LIMIT = 2**63
_INTEGERS = (int, np.integer, torch.SymInt)


def require_tensors(**named: object) -> None:
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is of type {type(value).__name__}; it must be a tensor")


def require_dimensions(name: str, value: object, count: int, meaning: str) -> Tensor:
    if isinstance(value, Tensor) and value.ndim == count:
        return value
    require_tensors(**{name: value})
    assert isinstance(value, Tensor)
    raise ArgumentError(f"{name} has shape {list(value.shape)}; it must be {meaning}")


def require_device(device: torch.device, **optional: Tensor | None) -> None:
    """For an operator, which would keep meta tensors and non-tensors from the extension."""
    for name, value in optional.items():
        if value is not None:
            if not isinstance(value, Tensor):
                require_tensors(**{name: value})
            if value.device != device:
                raise ArgumentError(f"{name} is on {value.device}, but the group is on {device}")


def require_size(name: str, value: object, least: int) -> int:
    if isinstance(value, np.integer):
        value = int(value)
    if not isinstance(value, int | torch.SymInt) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be an int")
    if not least <= value < 2**31:
        raise ArgumentError(f"{name} is {value}; it must be from {least} to {2**31 - 1}")
    return value  # type: ignore[return-value]


def require_tag(tag: object) -> int:
    if isinstance(tag, bool) or not isinstance(tag, _INTEGERS):
        raise TypeError(f"tag is {tag!r}; it must be an int")
    # A subclass of int, such as DynamicInt, may be slow to compare.
    value: int = tag if isinstance(tag, torch.SymInt) else int(tag)  # type: ignore[assignment]
    if not 0 <= value < TAG_LIMIT:
        raise ArgumentError(f"tag is {value}; it must be from 0 to {TAG_LIMIT - 1}")
    return value
