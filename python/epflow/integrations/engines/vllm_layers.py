"""Decides which of vLLM's MoE layers run on epflow, as each is built."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerBlockOnlineMoEMethod
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.async_utils import AsyncOutput, AsyncPoolingOutput

from .vllm_experts import ACTIVATIONS, EpflowExperts, check_groups

_FP8_BLOCK = 128
_PLAIN_MULTIPLE = 8
_MOST_CHOICES = 32


def install(log: logging.Logger) -> None:
    choose, log_once = RoutedExperts._get_quant_method, functools.cache(log.info)

    @functools.wraps(choose)
    def get_quant_method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        method = choose(layer, prefix, quant_config, moe_config)
        if reason := _against_layer(layer, method) or _against_deployment(moe_config):
            log_once(f"epflow leaves MoE layers to vLLM, because of {reason}")
        else:
            _take(method, moe_config)
            log_once(f"epflow runs the MoE layers of {type(method).__name__}")
        return method

    RoutedExperts._get_quant_method = get_quant_method
    for output in (AsyncOutput, AsyncPoolingOutput):
        output.get_output = _then_check(output.get_output)


def _then_check(get_output: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A replayed graph runs no Python, so its time-out would pass for an output of zeros."""

    @functools.wraps(get_output)
    def checked(self: Any) -> Any:
        output = get_output(self)
        check_groups()
        return output

    return checked


def _take(method: Any, config: Any) -> None:
    method.experts_cls = EpflowExperts
    # The back end decides how vLLM rearranges the weights, and for Triton it leaves them alone.
    if type(method) is UnquantizedFusedMoEMethod:
        method.unquantized_backend = UnquantizedMoeBackend.TRITON
    else:
        method.fp8_backend = Fp8MoeBackend.TRITON
    # Each layer has its own copy of this, so the others keep vLLM's exchange.
    if config.moe_parallel_config.use_all2all_kernels:
        config.moe_parallel_config.all2all_backend = "passthrough"


def _size_multiple(method: Any) -> int | None:
    """None for the formats that epflow lacks. A subclass may store its weights in any way."""
    if type(method) is UnquantizedFusedMoEMethod:
        return _PLAIN_MULTIPLE
    if type(method) is Fp8MoEMethod:
        return _FP8_BLOCK if tuple(method.moe_block_shape or ()) == (_FP8_BLOCK,) * 2 else None
    return _FP8_BLOCK if type(method) is Fp8PerBlockOnlineMoEMethod else None


def _first_that_holds(reasons: dict[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _against_layer(layer: Any, method: Any) -> str | None:
    config, multiple = layer.moe_config, _size_multiple(method)
    if multiple is None:
        return f"their quantization, {type(method).__name__}, which is not FP8 in blocks of 128"
    hidden, width = config.hidden_dim, config.intermediate_size_per_partition
    dtype, activation = config.in_dtype, config.activation.value
    return _first_that_holds({
        "the model's own classes for them": (
            type(layer) is not RoutedExperts or type(config) is not FusedMoEConfig
        ),
        f"their dtype, {dtype}": (
            dtype not in (torch.bfloat16, torch.float16) or layer.params_dtype != dtype
        ),
        f"their sizes, {hidden} and {width}, which must be multiples of {multiple}": (
            hidden % multiple or width % multiple
        ),
        f"their activation, {activation}": (
            activation not in ACTIVATIONS
            or layer.swiglu_alpha not in (None, 1)
            or layer.swiglu_beta not in (None, 0)
        ),
        "their biases": config.has_bias,
        "router weights that apply to the input": layer.apply_router_weight_on_input,
        "shared experts among the routed ones": layer.expert_map_manager.num_fused_shared_experts,
        f"a top-k above {_MOST_CHOICES}": config.experts_per_token > _MOST_CHOICES,
        "a rank without experts": config.num_experts < config.ep_size,
    })  # fmt: skip


def _against_deployment(config: Any) -> str | None:
    """Every reason holds on all ranks or on none."""
    whole = get_current_vllm_config()
    parallel, exchanges = whole.parallel_config, config.moe_parallel_config.use_all2all_kernels
    return _first_that_holds({
        f"the platform, {current_platform.device_name}": (
            not (current_platform.is_cuda() or current_platform.is_cpu())
        ),
        # Only on a GPU is the layer an operator that the compiler does not look into.
        "compilation on the CPU": current_platform.is_cpu() and whole.compilation_config.mode,
        f"--moe-backend {config.moe_backend}": config.moe_backend != "auto",
        f"--all2all-backend {parallel.all2all_backend}": (
            parallel.all2all_backend != "allgather_reducescatter"
        ),
        "LoRA": config.is_lora_enabled,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "micro-batches": parallel.use_ubatching,
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "fault tolerance": parallel.enable_fault_tolerance,
        "prefill context parallelism": config.pcp_size > 1,
        # Only the last stage has an output at which to report a time-out.
        "pipeline parallelism": exchanges and parallel.pipeline_parallel_size > 1,
        "a layout that the model chose for itself": exchanges and (
            config.ep_size != get_ep_group().world_size or parallel.data_parallel_size == 1
        ),
    })  # fmt: skip
