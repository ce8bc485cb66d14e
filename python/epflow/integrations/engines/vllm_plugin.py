"""Where epflow hooks into vLLM."""

import os
from importlib import import_module

from .plugin import Change, Plugin, find, find_call, release_of

_POLICY = "vllm.distributed.eplb.policy"
_MOE = "vllm.model_executor.layers.fused_moe"
# vLLM's FP8 dispatch and batched experts take whole blocks of 128 channels.
_HIDDEN_SIZES = range(128, 65536 + 1, 128)


def _planner() -> Change:
    policies = find(f"{_POLICY}:EPLB_POLICIES", dict)
    find_call(
        f"{_POLICY}:AbstractEplbPolicy.rebalance_experts", "self stats old_global_expert_indices"
    )
    find_call(
        f"{_POLICY}:EplbStats",
        "global_expert_load_window num_replicas num_groups num_nodes num_gpus",
    )
    from .vllm_policy import EpflowPolicy

    # vLLM's configuration refuses any other name.
    return lambda: policies.update(default=EpflowPolicy)


def _hidden_sizes() -> Change | None:
    """DeepEP's own kernels exist only for the sizes that vLLM lists."""
    if not _is_deep_ep_ours():
        return None
    owner = f"{_MOE}.prepare_finalize.deepep_ll:DeepEPLLPrepareAndFinalize"
    sizes: list[int] = find(f"{owner}.SUPPORTED_HIDDEN_SIZES", list)

    def change() -> None:
        sizes[:] = sorted({*sizes, *_HIDDEN_SIZES})

    return change


def _is_deep_ep_ours() -> bool:
    """Asks as vLLM does, which survives a DeepEP that cannot be imported."""
    if not find_call("vllm.utils.import_utils:has_deep_ep", "")():
        return False
    return bool(import_module("deep_ep").Buffer.__module__.startswith("epflow."))


def _layer() -> Change | None:
    """It relies on much that no signature shows, so it takes only the release that was tried."""
    if release_of(PLUGIN.version) != release_of(PLUGIN.tried):
        PLUGIN.log.warning("epflow runs MoE layers only in vllm %s, and leaves them", PLUGIN.tried)
        return None
    find_call(
        f"{_MOE}.routed_experts:RoutedExperts._get_quant_method",
        "self prefix quant_config moe_config",
    )
    find_call(
        f"{_MOE}.modular_kernel:FusedMoEExpertsModular.apply",
        "self output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts "
        "expert_map a1q_scale a2_scale workspace13 workspace2 expert_tokens_meta "
        "apply_router_weight_on_input",
    )
    find(f"{_MOE}.config:FusedMoEConfig.use_passthrough_all2all")
    for output in ("AsyncOutput", "AsyncPoolingOutput"):
        find_call(f"vllm.v1.worker.gpu.async_utils:{output}.get_output", "self")
    install = find(f"{__package__}.vllm_layers:install")  # which imports the rest
    return lambda: install(PLUGIN.log)


def _declare_setting() -> Change:
    """vLLM sends its own variables to Ray's workers, and keys compiled graphs on them.

    Ranks that differed in the setting would move experts by different plans, and a cached graph
    has the padding and the reductions of the layers that it was traced with.
    """
    variables = find("vllm.envs:environment_variables", dict)
    return lambda: variables.update({PLUGIN.setting: lambda: os.environ.get(PLUGIN.setting)})


_PARTS = {"planner": _planner, "hidden_sizes": _hidden_sizes, "layer": _layer}
PLUGIN = Plugin("vllm", "0.35", _PARTS, _declare_setting)
