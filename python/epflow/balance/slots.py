"""What comes between a layer's gating and its dispatch: the choice of replicas, and then copies.

Both may make steps. A rank that raises uses up all that its peers will make until the dispatch has
failed, so that its next call is not paired with their present one.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._core import FOR_LAYER
from ..group import Group
from .copied_pass import CopiedPass
from .layers import LiveLayers


def refuse_layer(
    group: Group, live: LiveLayers | None, copied: CopiedPass | None, low_latency: bool, sized: bool
) -> None:
    """In place of `choose_slots` and the dispatch, which is `sized` if it has a capacity."""
    if live is not None:
        live.refuse(low_latency, sized if copied is None else None)
    if live is None or copied is not None:
        group = group if copied is None else copied.refuse()
        group._core.refuse_dispatch(None, low_latency=low_latency, sized=sized, sms=FOR_LAYER)


def choose_slots(
    live: LiveLayers | None, copied: CopiedPass | None, ids: Tensor, layer: int,
    counted: Tensor | None, own_tensors: Callable[[], Mapping[str, Tensor]], tag: int,
    low_latency: bool, sized: bool,
) -> tuple[Tensor, dict[str, Any]]:  # fmt: skip
    """Gives the ids to dispatch, and more keywords for that. If it raises, it has refused."""
    if copied is None:
        return (ids, {}) if live is None else live.route(ids, layer, counted, low_latency, sized)
    carried: dict[str, Any] = {}
    try:
        if live is not None:
            ids, carried = live.route(ids, layer, counted, low_latency, None)
        return copied.route(ids, own_tensors(), tag), carried
    except Exception:
        refuse_layer(copied.group, None, copied, low_latency, sized)
        raise
