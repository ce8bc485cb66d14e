"""The plug-in in vLLM's own classes, on the CPU in separate processes. These skip without vLLM."""

import contextlib
import logging
import os
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from engine_cases import LOADS, needs, switch_on
from epflow import _native, balance, errors
from quantized_models import random_fp8
from rank_pool import RANKS, RankPool

pytestmark = needs("vllm")


def load(peers, folder):
    switch_on("EPFLOW_VLLM", folder)
    os.environ.update(VLLM_TARGET_DEVICE="cpu", RANK=str(peers.rank()), TORCHDYNAMO_DISABLE="1")
    from vllm.platforms.cpu import CpuPlatform
    from vllm.plugins import load_general_plugins

    # It prepares the CPU's model runner, and refuses to without Triton for the CPU.
    CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
    load_general_plugins()


@pytest.fixture(scope="module")
def in_vllm(tmp_path_factory):
    pool = RankPool()

    def run(ranks, function, *arguments):
        pool.run(ranks, load, tmp_path_factory.mktemp("vllm"))
        return pool.run(ranks, function, *arguments)

    yield run
    pool.stop()


def policy(peers):
    from vllm.config import ParallelConfig
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.distributed.eplb.policy import DefaultEplbPolicy, EplbStats
    from vllm.distributed.eplb.policy_process import EplbPolicyProcess

    chosen = EplbState(ParallelConfig(), torch.device("cpu")).policy
    stats, old = EplbStats(LOADS.int(), 20, 4, 2, 4), torch.arange(20).repeat(3, 1) % 16
    ours = chosen.rebalance_experts(stats, old)
    theirs = DefaultEplbPolicy().rebalance_experts(stats, old)
    expected = balance.plan(LOADS, 20, 4, groups=4, nodes=2, previous=old)
    assert torch.equal(ours, expected.slot_to_expert) and ours.dtype == theirs.dtype
    assert expected.balance.mean() < balance.measure(LOADS, theirs, 4).balance.mean() * 1.005
    assert (ours != old).sum() < (theirs != old).sum()

    process = EplbPolicyProcess(chosen, timeout=200)  # where asynchronous rebalancing plans
    try:
        assert torch.equal(process.rebalance_experts(stats, old), ours)
    finally:
        process.close()


def test_eplb_plans_with_epflow(in_vllm):
    in_vllm(1, policy)


def declared(peers):
    from vllm import envs
    from vllm.ray.ray_env import get_env_vars_to_copy

    assert envs.compile_factors()["EPFLOW_VLLM"] == "1" and "EPFLOW_VLLM" in get_env_vars_to_copy()


def test_the_setting_reaches_workers_and_the_compile_cache(in_vllm):
    in_vllm(1, declared)


def unlisted_size(peers, hidden):
    import deep_ep
    from vllm.model_executor.layers.fused_moe import config, topk_weight_and_reduce
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ll

    stages = deepep_ll.DeepEPLLPrepareAndFinalize(deep_ep.Buffer(peers), 8, peers.size())
    assert stages.maybe_roundup_layer_hidden_size(hidden) == hidden
    torch.manual_seed(peers.rank())
    x, (weights, ids) = torch.randn(5, hidden).bfloat16(), torch.rand(5, 4).topk(2)
    plain = config.FusedMoEQuantConfig.make()
    rows, *_ = stages.prepare(x, weights, ids, 4, None, False, plain)
    factors = 2 ** (2 * peers.rank() + torch.arange(2))[:, None, None]
    y, reduce = torch.empty_like(x), topk_weight_and_reduce.TopKWeightAndReduceDelegate()
    stages.finalize(y, rows * factors, weights, ids, False, reduce)
    torch.testing.assert_close(y, (x * (weights * 2**ids).sum(1, keepdim=True)).bfloat16())


@pytest.mark.parametrize("hidden", [1152, 16384])
def test_low_latency_takes_unlisted_sizes(in_vllm, hidden):
    in_vllm(2, unlisted_size, hidden)


HIDDEN, WIDTH, EXPERTS, TOPK = 256, 512, 10, 3
LAYOUTS = {
    "data": {"data_parallel_size": 4, "enable_expert_parallel": True},
    "tensor": {"tensor_parallel_size": 4, "enable_expert_parallel": True},
    "both": {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True},
    "split_experts": {"tensor_parallel_size": 4},
}
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
}


@contextlib.contextmanager
def deployment(layout):
    from vllm import config, distributed

    parallel = config.ParallelConfig(
        distributed_executor_backend="external_launcher", **LAYOUTS[layout]
    )
    eager = config.CompilationConfig(mode=0, custom_ops=["none"])
    whole = config.VllmConfig(parallel_config=parallel, compilation_config=eager)
    with config.set_current_vllm_config(whole), torch.no_grad():
        distributed.init_distributed_environment(RANKS, dist.get_rank(), "", 0, "gloo")
        distributed.initialize_model_parallel(parallel.tensor_parallel_size)
        yield whole
        distributed.destroy_model_parallel()


def make_layer(name="layers.0", **options):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "params_dtype": torch.bfloat16}
    return FusedMoEFactory(EXPERTS, TOPK, prefix=name, **{**sizes, **options})


def load_weights(layer, fp8=False):
    """Through vLLM's loader. Gives all experts' matrices in float32."""
    torch.manual_seed(0)
    experts, matrices = layer.routed_experts, {}
    for shard in ("w1", "w3", "w2"):
        stem, shape = ("w2", (HIDDEN, WIDTH)) if shard == "w2" else ("w13", (WIDTH, HIDDEN))
        codes, scales, values = random_fp8(EXPERTS, *shape)
        stored = {"weight": codes, "weight_scale_inv": scales} if fp8 else {"weight": values}
        matrices[shard] = values if fp8 else values.bfloat16().float()
        for name, stack in stored.items():
            for expert, tensor in enumerate(stack):
                parameter = getattr(experts, f"{stem}_{name}")
                experts.weight_loader(parameter, tensor, f"{stem}_{name}", shard, expert)
    experts.quant_method.process_weights_after_loading(experts)
    return matrices


def dense(matrices, x, logits, activation="silu", limit=torch.inf):
    weights, ids = logits.softmax(-1).topk(TOPK)
    weights = torch.zeros_like(logits).scatter(1, ids, weights / weights.sum(1, keepdim=True))
    gate, up = (x.float() @ matrices[shard].mT for shard in ("w1", "w3"))
    inner = ACTIVATIONS[activation](gate.clamp(max=limit)) * up.clamp(-limit, limit)
    return torch.einsum("te,eth->th", weights, inner @ matrices["w2"].mT)


def step(whole, layer, tokens):
    """`tokens` has an entry for each data-parallel rank. Gives the inputs and the output."""
    from vllm.forward_context import set_forward_context

    rank = whole.parallel_config.data_parallel_rank
    torch.manual_seed(rank)
    x, logits = torch.randn(tokens[rank], HIDDEN).bfloat16(), torch.randn(tokens[rank], EXPERTS)
    with set_forward_context(None, whole, tokens[rank], torch.tensor(tokens)):
        return x, logits, layer(x.clone(), logits)


def assert_near(actual, expected, tolerance=0.01):
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def whole_layer(peers, layout, fp8):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    with (
        deployment(layout) as whole,
        mock.patch.object(_native, "layer", wraps=_native.layer) as spy,
    ):
        layer = make_layer(quant_config=Fp8Config(weight_block_size=[128, 128]) if fp8 else None)
        matrices = load_weights(layer, fp8)
        # Low latency, and high throughput because of one rank. Some ranks have no tokens.
        for tokens in ([5, 0, 1, 9], [300, 2, 0, 0]):
            x, logits, y = step(whole, layer, tokens[: whole.parallel_config.data_parallel_size])
            assert_near(y, dense(matrices, x, logits), 0.08 if fp8 else 0.01)
        assert spy.call_count == 2


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layer_equals_a_dense_reference(in_vllm, layout, fp8):
    in_vllm(RANKS, whole_layer, layout, fp8)


def variants(peers):
    from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode

    with deployment("data") as whole:
        for activation, limit in (("silu", 0.5), ("gelu_tanh", None)):
            layer = make_layer(activation, activation=activation, swiglu_limit=limit)
            matrices = load_weights(layer)
            x, logits, y = step(whole, layer, [3, 4, 5, 6])
            assert_near(y, dense(matrices, x, logits, activation, limit or torch.inf))

        scaling = {"routed_scaling_factor": 2.5, "routed_scale_mode": RoutedScaleMode.OUTPUT}
        layer = make_layer(shared_experts=torch.nn.Tanh(), **scaling)
        matrices = load_weights(layer)
        x, logits, y = step(whole, layer, [3, 4, 5, 6])
        assert_near(y, 2.5 * dense(matrices, x, logits) + x.tanh())


def test_activations_and_shared_experts(in_vllm):
    in_vllm(RANKS, variants)


def padding(peers, layout):
    def route(**inputs):
        weights, ids = select(**inputs)
        ids[-1] = -1
        return weights, ids

    with deployment(layout) as whole:
        layer = make_layer()
        matrices, select = load_weights(layer), layer.router.select_experts
        layer.router.select_experts = route
        x, logits, y = step(whole, layer, [4] * whole.parallel_config.data_parallel_size)
        assert_near(y[:-1], dense(matrices, x, logits)[:-1])
        assert not y[-1].any()


@pytest.mark.parametrize("layout", ["data", "tensor"])
def test_padding_reaches_no_expert(in_vllm, layout):
    in_vllm(RANKS, padding, layout)


def left_alone(peers):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    lines, handler, log = [], logging.Handler(), logging.getLogger("vllm.epflow")
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    cases = {
        "their quantization": {"quant_config": Fp8Config()},
        "their biases": {"has_bias": True},
        "their activation, gelu": {"activation": "gelu"},
        "apply to the input": {"apply_router_weight_on_input": True},
        "their dtype": {"params_dtype": torch.float32},
    }
    with deployment("data"):
        for words, options in cases.items():
            for number in range(2):
                layer = make_layer(f"{words}.{number}", **options)
                kernel = layer.routed_experts.quant_method.experts_cls
                assert "epflow" not in repr(kernel) and not layer.moe_config.use_passthrough_all2all
            (line,) = lines
            assert words in line
            lines.clear()
    log.removeHandler(handler)


def test_other_layers_are_left_to_vllm_with_one_line(in_vllm):
    in_vllm(RANKS, left_alone)


def lost_step(peers):
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    with deployment("data") as whole:
        layers = [make_layer(f"layers.{number}") for number in range(2)]
        for layer in layers:
            load_weights(layer)
        finished = mock.Mock(
            _has_fault=None, num_nans=None, model_runner_output=types.SimpleNamespace(),
            num_drafted_tokens_per_req_np=None, sampled_token_ids=torch.ones(1, 1),
            num_sampled_tokens_np=torch.ones(1).int(),
        )  # fmt: skip
        assert AsyncOutput.get_output(finished).sampled_token_ids == [[1]]
        # A replayed graph would not raise here.
        with pytest.raises(errors.MismatchError):
            step(whole, layers[peers.rank() == 0], [1] * RANKS)
        with pytest.raises(errors.MismatchError):
            AsyncOutput.get_output(finished)


def test_a_failed_step_gives_no_output(in_vllm):
    in_vllm(RANKS, lost_step)
