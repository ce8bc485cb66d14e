"""Makes a model expert-parallel."""

import copy
import itertools
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakTensorKeyDictionary

from .._deadline import DEFAULT_SECONDS
from .._torch_private import ignore_in_ddp, uncompiled
from ..balance.copier import Copies, check_copies, copier_for, refuse_copies, wants_copies
from ..balance.layers import LiveLayers, Rebalance, is_wanted
from ..balance.placement import fill_slots, own_part, plan_of
from ..bootstrap import Peers, expert_group, resolve_device, to_bootstrap
from ..ddp import watch_ddp
from ..errors import ArgumentError
from ..group import Group
from ..marks import expert_parameters, mark_experts
from ..mesh.data_parallel import DataParallel, data_parallel_of
from ..mesh.experts import ShardedExperts, sharded_experts
from ..mesh.optimizers import note_replaced
from . import saving, uneven
from .exchange import Exchange, experts_forward
from .layers import Layer, find_layers, is_experts, llama4_forward
from .patching import override
from .peft import SAVED, WRAPPED, is_peft, refuse_plain_experts, watch_peft
from .quantized import FP8, is_transformers_fp8
from .trainers import patch_trainers

_Model = TypeVar("_Model", bound=nn.Module)

_IMPLEMENTATION = "epflow"


def _keep_own_experts(layers: list[Layer], group: Group, sharded: ShardedExperts | None) -> None:
    # Tied weights stay tied. The keys are weak, so that each whole tensor can go once it is cut.
    kept = WeakTensorKeyDictionary()
    for experts in (layer.experts for layer in layers):
        plan = plan_of(experts)
        for name, whole in list(experts.named_parameters(recurse=False)):
            if isinstance(whole, DTensor):
                continue
            if whole not in kept:
                if sharded is not None:
                    own = whole.detach()[sharded.own.start : sharded.own.stop]
                elif plan is None:
                    own = own_part(whole.detach(), group)
                else:
                    own = fill_slots(whole.detach(), own_part(plan, group))
                own = own.to(group.device, copy=True, memory_format=torch.contiguous_format)
                as_parameter = nn.Parameter if sharded is None else sharded.as_parameter
                kept[whole] = as_parameter(own, whole.requires_grad)
            note_replaced(whole)
            setattr(experts, name, kept[whole])
        mark_experts(experts, group)
        if sharded is not None:
            sharded.adopt(experts)


def _make_live(
    layers: list[Layer], peers: Peers, rebalance: Rebalance, device: torch.device, timeout: float
) -> LiveLayers:
    stacked = [each for layer in layers for each in layer.experts.parameters(recurse=False)]
    if len(set(map(id, stacked))) < len(stacked):
        raise ArgumentError("model's layers share experts' weights, so they cannot be rebalanced")
    live = LiveLayers(
        peers, rebalance, loaded=True, timeout=timeout, experts=layers[0].count,
        layers=len(layers), device=device,
    )  # fmt: skip
    for layer in layers:
        live.adopt(layer.experts)
    return live


def _route_through(exchange: Exchange) -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, experts_forward)
    for index, layer in enumerate(exchange.layers):
        experts = layer.experts
        experts._epflow_exchange, experts._epflow_index = exchange, index
        layer.invariant = exchange.group.invariant
        if layer.is_llama4:
            override(layer.block, "forward", llama4_forward)
        if layer.is_llama4 or is_transformers_fp8(experts):
            override(experts, "forward", experts_forward)
        else:
            # The config may be shared with other models, and `generate` changes its choice on GPUs.
            experts.config = copy.copy(experts.config)
            experts.config._experts_implementation_internal = _IMPLEMENTATION


def _entry_modules(model: nn.Module) -> list[nn.Module]:
    """The model, and the transformers models in it that have experts: PEFT calls those directly."""
    from transformers import PreTrainedModel

    inner = (each for each in model.modules() if isinstance(each, PreTrainedModel))
    own = uncompiled(model)
    return list(dict.fromkeys([own, *(m for m in inner if any(map(is_experts, m.modules())))]))


def mesh_device(mesh: DeviceMesh, device: torch.device | str | int | None) -> torch.device:
    expert_group(mesh)  # refuses a mesh without "ep"
    target = resolve_device(mesh.device_type if device is None else device)
    if target != resolve_device(mesh.device_type):
        raise ArgumentError(
            f"device is {target}, but the mesh's device is {resolve_device(mesh.device_type)}; "
            "leave device out, and choose a GPU with torch.cuda.set_device"
        )
    return target


def split_experts(
    model: nn.Module, peers: Peers, *, loaded_split: bool, device: torch.device | str | int | None,
    topk: int | None, rebalance: Rebalance, copies: Copies = False, **options: Any,
) -> Exchange:  # fmt: skip
    """All of `parallelize` for a transformers model, but making the copies equal."""
    mesh = peers if isinstance(peers, DeviceMesh) else None
    layers = find_layers(model, loaded_split)
    if mesh is not None:
        target = mesh_device(mesh, device)
    else:
        target = resolve_device(layers[0].experts.down_proj.device if device is None else device)
    if mesh is None and to_bootstrap(peers, target).ranks > 1:
        for wrapper in filter(is_peft, model.modules()):
            for name in (WRAPPED, SAVED):
                if any(map(is_experts, getattr(wrapper, name, nn.Module()).modules())):
                    refuse_plain_experts(wrapper)
    if check_copies(
        copies, mesh_rebalances=mesh is not None and is_wanted(rebalance),
        activations=[getattr(layer.experts, "act_fn", None) for layer in layers],
    ) and any(layer.needs_ids for layer in layers):  # fmt: skip
        refuse_copies("experts that are followed by a norm of their own")
    topk = max(layer.topk() for layer in layers) if topk is None else topk
    options["max_statistics"] = max(options.get("max_statistics", 1), 1)
    options.setdefault("dtype", max((layer.dtype for layer in layers), key=lambda d: d.itemsize))
    live, sharded, slots = None, None, layers[0].count
    if mesh is not None:
        sharded = ShardedExperts(mesh, rebalance, experts=slots, layers=len(layers))
        slots = sharded.slots
        options["max_statistics"] = max(options["max_statistics"], sharded.statistics)
    elif is_wanted(rebalance):
        live = _make_live(layers, peers, rebalance, target, options.get("timeout", DEFAULT_SECONDS))
        slots = live.rebalancer.slots
        options["max_statistics"] = max(options["max_statistics"], live.statistics)
    hidden = max(layer.hidden for layer in layers)
    group = Group(peers, experts=slots, topk=topk, hidden=hidden, device=target, **options)
    stacks = [layer.experts.parameters(recurse=False) for layer in layers]
    copier = copier_for(group, group, copies, stacks)
    if sharded is not None:
        sharded.attach(group, model)
    if live is not None:
        live.attach(group)
    _keep_own_experts(layers, group, sharded)
    exchange = Exchange(group, layers, live, sharded, copier)
    _route_through(exchange)
    if device is not None or mesh is not None:
        model.to(group.device)

    entries = _entry_modules(model)
    for entry in entries:
        exchange.watch(entry)
        if not is_peft(entry):
            override(entry, "generate", uneven.generate)
            if group.ranks > 1 or mesh is not None:
                override(entry, "save_pretrained", saving.save_pretrained)
    if sharded is None:
        ignore_in_ddp(model, expert_parameters(model))
    else:
        sharded.data_parallel.take_over(entries)
    if any(layer.form == FP8 for layer in layers):
        saving.save_scales_with_weights()
    watch_ddp()
    watch_peft()
    patch_trainers(mesh is not None)
    return exchange


def _join_layers(model: nn.Module, mesh: Peers, layers: list[ShardedExperts]) -> DataParallel:
    """For a model of `MoE` layers, whose experts are split already."""
    group = layers[0].data_parallel.group
    if data_parallel_of(model) is not None:
        raise ArgumentError("model is expert-parallel already")
    if any(layer.data_parallel.group.mesh != mesh for layer in layers):
        raise ArgumentError(f"model's MoE layers are on {group.mesh}; pass that mesh, not {mesh}")
    data_parallel = DataParallel(model.to(group.device), group)
    data_parallel.take_over([model])
    for layer in layers:
        layer.data_parallel = data_parallel
    patch_trainers(on_mesh=True)
    return data_parallel


def parallelize(
    model: _Model,
    process_group: Peers = None,
    *,
    device: torch.device | str | int | None = None,
    max_tokens: int = 64,
    topk: int | None = None,
    rebalance: Rebalance = False,
    copies: Copies = False,
    **options: Any,
) -> _Model:
    """Makes a loaded MoE model expert-parallel, in place, and returns it. Collective.

    Each rank keeps only its own experts, and feeds its own batch. Forward and backward passes are
    collective. So is `generate`, but its prompts, settings and lengths may differ between ranks.

    Args:
        model: A transformers 5 model whose experts use `ALL_EXPERTS_FUNCTIONS`, or Llama 4. With a
            mesh, also a model of `MoE` layers on that mesh; it then takes no other argument.
        process_group: A DeviceMesh with a dimension "ep", and any others for data parallelism. The
            experts become DTensors, and each backward pass averages the gradients. With a process
            group, as for `Group`, they stay plain tensors, and need `average_gradients`.
        device: Where to move the model once the other ranks' experts are gone, so that a model
            loaded on the CPU need not fit on one GPU. None: the mesh's, or else where it is.
        max_tokens: Passes of `generate` with at most this many tokens a rank use low latency.
        topk: The choices of a token, if the model's config does not tell.
        rebalance: Replicates and moves experts as the load shifts: True, or a dict of options.
        copies: In prefill and training, copies busy experts to idle ranks for each layer and
            step: True, or a dict of "spare_slots" and "cost". The ranks must be on one node.
        **options: More arguments of `Group`, such as `invariant` and `timeout`.
    """
    data_parallel = None
    if isinstance(process_group, DeviceMesh) and isinstance(model, DistributedDataParallel):
        raise ArgumentError("model is in DistributedDataParallel; on a mesh it needs none")
    if layers := sharded_experts(model):
        if options or topk is not None or is_wanted(rebalance) or wants_copies(copies):
            raise ArgumentError("model is expert-parallel already, and keeps its layers' options")
        data_parallel = _join_layers(model, process_group, layers)
    else:
        exchange = split_experts(
            model, process_group, loaded_split=False, device=device, topk=topk,
            rebalance=rebalance, copies=copies, max_tokens=max_tokens, **options,
        )  # fmt: skip
        if exchange.sharded is not None:
            data_parallel = exchange.sharded.data_parallel
    if data_parallel is not None:
        data_parallel.broadcast_new(itertools.chain(model.parameters(), model.buffers()))
    return model
