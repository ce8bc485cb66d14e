"""Inference through `epf_layer`: when it is taken, and that ranks may differ in that."""

import contextlib
import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import CompileConfig, StaticCache

import epflow
from epflow import _native, errors
from exchange_cases import HIDDEN, make_group, whole_calls
from mesh_cases import mesh_of
from quantized_models import write_checkpoints
from reference_models import build

REGIMES = {"latency": {"low_latency": True}, "fixed": {"capacity": 64}}
RULE = {"score": "sigmoid", "groups": 2, "renormalize": True, "scale": 2.5}


def group_on(peers, device, **changes):
    return make_group(peers, device, dtype=torch.bfloat16, **changes)


def layer_on(group, **options):
    torch.manual_seed(0)
    return epflow.MoE(group, 24, **options).eval()


def tokens_for(group, count=None, seed=0):
    generator = torch.Generator().manual_seed(10 * seed + group.rank)
    count = 5 - 2 * group.rank if count is None else count
    return torch.randn(count, HIDDEN, generator=generator).to(group.device, group.dtype)


def assert_close(found, wanted):
    assert found.shape == wanted.shape and found.dtype == wanted.dtype
    assert (found.float() - wanted.float()).norm() <= 0.02 * wanted.float().norm()


def assert_takes_it(layer, x, takes=True, **keywords):
    """With gradients, the layer makes its steps one by one, with torch's products."""
    wanted = layer(x, **keywords)
    with whole_calls() as calls, torch.no_grad():
        found = layer(x, **keywords)
    assert calls.call_count == takes
    if keywords.get("return_routing"):
        (found, ours), (wanted, theirs) = found, wanted
        torch.testing.assert_close(vars(ours), vars(theirs))
    assert_close(found, wanted)


def options_of_a_layer(peers, device, regime):
    with group_on(peers, device, identity_experts=2, arena_bytes=1 << 20) as group:
        x = tokens_for(group)
        torch.manual_seed(0)
        shared = nn.Linear(HIDDEN, HIDDEN, device=device, dtype=group.dtype)
        scale = torch.linspace(0.5, 2, 12, device=device)
        layer = layer_on(group, shared=shared, bias=True, expert_scale=scale, **RULE, **regime)
        layer.bias.copy_(scale.flip(0))
        assert_takes_it(layer, x)
        assert_takes_it(layer, x[None, : 2 * group.rank])
        assert_takes_it(layer, x.T.contiguous().T)
        assert_takes_it(layer, x, return_routing=True, mask=x[:, 0] > 0)
        repeated = torch.tensor([[1, 1, 1], [9, -1, 11]], device=device)
        assert_takes_it(layer, x[:2], ids=repeated)
        layer.gating["scale"] = 7
        assert_takes_it(layer, x)
        layer.capacity_factor = 0.5
        assert_takes_it(layer, x, return_routing=True)
        assert_takes_it(layer, x)
        group.synchronize()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("regime", REGIMES)
def test_it_gives_what_the_steps_give(on_ranks, device, ranks, regime):
    on_ranks(ranks, options_of_a_layer, device, REGIMES[regime])


def without_a_capacity(peers, device):
    with group_on(peers, device) as group:
        assert_takes_it(layer_on(group), tokens_for(group), takes=group.ranks == 1)
        assert _native.shares_gpu(group._native) == (device.type == "cuda" and group.ranks > 1)
    with group_on(peers, device, experts=1, topk=1) as group:
        assert_takes_it(layer_on(group, low_latency=True), tokens_for(group, 2))


@pytest.mark.parametrize("ranks", [1, 2])
def test_exact_sizes_and_a_rank_without_experts(on_ranks, device, ranks):
    on_ranks(ranks, without_a_capacity, device)


@pytest.mark.nccl
@pytest.mark.parametrize("experts", [10, 9])
def test_under_a_mesh_it_needs_every_slot_in_use(on_ranks, device, experts):
    on_ranks(2, under_a_mesh, device, experts)


def under_a_mesh(peers, device, experts):
    with group_on(mesh_of(peers, device), device, experts=experts) as group:
        assert_takes_it(layer_on(group, low_latency=True), tokens_for(group), experts == 10)


def test_a_group_s_sms_do_not_hold_back_the_experts(device):
    with group_on(None, device, sms=4) as group:
        assert_takes_it(layer_on(group), tokens_for(group), takes=False)


def test_it_follows_changes_to_the_layer(device):
    with group_on(None, device) as group:
        layer, x = layer_on(group), tokens_for(group)
        experts = layer.experts
        assert_takes_it(layer, x)
        experts.down_proj = nn.Parameter(experts.down_proj.flip(0))
        assert_takes_it(layer, x)
        experts.gate_up_proj.data = experts.gate_up_proj.data * 2
        assert_takes_it(layer, x)
        experts.activation = nn.GELU("tanh")
        assert_takes_it(layer, x)
        assert_takes_it(copy.deepcopy(layer).half(), x.half())
        with experts.register_forward_hook(lambda module, given, output: 2 * output):
            assert_takes_it(layer, x, takes=False)
        with mock.patch.object(experts, "forward", lambda rows, offsets: rows):
            assert_takes_it(layer, x, takes=False)
        with mock.patch.object(type(experts), "forward", lambda self, rows, offsets: rows):
            assert_takes_it(layer, x, takes=False)
        assert_takes_it(layer.train(), x, takes=False)


@pytest.mark.parametrize("step", ["dispatch", "combine"])
def test_a_group_s_own_steps_are_called(device, step):
    method = getattr(epflow.Group, step)

    def doubled(group, rows, *arguments, **keywords):
        return method(group, 2 * rows, *arguments, **keywords)

    with group_on(None, device) as group:
        layer, x = layer_on(group), tokens_for(group)
        for owner, name, value in (
            (group, step, functools.partial(doubled, group)),
            (epflow.Group, step, doubled),
        ):
            with mock.patch.object(owner, name, value):
                assert_takes_it(layer, x, takes=False)
        assert_takes_it(layer, x)
        group.__class__ = type("Doubling", (epflow.Group,), {step: doubled})
        assert_takes_it(layer, x, takes=False)


@pytest.mark.parametrize("training", [False, True])
def test_experts_on_the_meta_device_are_refused(device, training):
    with group_on(None, device) as group:
        layer = layer_on(group).train(training)
        layer.experts.to("meta")
        with pytest.raises(errors.ArgumentError, match="weight is on meta"):
            layer(tokens_for(group))


def test_a_gradient_to_any_input_keeps_the_steps(device):
    with group_on(None, device) as group:
        shared = nn.Linear(HIDDEN, HIDDEN, device=device, dtype=group.dtype)
        scale = torch.ones(10, device=device)
        layer, x = layer_on(group, shared=shared, expert_scale=scale), tokens_for(group)
        layer.requires_grad_(False)
        with whole_calls() as calls:
            assert not layer(x).requires_grad and calls.call_count == 1
        for tensor in (x, scale, *layer.parameters()):
            tensor.requires_grad_()
            assert torch.autograd.grad(layer(x).sum(), tensor)[0].any()
            tensor.requires_grad_(False)


def forward_of(layer, way):
    """`way` is "whole" or "steps", and then perhaps "compiled"."""
    forward = layer
    if "compiled" in way:
        forward = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=False)
    return torch.set_grad_enabled("steps" in way)(forward)


def mixed_ranks(peers, device, regime):
    torch.compiler.reset()
    with group_on(peers, device) as group:
        layer, x = layer_on(group, **regime), tokens_for(group)
        wanted = layer(x)
        ways = ["whole", "steps", "whole compiled", "steps compiled"]
        for pair in itertools.product(ways[:2], ways):
            way = pair[group.rank]
            forward = forward_of(layer, way)
            with whole_calls() as calls:
                assert_close(forward(x), wanted)
            assert calls.called == ("whole" in way)
            with pytest.raises(errors.PeerError if group.rank else errors.ArgumentError):
                forward(x if group.rank else x[:, 1:])
                group.synchronize()
            # On CUDA combine may raise dispatch's error before its own kernel has met the refusal.
            with contextlib.suppress(*[errors.PeerError] * (device != "cpu")):
                group.synchronize()
            assert_close(forward(x), wanted)
            group.synchronize()


@pytest.mark.parametrize("regime", REGIMES)
def test_ranks_may_take_different_ways_and_stay_in_step(on_ranks, device, regime):
    on_ranks(2, mixed_ranks, device, REGIMES[regime])


def failures(peers, regime):
    with group_on(peers, "cpu") as group:
        layer, x = layer_on(group, **regime), tokens_for(group)
        wanted = layer(x)
        for pair in itertools.product(["whole", "steps"], repeat=2):
            forward = forward_of(layer, pair[group.rank])
            for name, value, error in [
                ("capacity", 1, errors.CapacityError),
                ("gating", {"score": "none"}, errors.ArgumentError),
            ]:
                kept = getattr(layer, name)
                setattr(layer, name, kept if group.rank else value)
                with pytest.raises((errors.PeerError, error) if group.rank else error):
                    forward(x)
                setattr(layer, name, kept)
                assert_close(forward(x), wanted)
        other = layer_on(group, **regime)
        with pytest.raises(errors.MismatchError), torch.no_grad():
            (other if group.rank else layer)(x)


@pytest.mark.parametrize("regime", REGIMES)
def test_one_rank_s_failure_reaches_both_ways(on_ranks, regime):
    on_ranks(2, failures, REGIMES[regime])


def rebalanced(peers, device, compiles):
    torch.compiler.reset()
    with group_on(peers, device) as group:
        options = {"spare_slots": 2, "window": 2, "interval": 2}
        layer, x = layer_on(group, low_latency=True, rebalance=options), tokens_for(group)
        wanted = layer_on(group, low_latency=True)(x)
        forward = forward_of(layer, "whole compiled" if compiles else "whole")
        with whole_calls() as calls:
            for _ in range(8):
                assert_close(forward(x), wanted)
        group.synchronize()
        assert calls.call_count == epflow.rebalancer_of(layer).state().reported_steps == 8


@pytest.mark.parametrize("compiles", [False, True])
def test_it_carries_the_rebalancer_s_reports(on_ranks, device, compiles):
    on_ranks(2, rebalanced, device, compiles)


def test_inductor_keeps_calls_in_order_and_unused_ones(device):
    torch.compiler.reset()
    with group_on(None, device) as group:
        layers, x = [layer_on(group) for _ in range(3)], tokens_for(group)

        def run(x):
            first, _, last = layers[0](x), layers[1](x[:1]), layers[2](x[:3])
            return last.sum() * first

        with torch.no_grad(), whole_calls() as calls:
            assert_close(torch.compile(run, fullgraph=True)(x), run(x))
        assert [len(call.args[1]) for call in calls.call_args_list] == [5, 1, 3] * 2


@pytest.mark.parametrize("low_latency", [False, True])
@torch.no_grad()
def test_a_cuda_graph_keeps_its_workspace(cuda, low_latency):
    with group_on(None, cuda, arena_bytes=1 << 20) as group:
        layer, x = layer_on(group, low_latency=low_latency), tokens_for(group)
        layer(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), whole_calls() as calls:
            found = layer(layer(x))
        assert calls.call_count == 2
        for seed in (1, 2):
            layer(tokens_for(group, 20))
            x.copy_(tokens_for(group, seed=seed))
            graph.replay()
            assert torch.equal(found, layer(layer(x)))
        group.synchronize()


# ---- transformers ----


@contextlib.contextmanager
def no_host_wait(device):
    measures = mock.patch.object(_native, "measure", side_effect=AssertionError("it waited"))
    with measures, mock.patch.object(epflow.Group, "synchronize", side_effect=AssertionError):
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")


def one_rank_model(device):
    torch.compiler.reset()
    model = build("qwen3_moe").to(device, torch.bfloat16)
    prompt = torch.arange(8, device=device).view(2, 4)
    return epflow.parallelize(model, window_bytes=1 << 20), prompt


def test_one_rank_generates_with_one_call_a_layer(device):
    model, prompt = one_rank_model(device)
    prepares = mock.patch.object(_native, "prepare", side_effect=AssertionError("it told a count"))
    with whole_calls() as calls, prepares:
        model.generate(prompt, max_new_tokens=3, do_sample=False)
    assert calls.call_count == 3 * model.config.num_hidden_layers


def test_one_rank_s_generate_compiles_whole(device):
    model, prompt = one_rank_model(device)
    settings = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": "static"}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    # Rounding must not change the tokens, or the steps after it could not be compared.
    settings["prefix_allowed_tokens_fn"] = lambda row, ids: [len(ids)]
    wanted = torch.stack(model.generate(prompt, disable_compile=True, **settings).logits)
    mode = "reduce-overhead" if device.type == "cuda" else "default"
    config = CompileConfig(fullgraph=True, mode=mode)
    config._compile_all_devices = True
    counters = torch._dynamo.utils.counters
    counters.clear()
    found = torch.stack(model.generate(prompt, compile_config=config, **settings).logits)
    assert ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 0.05
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]


@torch.no_grad()
def test_one_rank_s_decoding_step_does_not_wait_on_the_host(device):
    model, prompt = one_rank_model(device)
    cache = StaticCache(model.config, max_cache_len=16)
    model(prompt, past_key_values=cache)
    step = torch.compile(model, fullgraph=True, backend="aot_eager")
    token = prompt[:, :1].clone()
    step(token, past_key_values=cache)
    with no_host_wait(device), whole_calls() as calls:
        step(token, past_key_values=cache)
    assert calls.call_count == model.config.num_hidden_layers


def generate_with_a_hook(peers, device):
    model = build("qwen3_moe").to(device, torch.bfloat16)
    epflow.parallelize(model, peers, window_bytes=1 << 20, timeout=60)
    prompt = torch.arange(4, device=device)[None] + peers.rank()

    def first_logits():
        settings = {"return_dict_in_generate": True, "output_logits": True}
        return model.generate(prompt, max_new_tokens=2 + peers.rank(), **settings).logits[0]

    with whole_calls() as calls:
        wanted = first_logits()
    assert calls.called
    for layer in model.model.layers if peers.rank() else ():
        layer.mlp.experts.act_fn.register_forward_hook(lambda *call: None)
    with whole_calls() as calls:
        assert (first_logits() - wanted).norm() < 0.1 * wanted.norm()
    assert calls.called == (peers.rank() == 0)


def test_ranks_of_a_model_may_take_different_ways(on_ranks, device):
    on_ranks(2, generate_with_a_hook, device)


def quantised(peers, device, folder):
    options = {"window_bytes": 1 << 22, "timeout": 60, "invariant": True, "dtype": torch.bfloat16}
    model = epflow.from_pretrained(folder / "quantized", mesh_of(peers, device), **options)
    prompt = torch.arange(6, device=device)[None, peers.rank() :]
    with torch.no_grad(), whole_calls() as calls:
        wanted = model(prompt).logits
    assert not calls.called
    model.train(peers.rank() == 1)
    with epflow.uneven_ranks(model), whole_calls() as calls:
        assert torch.equal(model(prompt).logits, wanted)
    assert calls.called


@pytest.mark.nccl
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_quantised_experts_give_the_same_bits_both_ways(on_ranks, device, tmp_path, family):
    on_ranks(2, quantised, device, write_checkpoints(tmp_path, family))
