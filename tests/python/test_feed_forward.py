"""The library's experts as an operator, and when layers with plain weights use it."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

import epflow
from epflow import _native
from epflow.activations import Activation
from epflow.errors import ArgumentError, UnavailableError
from epflow.feed_forward import Weights, feed_forward
from epflow.integrations.gates import recognise_gate
from family_models import build
from quantized_models import random_fp8, random_mxfp4

HIDDEN, WIDTH, OFFSETS = 256, 128, [0, 3, 3, 10]
SWIGLU, GPT_OSS = Activation("swiglu"), Activation("swiglu", 1.702, 0.7, 1.0, True)


def stack_of(form, activation, device, dtype=torch.bfloat16):
    """The weights, and their values in float32."""
    torch.manual_seed(0)
    shapes = (3, WIDTH * (1 if activation.kind == "relu2" else 2), HIDDEN), (3, HIDDEN, WIDTH)
    if form == "plain":
        codes, scales = [(torch.randn(each) / 16).to(dtype) for each in shapes], [None, None]
        values = [each.float() for each in codes]
    else:
        draw = random_fp8 if form == "fp8" else random_mxfp4
        codes, scales, values = zip(*(draw(*each) for each in shapes), strict=True)
    biases = [torch.randn(each[:2]).to(dtype) if activation.up_offset else None for each in shapes]
    tensors = (*(each.flatten(2) for each in codes), *scales, *biases)
    weights = Weights(*(each if each is None else each.to(device) for each in tensors))
    return weights, (*values, *(torch.zeros(3, 1) if b is None else b.float() for b in biases))


def rows_of(device, dtype=torch.bfloat16):
    offsets = torch.tensor(OFFSETS, dtype=torch.int32, device=device)
    return torch.randn(12, HIDDEN).to(device, dtype), offsets


@contextlib.contextmanager
def native_calls():
    """Counts the calls that reach the library's experts, alone or in a whole layer."""
    spy = mock.Mock(side_effect=lambda function, *arguments: function(*arguments))
    names = ("feed_forward", "layer")
    with mock.patch.multiple(
        _native, **{name: functools.partial(spy, getattr(_native, name)) for name in names}
    ):
        yield spy


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("form", "activation"),
    [
        *(("plain", each) for each in (SWIGLU, GPT_OSS, Activation("geglu"), Activation("relu2"))),
        ("fp8", SWIGLU),
        ("mxfp4", GPT_OSS),
    ],
)
def test_each_format_matches_float32(device, form, activation, dtype):
    weights, (first, second, first_bias, second_bias) = stack_of(form, activation, device, dtype)
    rows, offsets = rows_of(device, dtype)
    found = feed_forward(rows, offsets, weights, activation, True).float().cpu()
    for e, part in ((0, slice(0, 3)), (2, slice(3, 10))):
        inner = activation.apply(rows[part].float().cpu() @ first[e].T + first_bias[e])
        wanted = inner @ second[e].T + second_bias[e]
        assert (found[part] - wanted).norm() / wanted.norm() < (0.07 if form == "fp8" else 0.01)


def test_no_rows_and_no_experts(device):
    (weights, _), (rows, offsets) = stack_of("fp8", SWIGLU, device), rows_of(device)
    assert feed_forward(rows[:0], offsets * 0, weights, SWIGLU, False).shape == (0, HIDDEN)
    none = Weights(*(each[:0] for each in weights[:4]))
    assert feed_forward(rows, offsets[:1], none, SWIGLU, False).shape == rows.shape


def test_arrays_that_do_not_fit_are_refused(device):
    (weights, _), (rows, offsets) = stack_of("fp8", SWIGLU, device), rows_of(device)
    for change, error, message in [
        ({"down_scales": None}, TypeError, "down_scales must be a dense tensor"),
        ({"down_scales": weights.down_scales.half()}, TypeError, "down_scales has dtype"),
        ({"down_scales": weights.down_scales[:2]}, ArgumentError, "down_scales has shape"),
        ({"gate_up": weights.gate_up[:, :WIDTH]}, ArgumentError, "gate_up has shape"),
    ]:
        with pytest.raises(error, match=message):
            feed_forward(rows, offsets, weights._replace(**change), SWIGLU, False)
    with pytest.raises(ArgumentError, match="offsets has shape"):
        feed_forward(rows, offsets[:3], weights, SWIGLU, False)


def test_it_compiles_and_refuses_only_when_the_backward_pass_runs(device):
    (weights, _), (rows, offsets) = stack_of("fp8", SWIGLU, device), rows_of(device)

    def run(rows):
        return feed_forward(rows, offsets, weights, SWIGLU, False)[:10] * 2

    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    for function in (run, torch.compile(run, fullgraph=True, backend=backend)):
        found = function(rows.clone().requires_grad_())
        assert torch.equal(found, run(rows))
        with pytest.raises(UnavailableError, match="has reached quantised experts"):
            found.sum().backward()


@pytest.mark.parametrize("form", ["plain", "fp8", "mxfp4"])
def test_a_cuda_graph_follows_new_rows_and_offsets(cuda, form):
    (weights, _), (rows, offsets) = stack_of(form, SWIGLU, cuda), rows_of(cuda)
    run = functools.partial(feed_forward, rows, offsets, weights, SWIGLU, False)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run()
    rows.normal_()
    offsets.copy_(torch.tensor([0, 1, 9, 12]))
    graph.replay()
    assert torch.equal(found, run())


def layer_of(device, activation=nn.functional.silu, dtype=torch.bfloat16, **options):
    group = epflow.Group(experts=4, topk=2, hidden=64, device=device, dtype=dtype, **options)
    torch.manual_seed(0)
    x = torch.randn(3, 64).to(device, dtype)
    return epflow.MoE(group, 32, activation=activation).eval(), x


def assert_close(found, wanted):
    assert (found - wanted).float().norm() <= 0.02 * wanted.float().norm()


class Doubled(nn.SiLU):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    module = nn.SiLU()
    module.register_forward_hook(lambda module, given, output: 2 * output)
    return module


def patched():
    module = nn.SiLU()
    module.forward = torch.tanh
    return module


ACTIVATIONS = {
    "silu": (lambda: nn.functional.silu, True),
    "SiLU": (nn.SiLU, True),
    "tanh GELU": (lambda: nn.GELU("tanh"), True),
    "partial": (lambda: functools.partial(nn.functional.gelu, approximate="tanh"), True),
    "transformers": (lambda: ACT2FN["gelu_pytorch_tanh"], True),
    "exact GELU": (nn.GELU, False),
    "gated squared ReLU": (lambda: ACT2FN["relu2"], False),
    "subclass": (Doubled, False),
    "hooked": (hooked, False),
    "patched": (patched, False),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_layer_uses_it_only_for_activations_that_it_knows(device, name):
    make, is_known = ACTIVATIONS[name]
    layer, x = layer_of(device, make())
    with native_calls() as calls:
        wanted = layer(x)
        assert not calls.called
        with torch.no_grad():
            assert_close(layer(x), wanted)
            assert calls.called == is_known


@pytest.mark.parametrize("name", ["silu", "tanh GELU", "partial", "hooked"])
def test_a_compiled_layer_chooses_alike(device, name):
    make, is_known = ACTIVATIONS[name]
    layer, x = layer_of(device, make())
    torch.compiler.reset()
    with native_calls() as calls, torch.no_grad():
        found = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
        assert calls.called == is_known
        assert torch.equal(found, layer(x))


def test_training_recomputation_and_autocast_keep_torch_s_products(device):
    layer, x = layer_of(device)
    wanted = layer(x)
    with native_calls() as calls:
        assert torch.equal(
            checkpoint(layer, x.clone().requires_grad_(), use_reentrant=True), wanted
        )
        with torch.no_grad():
            assert torch.equal(layer.train()(x), wanted)
            with torch.autocast(device.type, torch.float16):
                layer.eval()(x)
        assert not calls.called
        with torch.inference_mode():
            layer(x)
        assert calls.called


def doubled_by_a_global_hook(owner):
    return register_module_forward_hook(lambda m, _, out: 2 * out if type(m) is owner else None)


def doubled_in_its_class(owner):
    original = owner.forward
    return mock.patch.object(owner, "forward", lambda self, x: 2 * original(self, x))


def doubled_by_a_wrapper(owner):
    original = owner.forward
    wrapper = functools.wraps(original)(lambda self, x: 2 * original(self, x))
    return mock.patch.object(owner, "forward", wrapper)


@pytest.mark.parametrize(
    "doubled", [doubled_by_a_global_hook, doubled_in_its_class, doubled_by_a_wrapper]
)
def test_an_activation_that_is_changed_for_all_modules(device, doubled):
    layer, x = layer_of(device, nn.SiLU())
    model = epflow.parallelize(build("qwen3_moe").to(device, torch.bfloat16))
    experts = model.model.layers[-1].mlp.experts
    given = x[:, :32], torch.tensor([[0, 1]] * 3, device=device), torch.rand(3, 2, device=device)
    for run, owner in (lambda: layer(x), nn.SiLU), (lambda: experts(*given), type(experts.act_fn)):
        with torch.no_grad():
            wanted = 2 * run()
            with doubled(owner):
                assert_close(run(), wanted)


@pytest.mark.filterwarnings("ignore:.*(jit.trace|batching rule)")
@pytest.mark.parametrize("form", ["plain", "fp8"])
def test_tracers_and_vmap_see_the_experts(device, form):
    (weights, _), (rows, offsets) = stack_of("fp8", SWIGLU, device), rows_of(device)
    if form == "plain":
        experts, rows = layer_of(device)[0].experts.requires_grad_(False), rows[:, :64]
        offsets = torch.cat([offsets, offsets[-1:]])
    else:
        experts = functools.partial(
            feed_forward, weights=weights, activation=SWIGLU, invariant=False
        )

    def run(rows):
        return experts(rows, offsets)[:10]

    other = torch.randn_like(rows)
    with torch.no_grad():
        assert_close(make_fx(run)(rows)(other), run(other))
        assert_close(torch.jit.trace(run, rows, check_trace=False)(other), run(other))
        assert_close(torch.vmap(run)(torch.stack([rows, other]))[1], run(other))


def test_weights_that_are_not_aligned(device):
    layer, x = layer_of(device)
    wanted, weight = layer(x), layer.experts.down_proj
    weight.data = torch.cat([weight.new_zeros(1), weight.detach().flatten()])[1:].view(weight.shape)
    with torch.no_grad():
        assert_close(layer(x), wanted)


def test_in_invariant_mode_the_batch_changes_no_bit(device):
    layer, _ = layer_of(device, invariant=True)
    rows, offsets = torch.randn(900, 64).to(device, torch.bfloat16), torch.tensor([0, 0, 1, 1, 1])
    offsets = offsets.to(device, torch.int32)
    with torch.no_grad():
        alone = layer.experts(rows[:1], offsets)
        assert torch.equal(layer.experts(rows, offsets * 900)[:1], alone)


def test_many_rows_on_the_cpu_take_torch_s_products():
    layer, _ = layer_of("cpu")
    x = torch.randn(1024, 64).bfloat16()
    wanted = layer(x)
    with torch.no_grad():
        assert torch.equal(layer(x), wanted)


@pytest.mark.parametrize(
    ("family", "changes", "uses_it"),
    [
        ("qwen3_moe", {}, True),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, True),
        ("mixtral", {"hidden_act": "gelu"}, False),
        ("gpt_oss", {}, False),
        ("llama4", {}, False),
    ],
)
def test_a_model_uses_it_where_it_computes_the_same(device, family, changes, uses_it):
    model = epflow.parallelize(build(family, **changes).to(device, torch.bfloat16))
    experts = next(each for name, each in model.named_modules() if name.endswith(".experts"))
    x, ids = torch.randn(3, 32).to(device, torch.bfloat16), torch.tensor([[0, 1], [2, 1], [5, 4]])
    run = functools.partial(experts, x, ids.to(device), torch.rand(3, 2, device=device))
    wanted = run()
    with native_calls() as calls, torch.no_grad():
        assert_close(run(), wanted)
        assert calls.called == uses_it
        if uses_it:
            hook = experts.act_fn.register_forward_hook(lambda module, given, output: 2 * output)
            assert_close(run(), 2 * wanted)
            hook.remove()
            experts.act_fn = Doubled()
            run()
            assert calls.call_count == 1


@pytest.mark.parametrize(
    ("family", "name", "wanted"),
    [
        ("nemotron_h", "NemotronH", Activation("relu2")),
        ("deepseek_v4", "DeepseekV4", Activation("swiglu", limit=10.0)),
        ("gpt_oss", "GptOss", GPT_OSS._replace(limit=7.0)),
        # It has gpt-oss's settings, but does not interleave.
        ("openai_privacy_filter", "OpenAIPrivacyFilter", None),
    ],
)
def test_a_family_s_gate_is_recognised(family, name, wanted):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    with torch.device("meta"):
        experts = getattr(module, f"{name}Experts")(transformers.AutoConfig.for_model(family))
    gate = recognise_gate(experts)
    assert (gate and gate.activation) == wanted


def test_a_known_gate_that_computes_something_else_is_not_recognised():
    experts = build("gpt_oss").model.layers[0].mlp.experts
    gate = recognise_gate(experts)
    experts.limit = 5.0
    assert not gate.holds_for(experts)
    original = type(experts)._apply_gate
    changed = functools.wraps(original)(lambda self, outputs: original(self, outputs.clamp(max=1)))
    with mock.patch.object(type(experts), "_apply_gate", changed):
        assert recognise_gate(experts) is None
