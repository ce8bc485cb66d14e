"""Between DTensors and a rank's own experts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from ..errors import ArgumentError


def experts_per_rank(experts: int, ep: DeviceMesh) -> int:
    """DTensor gives each rank this many until none are left, unlike `Group`."""
    return -(-experts // ep.size())


def own_range(experts: int, ep: DeviceMesh) -> range:
    most = experts_per_rank(experts, ep)
    return range(experts)[ep.get_local_rank() * most :][:most]


def as_shard(own: Tensor, experts: int, ep: DeviceMesh) -> DTensor:
    """Gives the DTensor of all experts, of which `own` is this rank's part."""
    whole = torch.empty(experts, *own.shape[1:], device="meta")
    return DTensor.from_local(
        own.contiguous(), ep, [Shard(0)], run_check=False, shape=whole.shape, stride=whole.stride()
    )


def local_part(tensor: Tensor) -> Tensor:
    """Shares the tensor's memory, outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def _scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    if factor == 1 or not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    scaled: Tensor = _ScaleGradient.apply(tensor, factor)  # type: ignore[no-untyped-call]
    return scaled


class _ShardOperands(TorchFunctionMode):
    """Makes DTensors of the plain operands used with the experts, such as LoRA's factors.

    Implicit replication would hand them DTensor gradients. An operand with a row for each expert is
    cut locally, so its gradient is zero in the other ranks' rows until the ranks average it.
    """

    def __init__(self, experts: int, ep: DeviceMesh) -> None:
        super().__init__()
        self.experts, self.ep = experts, ep

    def _shard(self, operand: object) -> object:
        if not isinstance(operand, Tensor) or isinstance(operand, DTensor):
            return operand
        if operand.shape[:1] != (self.experts,):
            return DTensor.from_local(operand, self.ep, [Replicate()], run_check=False)
        own = own_range(self.experts, self.ep)
        # Averaging divides by the ranks, so undo the division that `own_experts` makes.
        part = _scale_gradient(operand[own.start : own.stop], self.ep.size())
        return as_shard(part, self.experts, self.ep)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:  # fmt: skip
        if any(isinstance(operand, DTensor) for operand in args):
            args = [self._shard(operand) for operand in args]
        return func(*args, **(kwargs or {}))


def own_experts(module: nn.Module, name: str, experts: int, ep: DeviceMesh) -> Tensor:
    """Gives this rank's part of a parameter, after any parametrization, for a forward pass.

    An expert's gradient sums the losses of all ranks along "ep", so it is divided by their number.
    """
    if is_parametrized(module, name):
        with _ShardOperands(experts, ep):
            weight = getattr(module, name)
    else:
        weight = getattr(module, name)
    if not isinstance(weight, DTensor):
        raise ArgumentError(
            f"the experts' {name} has been replaced by a plain tensor; under a mesh it must stay a "
            "DTensor, so load new values with load_state_dict or copy_"
        )
    if weight.device_mesh.ndim > 1:
        raise ArgumentError(
            f"the experts' {name} is still sharded by FSDP, which gathers it only in a forward "
            "pass; under fully_shard, all ranks must make the same passes"
        )
    if weight.placements != (Shard(0),):
        weight = weight.redistribute(ep, [Shard(0)])
    return _scale_gradient(weight.to_local(), 1 / ep.size())
