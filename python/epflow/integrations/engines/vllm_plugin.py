"""Where epflow hooks into vLLM."""

import os
from importlib import import_module

from .plugin import Change, Plugin, find, find_call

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


def _declare_setting() -> Change:
    """vLLM sends its own variables to Ray's workers, and keys compiled graphs on them.

    Ranks that differed in the setting would move experts by different plans, and a cached graph
    has the padding and the reductions of the layers that it was traced with.
    """
    variables = find("vllm.envs:environment_variables", dict)
    return lambda: variables.update({PLUGIN.setting: lambda: os.environ.get(PLUGIN.setting)})


PLUGIN = Plugin(
    "vllm", "0.35", {"planner": _planner, "hidden_sizes": _hidden_sizes}, _declare_setting
)
