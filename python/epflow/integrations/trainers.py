"""accelerate and transformers' `Trainer`.

They wrap a model in DistributedDataParallel, which accelerate refuses for DTensors, and save on one
rank alone. Neither has a hook for that, so their methods are wrapped. Models without epflow's
experts pass through unchanged.
"""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._torch_private import optimized_parameters
from ..errors import MESH_ADVICE, ArgumentError
from ..marks import expert_parameters, split_parameters
from ..mesh import collectives
from ..mesh.data_parallel import data_parallel_of
from ..mesh.state import gather_state, shard_saved_optimizer_state
from ..mesh.tensors import local_part
from .patching import patch_class, replaced
from .saving import gather_model, saves_adapters, while_others_wait

_Method = Callable[..., Any]


def _refuse_plain_experts(accelerator: Any, model: nn.Module) -> None:
    for name, _, group in split_parameters(model):
        if group.mesh is not None:
            raise ArgumentError(
                "model has MoE layers on a mesh; call epflow.parallelize(model, mesh) on it before "
                "accelerate or Trainer takes it"
            )
        shards = accelerator.distributed_type.value in ("FSDP", "DEEPSPEED")
        if group.ranks > 1 and shards:
            raise ArgumentError(f"accelerate would shard {name} as a dense weight; {MESH_ADVICE}")


def _clip_grad_norm(
    original: _Method, accelerator: Any, parameters: Any, *rest: Any, **named: Any
) -> Any:
    """Trainer comes here at every step, also when it does not clip."""
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    clipped = {id(each) for each in parameters if each.grad is not None}
    for model in accelerator._models:
        for name, parameter, group in split_parameters(model):
            if group.mesh is None and group.ranks > 1 and id(parameter) in clipped:
                raise ArgumentError(
                    f"accelerate and Trainer take {name} for a replicated tensor when they "
                    f"average, clip and save; {MESH_ADVICE}"
                )
    return original(accelerator, parameters, *rest, **named)


def _require_data_parallel(accelerator: Any, ranks: int) -> None:
    kind, config = accelerator.distributed_type.value, accelerator.parallelism_config
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise ArgumentError(
            f"accelerate is set up for {kind}, which would shard the experts as dense weights; "
            "leave that setting out, and for FSDP2 call fully_shard(..., mesh=mesh['dp']) yourself"
        )
    if config is not None and config.total_size != config.dp_replicate_size:
        raise ArgumentError(
            f"accelerate has {config}; leave it out, since each rank needs a batch of its own"
        )
    if accelerator.num_processes != ranks:
        raise ArgumentError(
            f"accelerate deals batches to {accelerator.num_processes} processes, but the mesh has "
            f"{ranks}; they must be the same, which on CPUs takes cpu=True or use_cpu=True"
        )


def _prepare(original: _Method, accelerator: Any, *objects: Any, **named: Any) -> Any:
    """FSDP2 and DeepSpeed do not go through `prepare_model`."""
    for model in objects:
        if isinstance(model, nn.Module):
            _admit(accelerator, model)
    return original(accelerator, *objects, **named)


def _admit(accelerator: Any, model: nn.Module) -> None:
    if (data_parallel := data_parallel_of(model)) is None:
        _refuse_plain_experts(accelerator, model)
    else:
        assert data_parallel.group.mesh is not None
        _require_data_parallel(accelerator, data_parallel.group.mesh.size())


def _prepare_model(
    original: _Method, accelerator: Any, model: nn.Module, device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:  # fmt: skip
    data_parallel = data_parallel_of(model)
    if data_parallel is not None or not evaluation_mode:
        _admit(accelerator, model)
    if data_parallel is None:
        return original(accelerator, model, device_placement, evaluation_mode)
    data_parallel.broadcast_new(optimized_parameters([model]))
    # Autocast and compilation, without a wrapper: the model averages its own gradients.
    return original(accelerator, model, device_placement=False, evaluation_mode=True)


def _get_state_dict(
    original: _Method, accelerator: Any, model: Any, *rest: Any, **named: Any
) -> Any:
    """As under FSDP, all ranks call it, and those that write files get the tensors."""
    state = original(accelerator, model, *rest, **named)
    if (data_parallel := data_parallel_of(model)) is None:
        return state
    collectives.barrier(data_parallel.group, "save")
    state = gather_state(state, accelerator.is_local_main_process)
    return state if accelerator.is_local_main_process else type(state)()


def _whole_state(optimizer: Any, keep: bool) -> contextlib.AbstractContextManager[None]:
    """Collective. Inside, the optimizer's `state_dict` gives whole tensors, and is local."""
    state = gather_state(optimizer.state_dict(), keep)
    return replaced(optimizer, "state_dict", lambda: state)


def _save_state(original: _Method, accelerator: Any, *arguments: Any, **named: Any) -> Any:
    data_parallel = next(filter(None, map(data_parallel_of, accelerator._models)), None)
    if data_parallel is None:
        return original(accelerator, *arguments, **named)
    collectives.barrier(data_parallel.group, "save")
    with while_others_wait(data_parallel.group), contextlib.ExitStack() as stack:
        for optimizer in accelerator._optimizers:
            stack.enter_context(_whole_state(optimizer, accelerator.is_local_main_process))
        return original(accelerator, *arguments, **named)


def _own_state(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """safetensors' loader looks for tied weights by address, which a DTensor does not have."""
    state = {name: local_part(value) for name, value in model.state_dict().items()}
    return replaced(model, "state_dict", lambda: state)


def _load_state(original: _Method, accelerator: Any, *arguments: Any, **named: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for model in filter(data_parallel_of, accelerator._models):
            stack.enter_context(_own_state(model))
            named.setdefault("map_location", "cpu")  # the files hold all ranks' experts
        return original(accelerator, *arguments, **named)


def _load_optimizer_state(original: _Method, optimizer: Any, state_dict: dict[str, Any]) -> Any:
    """Cuts the state before torch moves it to the device."""
    return original(optimizer, shard_saved_optimizer_state(optimizer, state_dict))


def _save_model(
    original: _Method, trainer: Any, output_dir: str | None = None, _internal_call: bool = False
) -> None:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if (data_parallel := data_parallel_of(trainer.model)) is None:
        original(trainer, output_dir, _internal_call)
        return
    state = gather_model(model, data_parallel.group, trainer.args.should_save)
    with while_others_wait(data_parallel.group), contextlib.ExitStack() as stack:
        save = functools.partial(trainer._save, state_dict=state)
        stack.enter_context(replaced(trainer, "_save", save))
        # Trainer resumes by `load_state_dict`, which needs the model's own names for the experts.
        if _internal_call and hasattr(model, "save_pretrained") and not saves_adapters(model):
            as_named = functools.partial(model.save_pretrained, save_original_format=False)
            stack.enter_context(replaced(model, "save_pretrained", as_named))
        original(trainer, output_dir, _internal_call)


def _save_optimizer(original: _Method, trainer: Any, output_dir: str) -> None:
    if (data_parallel := data_parallel_of(trainer.model)) is None:
        original(trainer, output_dir)
        return
    whole = _whole_state(trainer.optimizer, trainer.args.should_save)
    with while_others_wait(data_parallel.group), whole:
        original(trainer, output_dir)


def _load_optimizer(original: _Method, trainer: Any, checkpoint: str | None) -> None:
    """Trainer would load all ranks' state onto each GPU."""
    paths = [Path(checkpoint or "", name) for name in ("optimizer.pt", "scheduler.pt")]
    if not (checkpoint and data_parallel_of(trainer.model) and all(map(Path.is_file, paths))):
        original(trainer, checkpoint)
        return
    trainer.optimizer.load_state_dict(torch.load(paths[0], "cpu", weights_only=True, mmap=True))
    trainer.lr_scheduler.load_state_dict(torch.load(paths[1], weights_only=True))


def _clip(original: _Method, trainer: Any, model: nn.Module, max_norm: float) -> Any:
    """Where DTensors and plain tensors mix, Trainer would clip fp16's gradients while scaled."""
    if data_parallel_of(model) is None:
        return original(trainer, model, max_norm)
    trainer.accelerator.unscale_gradients()
    return nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def _check_loaded(original: _Method, trainer: Any, result: Any) -> None:
    """Trainer only warns of weights that a checkpoint has under other names."""
    if data_parallel_of(trainer.model) is not None and result.unexpected_keys:
        for name in set(result.missing_keys) & set(expert_parameters(trainer.model)):
            raise ArgumentError(
                f"the checkpoint has no {name}, but {result.unexpected_keys[0]}; load its weights "
                "with epflow.from_pretrained, and start a new run"
            )
    original(trainer, result)


def _patch_trainer() -> None:
    """Importing it takes seconds, so that is left to its users."""
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer is not None:
        patch_class(trainer, "save_model", _save_model)
        patch_class(trainer, "_save_optimizer_and_scheduler", _save_optimizer)
        patch_class(trainer, "_load_optimizer_and_scheduler", _load_optimizer)
        patch_class(trainer, "_issue_warnings_after_load", _check_loaded)
        if hasattr(trainer, "_mixed_mesh_grad_norm"):  # without it, accelerate clips rightly
            patch_class(trainer, "_mixed_mesh_grad_norm", _clip)


def _create(original: _Method, *arguments: Any, **named: Any) -> None:
    """Each Trainer creates an accelerator before it trains or saves."""
    _patch_trainer()
    original(*arguments, **named)


def patch_trainers(on_mesh: bool) -> None:
    if importlib.util.find_spec("accelerate") is None:
        return
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    patch_class(Accelerator, "prepare", _prepare)
    patch_class(Accelerator, "prepare_model", _prepare_model)
    patch_class(Accelerator, "clip_grad_norm_", _clip_grad_norm)
    if on_mesh:
        patch_class(Accelerator, "__init__", _create)
        patch_class(Accelerator, "get_state_dict", _get_state_dict)
        patch_class(Accelerator, "save_state", _save_state)
        patch_class(Accelerator, "load_state", _load_state)
        patch_class(AcceleratedOptimizer, "load_state_dict", _load_optimizer_state)
        _patch_trainer()
