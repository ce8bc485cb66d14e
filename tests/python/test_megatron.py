"""Megatron-Core's MoELayer on the DeepEP interface, against its own all-to-all dispatcher.

These skip without megatron-core, which .ci/run installs.
"""

import contextlib
import importlib.util
import sys
import typing
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from engine_cases import needs
from engine_ranks import engine_fixtures
from rank_pool import RANKS

pytestmark = needs("megatron")
HIDDEN = 64


def let_megatron_run_on_the_cpu():
    """It names CUDA's device and streams, and gives NumPy's integers to a collective."""
    zeros, all_to_all = torch.zeros, dist.all_to_all_single

    def with_plain_sizes(out, given, output_split_sizes=None, input_split_sizes=None, **options):
        sizes = [
            each if each is None else [*map(int, each)]
            for each in (output_split_sizes, input_split_sizes)
        ]
        return all_to_all(out, given, *sizes, **options)

    dist.all_to_all_single = with_plain_sizes
    torch.zeros = lambda *sizes, device=None, **options: zeros(*sizes, **options)
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.record_stream = lambda *_: None
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.current_stream = mock.MagicMock
    torch.cuda.stream = contextlib.nullcontext


def load(peers, device):
    if not hasattr(typing, "override"):  # all that these layers need of Python 3.12
        typing.override = lambda method: method
    if not importlib.util.find_spec("triton"):
        # Only kernels that these layers never launch need it. torch must not take it for real.
        importlib.import_module("torch._dynamo")
        triton = mock.MagicMock(__version__="3.0.0")
        sys.modules.update(dict.fromkeys(("triton", "triton.language"), triton))
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

    if device.type == "cpu":
        let_megatron_run_on_the_cpu()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)
    if device.type == "cuda":
        model_parallel_cuda_manual_seed(1)


engine_pools, in_megatron = engine_fixtures(RANKS, load, "nccl")


def output_and_gradients(device, dtype, idle_ranks, **options):
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer.transformer_config import TransformerConfig

    defaults = {
        "num_layers": 1, "hidden_size": HIDDEN, "num_attention_heads": 4, "num_moe_experts": 8,
        "moe_router_topk": 3, "moe_ffn_hidden_size": 32, "expert_model_parallel_size": RANKS,
        "add_bias_linear": False, "gated_linear_unit": True, "moe_router_dtype": "fp32",
        "activation_func": torch.nn.functional.silu, "use_cpu_initialization": True,
        "params_dtype": dtype, "bf16": dtype == torch.bfloat16, "moe_aux_loss_coeff": 0.0,
        "gradient_accumulation_fusion": False,
    }  # fmt: skip
    torch.manual_seed(1)
    config = TransformerConfig(**{**defaults, **options})
    layer = get_moe_module_spec(False, 8, False)(config=config, layer_number=1).to(device)
    torch.manual_seed(2 + dist.get_rank())
    for parameter in layer.experts.parameters():
        parameter.data.copy_(torch.randn(parameter.shape) * 0.2)
    x = torch.randn(24, 1, HIDDEN).to(device, dtype)
    if idle_ranks:
        x = x.abs()
        layer.router.weight.data[:3] += 0.05
    y, _ = layer(x.requires_grad_())
    y.backward(torch.randn(y.shape).to(y))
    parameters = layer.parameters()
    return [y, x.grad, *(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)]


def equals_all_to_all(peers, device, backend):
    from megatron.core.transformer.moe import fused_a2a

    cases = [
        {}, {"dtype": torch.float32}, {"idle_ranks": True}, {"moe_expert_capacity_factor": 0.6},
    ]  # fmt: skip
    if backend == "hybridep":  # which then takes its sizes from the host
        cases.append({"moe_expert_capacity_factor": 0.6, "moe_pad_expert_input_to_capacity": True})
    for case in cases:
        case = {"device": device, "dtype": torch.bfloat16, "idle_ranks": False, **case}
        expected = output_and_gradients(moe_token_dispatcher_type="alltoall", **case)
        actual = output_and_gradients(
            moe_token_dispatcher_type="flex", moe_flex_dispatcher_backend=backend, **case
        )
        assert all(each.norm() > 0 for each in expected[:3])
        tolerance = 2e-2 if case["dtype"] == torch.bfloat16 else 1e-5
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm(), case
    name = {"deepep": "_buffer", "deepepv2": "_elastic_buffer", "hybridep": "_hybrid_ep_buffer"}
    assert getattr(fused_a2a, name[backend]).runtime.groups


@pytest.mark.parametrize("backend", ["deepep", "deepepv2", "hybridep"])
def test_the_layer_equals_its_all_to_all_dispatcher(in_megatron, backend):
    in_megatron(equals_all_to_all, backend)
