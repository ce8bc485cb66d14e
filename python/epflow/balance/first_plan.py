"""The plan that a model starts from."""

import os
from pathlib import Path

from .formats.plans import read_model_plan
from .planner import Array, Plan


def read_first_plan(value: Array | Plan, experts: int, layers: int, ranks: int) -> Array | Plan:
    """Reads a file that `epflow plan` wrote, as [layers, slots]; other values stay as they are.

    `layers` counts the model's MoE layers.
    """
    if not isinstance(value, str | os.PathLike):
        return value
    return read_model_plan(Path(value), experts, layers, ranks)
