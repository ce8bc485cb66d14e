"""`epf_layer` as one of vLLM's experts kernels. vLLM keeps the router and the shared experts.

The weights stay as checkpoints hold them, so vLLM's EPLB and weight updates work on them in place.
"""

import threading
import weakref
import zlib
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from ..._whole_layer import Choices, run_layer
from ...activations import Activation
from ...bootstrap import Bootstrap
from ...errors import UnavailableError
from ...feed_forward import Weights
from ...group import Group

# By vLLM's names.
ACTIVATIONS = {"silu": "swiglu", "gelu_tanh": "geglu"}
# A step in which any rank has more tokens takes high throughput.
LOW_LATENCY_TOKENS = 256

_ALONE = Bootstrap(0, 1, lambda data: data)
# Layers of one shape share a group. Creating one is collective, so each lasts as long as vLLM's own
# group, and not until a rank happens to collect its layers.
_groups: "weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], Group]]" = (
    weakref.WeakKeyDictionary()
)
# vLLM may fetch one step's output on another thread while it launches the next.
_lock = threading.Lock()


def check_groups() -> None:
    with _lock:
        for groups in _groups.values():
            for group in groups.values():
                group.check()


def _group_for(config: Any, exchanges: bool) -> Group:
    options = {
        "experts": config.num_experts if exchanges else config.num_local_experts,
        "topk": config.experts_per_token,
        "hidden": config.hidden_dim,
        "dtype": config.in_dtype,
        "device": config.device,
        "max_tokens": min(config.max_num_tokens, LOW_LATENCY_TOKENS),
    }
    owner, key = get_ep_group(), (exchanges, *options.values())
    with _lock:
        groups = _groups.setdefault(owner, {})
        if key not in groups:
            groups[key] = Group(owner.cpu_group if exchanges else _ALONE, **options)
        return groups[key]


class EpflowExperts(modular_kernel.FusedMoEExpertsModular):
    """With `passthrough` it also dispatches and combines. Otherwise vLLM has brought every token to
    this rank and sums the ranks' outputs, so the group has this rank alone."""

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self._exchanges: bool = moe_config.use_passthrough_all2all
        self._group = _group_for(moe_config, self._exchanges)
        kind = ACTIVATIONS[moe_config.activation.value]
        # vLLM clamps only SiLU.
        limit = self.activation_config.clamp_limit if kind == "swiglu" else None
        self._activation = Activation(kind, limit=limit or 0.0)
        self._tag = 0

    def process_weights_after_loading(self, layer: Any) -> None:
        self._tag = zlib.crc32(layer.layer_name.encode())

    def apply(
        self, output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor,
        topk_ids: Tensor, activation: Any, global_num_experts: int, expert_map: Tensor | None,
        a1q_scale: Tensor | None, a2_scale: Tensor | None, workspace13: Tensor, workspace2: Tensor,
        expert_tokens_meta: Any, apply_router_weight_on_input: bool,
    ) -> None:  # fmt: skip
        if self.post_gemm2_hook is not None:
            raise UnavailableError(
                "this model needs each expert's result before the sum, which epflow's layer does "
                "not give; leave `layer` out of EPFLOW_VLLM"
            )
        group = self._group
        if self._exchanges:
            # The same on all ranks, also in a graph: vLLM pads them to one size before a replay.
            most_tokens = max(get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank())
        else:
            most_tokens = len(hidden_states)
            if expert_map is not None:
                topk_ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        # The most that can arrive, since a router chooses no expert twice.
        capacity = group.ranks * most_tokens * min(group.topk, group.local_experts)
        with _lock:
            run_layer(
                group, hidden_states, Choices(None, topk_ids, topk_weights.float()),
                Weights(w1, w2, self.w1_scale, self.w2_scale), self._activation, None, None,
                most_tokens <= group.max_tokens, max(capacity, 1), self._tag, out=output,
            )  # fmt: skip

    def workspace_shapes(
        self, tokens: int, outputs: int, hidden: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _not_asked(*_: Any) -> bool:
        """vLLM asks these only of the kernels on its own lists. vllm_layers.py decides for this."""
        return False

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _not_asked
    _supports_activation = _supports_parallel_config = _not_asked
