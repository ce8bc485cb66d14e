"""The bias that steers a layer's choice of experts, and DeepSeek-V3's update of it."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ._torch_private import is_in_backward
from .bootstrap import Bootstrap
from .errors import ArgumentError
from .group import Group
from .mesh.collectives import all_reduce

if TYPE_CHECKING:
    from typing_extensions import Self


def check_update_rate(rate: float | None, has_bias: bool) -> None:
    if rate is None:
        return
    if isinstance(rate, bool) or not isinstance(rate, int | float):
        raise TypeError(f"bias_update_rate is {rate!r}; it must be a number or None")
    if not 0 <= rate < math.inf:
        raise ArgumentError(f"bias_update_rate is {rate}; it must be finite and not negative")
    if not has_bias:
        raise ArgumentError(f"bias_update_rate is {rate}, but there is no bias; pass bias=True")


class BiasedLayer(nn.Module):
    """The part of `MoE` that keeps its bias in float32, and the counts for the bias's update.

    In bfloat16, a bias of 0.5 would no longer move by steps of 0.001.
    """

    bias: Tensor | None

    def __init__(self, group: Group, bias: bool, update_rate: float | None) -> None:
        super().__init__()
        self.group = group
        self.bias_update_rate = update_rate
        choices = group.experts + group.identity_experts
        zeros = torch.zeros(choices, dtype=torch.float32, device=group.device)
        self.register_buffer("bias", zeros if bias else None)
        # It shares the bias's memory, and so keeps the values when a cast replaces that.
        self._uncast_bias = zeros.detach()
        with torch.inference_mode(False):
            # Not a buffer, which DistributedDataParallel would overwrite with rank 0's.
            self._bias_counts = torch.zeros(choices, dtype=torch.int64, device=group.device)
        self.register_load_state_dict_pre_hook(_before_loading)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Self":
        """All of `to`, `half`, `cuda` and the like pass through here."""
        self._keep_float32()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._keep_float32()
        return self

    def _widen(self, bias: Tensor) -> Tensor:
        """Undoes a cast. Entries that were written since then keep their new values."""
        if self._uncast_bias.is_meta:
            return bias.float()
        uncast = self._uncast_bias.to(bias.device)
        return uncast.where(uncast.to(bias.dtype) == bias, bias.float())

    def _keep_float32(self) -> None:
        if (bias := self.bias) is not None:
            if bias.dtype != torch.float32:
                # A bias that is restored under inference mode must still take updates outside it.
                with torch.inference_mode(bias.is_inference()), torch.no_grad():
                    bias.data = self._widen(bias)
            self._uncast_bias = bias.detach()

    def _float32_bias(self) -> Tensor | None:
        """The mixed precision of FSDP and DDP casts buffers without a call to the module."""
        bias = self.bias
        if bias is not None and bias.dtype != torch.float32:
            if is_compiling():
                return self._widen(bias)
            self._keep_float32()
        return bias

    def _add_counts(self, counts: Tensor) -> None:
        if is_compiling():
            torch.ops.epflow.add_counts(self._bias_counts, counts)
        else:
            _add_counts(self._bias_counts, counts)


def _after_loading(layer: BiasedLayer, incompatible_keys: object) -> None:
    """With assign=True the bias is now the state dict's tensor, in its dtype."""
    if (bias := layer.bias) is not None and bias.dtype != torch.float32:
        layer.bias = bias.float()
    layer._keep_float32()


def _before_loading(layer: BiasedLayer, *arguments: object) -> None:
    """A bias that is still cast would round what is copied into it."""
    layer._keep_float32()


def _add_counts(totals: Tensor, counts: Tensor) -> None:
    # A forward pass within a backward pass is activation checkpointing's second one.
    if not is_in_backward():
        totals.add_(counts)


# An operator, because a compiled graph must ask at each run whether it is being recomputed.
_library = torch.library.Library("epflow", "FRAGMENT")
_library.define("add_counts(Tensor(a!) totals, Tensor counts) -> ()")
_library.impl("add_counts", _add_counts, "CompositeExplicitAutograd")
torch.library.register_fake("epflow::add_counts", lambda totals, counts: None, lib=_library)


def sum_over_ranks(counts: Tensor, group: Group, what: str) -> Tensor:
    """Sums in place where it can, over the group's ranks and any other dimensions of its mesh."""
    if masked := group.masked_ranks():
        raise ArgumentError(f"ranks {masked} are masked, but all must {what}; rejoin first")
    if isinstance(group.process_group, Bootstrap):
        gathered = bytearray(group.process_group.allgather(counts.cpu().numpy().tobytes()))
        parts = torch.frombuffer(gathered, dtype=counts.dtype).view(group.ranks, -1)
        return parts.sum(0).to(counts.device)
    if group.mesh is None and group.ranks == 1:
        return counts
    peers = [group.process_group] if group.mesh is None else group.mesh.get_all_groups()
    return all_reduce(counts, peers, group, what)


@torch.no_grad()
def update_biases(model: nn.Module) -> None:
    """Balances the load without an auxiliary loss, as DeepSeek-V3 does. Collective.

    In each `MoE` of the model that has a `bias_update_rate`, an expert's bias falls by that rate
    if it was chosen more often than the mean, and rises by it if less often. What counts is all
    ranks' passes in training mode since the last call. Call it after the optimizer's step.
    """
    by_group: dict[Group, list[BiasedLayer]] = {}
    for layer in model.modules():
        if isinstance(layer, BiasedLayer) and layer.bias_update_rate is not None:
            check_update_rate(layer.bias_update_rate, layer.bias is not None)
            by_group.setdefault(layer.group, []).append(layer)
    if not by_group:
        raise ArgumentError("model has no MoE layer with a bias_update_rate")
    for group, layers in by_group.items():
        own = [layer._bias_counts for layer in layers]
        summed = sum_over_ranks(torch.cat(own), group, "sum the counts for the bias update")
        totals = summed.split([len(each) for each in own])
        for layer, counts in zip(layers, totals, strict=True):
            bias = layer._float32_bias()
            assert bias is not None and layer.bias_update_rate is not None
            # Integers are compared, so that every rank takes the same step.
            bias.add_((counts.sum() - counts * len(counts)).sign(), alpha=layer.bias_update_rate)
            layer._bias_counts.zero_()
