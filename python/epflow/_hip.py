"""What differs under PyTorch for ROCm, which calls AMD's GPUs "cuda" too."""

import contextlib
import functools
import importlib.util
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def _load_torchs_runtime() -> None:
    """Torch's wheels bring a HIP runtime, and its streams mean nothing to another copy.

    Loaded before the extension, it serves that too, if the two releases have the same soname.
    Otherwise the library refuses GPU calls, and names both.
    """
    with contextlib.suppress(ImportError, ValueError, OSError):
        spec = importlib.util.find_spec("torch")
        folder = os.path.dirname(spec.origin) if spec and spec.origin else None
        if folder and os.path.exists(path := os.path.join(folder, "lib", "libamdhip64.so")):
            import ctypes

            ctypes.CDLL(path)


@functools.cache
def has_fnuz_fp8(device: "torch.device") -> bool:
    """Whether the device's own FP8 is float8_e4m3fnuz, where epflow's is float8_e4m3fn."""
    import torch

    if device.type != "cuda" or torch.version.hip is None:
        return False
    return bool(torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx94"))


_load_torchs_runtime()
