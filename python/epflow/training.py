"""Models whose experts are split among ranks, and whose other parameters are on every rank."""

import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ._deadline import wait
from ._optimizer_steps import barrier_after_backward
from ._step_gather import barrier
from ._torch_private import after_backward, ignore_in_ddp
from .balance.layers import live_layers, note_loaded
from .balance.placement import SLOTS_KEY, fill_slots, first_slots, is_first_slot, own_part, plan_of
from .bootstrap import Bootstrap
from .ddp import divide_gradient, is_divided
from .errors import MESH_ADVICE, ArgumentError
from .group import Group
from .marks import expert_parameters, group_of_experts, split_parameters
from .mesh.collectives import all_reduce
from .mesh.experts import sharded_experts
from .mesh.state import gather_state, shard_state
from .overwrites import trusted_load

_OVERFLOW_MARK = "_epflow_shares_overflow"


def _plans(model: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor, Group]]:
    """Gives each rebalanced module's prefix, itself, its plan and its group."""
    for name, module in model.named_modules():
        group = group_of_experts(module)
        if group is not None and (plan := plan_of(module)) is not None:
            yield f"{name}." if name else "", module, plan, group


def _process_group(group: Group) -> "dist.ProcessGroup | None":
    if isinstance(group.process_group, Bootstrap):
        raise ArgumentError("this needs a group made from a torch.distributed process group")
    return group.process_group


def _refuse_fsdp(model: nn.Module) -> None:
    for name, parameter, group in split_parameters(model):
        if group.mesh is None and isinstance(parameter, DTensor):
            raise ArgumentError(
                f"{name} has been sharded again, as by fully_shard, which takes each rank's "
                f"experts for the same ones; {MESH_ADVICE}"
            )


def _only_group(model: nn.Module) -> Group:
    groups = [group for _, _, group in split_parameters(model)]
    if not groups:
        raise ArgumentError("model has no expert-parallel layer")
    if any(group.process_group is not groups[0].process_group for group in groups):
        raise ArgumentError("model's layers must all use the same process group")
    _refuse_fsdp(model)
    return groups[0]


def _warn_of_other_ranks(group: Group) -> None:
    """Only a warning: the others may be pipeline stages, or be averaged with by the caller."""
    peers = _process_group(group)
    if peers is not None and peers.size() < (world := dist.get_world_size()):
        warnings.warn(
            f"gradients are averaged over the experts' {peers.size()} ranks, of {world} in all. If "
            f"other ranks hold the same model, it trains apart there; {MESH_ADVICE}",
            RuntimeWarning,
            stacklevel=4,
        )


@torch.no_grad()
def _share_overflow(model: nn.Module, group: Group) -> None:
    """Makes a gradient NaN on all ranks if an expert's is not finite on any. Collective.

    A GradScaler sees only this rank's experts, so the ranks would differ in the steps they skip.
    """
    own = [each.grad for each in expert_parameters(model).values() if each.grad is not None]
    largest = torch.zeros((), dtype=torch.float32, device=group.device)
    largest += nn.utils.get_total_norm([each for each in own if each.numel()], torch.inf)
    peers = [_process_group(group)]
    zero_or_nan = all_reduce(largest * 0, peers, group, "compare the ranks' overflows")
    # An optimizer may hold only the experts, or only the other parameters.
    for gradients in (own, (each.grad for each in model.parameters())):
        first = next((each for each in gradients if each is not None and each.numel()), None)
        if first is not None and not first.is_sparse:
            first[(0,) * first.ndim] += zero_or_nan


@torch.no_grad()
def average_gradients(model: nn.Module) -> None:
    """Turns gradients into those of the mean of the ranks' losses. Collective, once a step.

    Replicated parameters' gradients are averaged. Experts' gradients already hold every rank's
    share, and are divided by the number of ranks. After `parallelize(model, mesh)` the backward
    pass does this by itself.
    """
    group = _only_group(model)
    if group.mesh is not None:
        sharded_experts(model)[0].data_parallel.average([model])
        return
    if group.ranks == 1:
        return
    split = {id(parameter) for parameter in expert_parameters(model).values()}
    process_group = _process_group(group)
    _warn_of_other_ranks(group)
    replicated = [p for p in model.parameters() if p.requires_grad and id(p) not in split]
    for parameter in replicated:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)  # another rank may have used it
    # One rank may step the other parameters for all, and broadcast them.
    barrier_after_backward(model, group, expert_parameters(model).values())
    for parameter in model.parameters():
        if parameter.grad is not None and not is_divided(parameter):
            parameter.grad /= group.ranks
    reductions = [dist.all_reduce(p.grad, group=process_group, async_op=True) for p in replicated]
    for reduction in reductions:
        wait(reduction, group._deadline, "average the gradients")
    _share_overflow(model, group)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clips averaged gradients by their norm over the whole model, and returns it. Collective.

    torch's function would see only this rank's experts, and so let the replicas drift apart.
    """
    group = _only_group(model)
    if group.mesh is not None:
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm
    split = {id(parameter) for parameter in expert_parameters(model).values()}
    squares = torch.zeros((), dtype=torch.float32, device=group.device)
    # An expert counts once, however many replicas hold its gradient.
    counted = {}
    for _, module, plan, holder in _plans(model):
        own = own_part(is_first_slot(plan), holder).to(group.device)
        counted.update({id(parameter): own for parameter in module.parameters(recurse=False)})
    for parameter in model.parameters():
        if parameter.grad is not None and id(parameter) in counted:
            norms = torch.linalg.vector_norm(parameter.grad.flatten(1), dim=1, dtype=torch.float32)
            squares += (norms.square() * counted[id(parameter)]).sum()
        elif parameter.grad is not None and (group.rank == 0 or id(parameter) in split):
            squares += torch.linalg.vector_norm(parameter.grad, dtype=torch.float32).square()
    if group.ranks > 1:
        all_reduce(squares, [_process_group(group)], group, "sum the norms")
    norm = squares.sqrt()
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    return norm


def distributed_data_parallel(model: nn.Module, **options: object) -> nn.Module:
    """Wraps the model in DistributedDataParallel, which then leaves the experts alone.

    Gradients come out as from `average_gradients`, but their exchange overlaps the backward pass.
    """
    group = _only_group(model)
    wrap = nn.parallel.DistributedDataParallel
    if group.mesh is not None:
        raise ArgumentError(
            "model is on a mesh, and needs no DistributedDataParallel: after "
            "epflow.parallelize(model, mesh) each backward pass averages all its gradients"
        )
    split = expert_parameters(model)
    ignore_in_ddp(model, split)
    learning = [parameter for parameter in split.values() if parameter.requires_grad]
    for parameter in learning:
        divide_gradient(parameter, group.ranks)
    _warn_of_other_ranks(group)
    wrapper = wrap(model, process_group=_process_group(group), **options)  # type: ignore[arg-type]
    if learning and group.ranks > 1:
        _share_overflows_after_backward(model, group, learning[0])
    return wrapper


def _share_overflows_after_backward(model: nn.Module, group: Group, first: nn.Parameter) -> None:
    """`first` is the first layer's, and so the last of the experts to get its gradient."""

    def share() -> None:
        _share_overflow(model, group)

    # Queued twice, to follow the callback in which DDP writes its gradients.
    if not hasattr(first, _OVERFLOW_MARK):
        setattr(first, _OVERFLOW_MARK, True)
        first.register_post_accumulate_grad_hook(
            lambda _: after_backward(lambda: after_backward(share))
        )


def _expert_ranges(group: Group) -> list[range]:
    least, extra = divmod(group.experts, group.ranks)
    starts = [rank * least + min(rank, extra) for rank in range(group.ranks + 1)]
    return [range(starts[rank], starts[rank + 1]) for rank in range(group.ranks)]


def _plain_experts(model: nn.Module) -> list[tuple[str, nn.Parameter, Group]]:
    return [each for each in split_parameters(model) if each[2].mesh is None]


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Gives the state dict with all ranks' experts, which are put on the CPU. Collective."""
    _refuse_fsdp(model)
    if sharded := sharded_experts(model):
        barrier(sharded[0].data_parallel.group, "gather the state dict")
    state: dict[str, Tensor] = gather_state(model.state_dict()) if sharded else model.state_dict()
    for name, _, group in _plain_experts(model):
        local, parts = state[name], []
        for rank, experts in enumerate(_expert_ranges(group)):
            mine = rank == group.rank
            part = local.contiguous() if mine else local.new_empty(len(experts), *local.shape[1:])
            if group.ranks > 1 and experts:
                peers = _process_group(group)
                sent = part.view(torch.uint8)  # gloo has no FP8
                work = dist.broadcast(sent, group=peers, group_src=rank, async_op=True)
                wait(work, group._deadline.for_start(), "gather the experts")
            parts.append(part.cpu())
        state[name] = torch.cat(parts)
    for prefix, module, plan, _ in _plans(model):
        del state[prefix + SLOTS_KEY]
        for name, _ in module.named_parameters(recurse=False):
            state[prefix + name] = state[prefix + name][first_slots(plan)]
    return state


def load_full_state_dict(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Loads a state dict that has all experts, saved on any number of ranks.

    Local; but all ranks of a rebalanced model call it between the same two steps.
    """
    _refuse_fsdp(model)
    stopped = [live for live in live_layers(model) if live.stop()]
    try:
        with trusted_load(model):
            model.load_state_dict(_own_state(model, dict(state)))
        for prefix, module, _, _ in _plans(model):
            names = (name for name, _ in module.named_parameters(recurse=False))
            note_loaded(module, {name: state[prefix + name] for name in names})
    finally:
        for live in stopped:
            live.start()


def _own_state(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    plans = {}
    for prefix, module, plan, group in _plans(model):
        state[prefix + SLOTS_KEY] = own_part(plan, group)
        plans.update({prefix + name: plan for name, _ in module.named_parameters(recurse=False)})
    shard_state(model, state)
    for name, _, group in _plain_experts(model):
        if name in state:
            experts = int(plans[name].max()) + 1 if name in plans else group.experts
            if state[name].shape[:1] != (experts,):
                shape = list(state[name].shape)
                raise ArgumentError(f"{name} has shape {shape}; it must hold {experts} experts")
            if name in plans:
                state[name] = fill_slots(state[name], own_part(plans[name], group))
            else:
                state[name] = own_part(state[name], group)
    return state
