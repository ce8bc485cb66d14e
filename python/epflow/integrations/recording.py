"""Records how often each expert is chosen, for `epflow plan`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from .._torch_private import is_in_backward
from ..balance.formats.output import write_atomically
from ..bias import sum_over_ranks
from ..errors import ArgumentError
from ..routing import count_choices
from .exchange import exchange_of


@contextlib.contextmanager
def record_loads(model: nn.Module, path: str | os.PathLike[str] | None = None) -> Iterator[Tensor]:
    """Counts the choices of the passes made inside, without padding. Collective on leaving.

    Args:
        model: A transformers model after `parallelize`, with or without `rebalance`.
        path: A CSV file for `epflow plan`, which the first rank writes on leaving.

    Yields:
        int64 [MoE layers, experts]: this rank's counts so far, and after leaving those of all.
    """
    exchange = exchange_of(model)
    group, experts = exchange.group, exchange.layers[0].count
    with torch.inference_mode(False):
        loads = torch.zeros(len(exchange.layers), experts, dtype=torch.int64, device=group.device)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def record(layer: int, ids: Tensor, real: Tensor | None) -> None:
        # A forward pass within a backward pass is activation checkpointing's second one.
        if not is_in_backward():
            loads[layer] += count_choices(ids, real, experts)

    if exchange.schedule is not None:
        raise ArgumentError("record_loads is collective, so enter it before uneven_ranks")
    exchange.recorders.append(record)
    try:
        yield loads
    finally:
        exchange.recorders.remove(record)
    loads.copy_(sum_over_ranks(loads.flatten(), group, "sum the loads").view_as(loads))
    place = [group.rank] if group.mesh is None else group.mesh.get_coordinate()
    if path is not None and not np.any(place):
        lines: list[list[object]] = [["layer", *(f"expert_{expert}" for expert in range(experts))]]
        lines += [[layer, *row] for layer, row in enumerate(loads.tolist())]
        write_atomically(Path(path), "".join(",".join(map(str, line)) + "\n" for line in lines))
