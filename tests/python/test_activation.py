"""The fused activation between torch's grouped products, and the gradients around it."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_full_backward_hook
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import epflow
from epflow import _native, activations, grouped_linear
from epflow.activations import Activation, activate
from epflow.errors import ArgumentError
from family_models import build

SWIGLU, GPT_OSS = Activation("swiglu"), Activation("swiglu", 1.702, 2.0, 1.0, True)
FUNCTIONS = [SWIGLU, GPT_OSS, Activation("geglu", limit=2.0), Activation("relu2")]
ROWS, LIVE = 12, 10


@contextlib.contextmanager
def operator(is_used):
    """Gives a spy on the library's calls. Small arrays on the CPU would not reach them."""
    with (
        mock.patch.object(activations, "_is_operator_faster", lambda outputs: is_used),
        mock.patch.object(_native, "activate", wraps=_native.activate) as spy,
    ):
        yield spy


@pytest.fixture
def calls():
    with operator(True) as spy:
        yield spy


def offsets_of(device, *values):
    return torch.tensor(values or (0, 3, 3, 8, LIVE), dtype=torch.int32, device=device)


def layer_of(device, activation=nn.functional.silu, dtype=torch.float32):
    torch.manual_seed(0)
    group = epflow.Group(experts=4, topk=2, hidden=32, dtype=dtype, device=device)
    x = torch.randn(ROWS, 32).to(device, dtype).requires_grad_()
    return epflow.MoE(group, 16, activation=activation), x


def with_gradients(run, x, module):
    y = run(x)
    return y, *torch.autograd.grad(y.float().square().sum(), [x, *module.parameters()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize("columns", [6, 64])
def test_it_matches_torch_in_float64(device, calls, activation, dtype, columns):
    torch.manual_seed(0)
    outputs = (2 * torch.randn(ROWS, columns)).to(device, dtype)
    outputs[0], outputs[1], outputs[2] = 2, -2, 0  # the limits
    wide = outputs.double().requires_grad_()
    found = activate(activation, outputs.requires_grad_(), offsets_of(device))
    wanted = activation.apply(wide)
    grad = torch.randn(found.shape[::-1]).to(device, dtype).T
    found.backward(grad)
    wanted.backward(grad.double())
    assert calls.call_count == 2
    assert_close(found[:LIVE], wanted[:LIVE].to(dtype))
    assert_close(outputs.grad[:LIVE], wide.grad[:LIVE].to(dtype))


@pytest.mark.parametrize("shape", [(0, 8), (4, 0)])
def test_empty_arrays(device, calls, shape):
    outputs = torch.ones(shape, device=device, requires_grad=True)
    hidden = activate(SWIGLU, outputs, offsets_of(device, 0, shape[0]))
    hidden.sum().backward()
    assert (hidden.shape, outputs.grad.shape) == ((shape[0], shape[1] // 2), shape)


def test_bad_arguments_are_refused(device, calls):
    outputs, offsets = torch.ones(ROWS, 8, device=device), offsets_of(device)
    with pytest.raises(ArgumentError, match="7 columns"):
        activate(SWIGLU, outputs[:, :7], offsets)
    with pytest.raises(ArgumentError, match="offsets is empty"):
        activate(SWIGLU, outputs, offsets[:0])
    with pytest.raises(TypeError, match="offsets has dtype"):
        activate(SWIGLU, outputs, offsets.long())


def test_where_it_is_chosen(device):
    def is_chosen(rows, dtype):
        with mock.patch.object(_native, "activate") as spy:
            activate(SWIGLU, torch.ones(rows, 1024, dtype=dtype, device=device), offsets_of(device))
        return spy.called

    on_gpu = device.type == "cuda"
    assert is_chosen(ROWS, torch.float32) == on_gpu
    assert is_chosen(4096, torch.float32) == (on_gpu or activations._HAS_WIDE_VECTORS)
    assert not is_chosen(4096, torch.float64)


def test_the_operators_are_well_formed(device):
    outputs, offsets = torch.randn(LIVE, 16, device=device), offsets_of(device)
    grad = torch.randn(LIVE, 8, device=device)
    torch.library.opcheck(torch.ops.epflow.activate_backward, (grad, outputs, offsets, *GPT_OSS))
    torch.library.opcheck(torch.ops.epflow.activate, (outputs.requires_grad_(), offsets, *GPT_OSS))


def test_only_its_input_is_saved(device, calls):
    outputs, saved = torch.randn(ROWS, 16, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        activate(GPT_OSS, outputs, offsets_of(device))
    assert [each.data_ptr() for each in saved if each.is_floating_point()] == [outputs.data_ptr()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_spare_rows_reach_no_gradient(device, calls, dtype):
    torch.manual_seed(0)
    shapes = (ROWS, 16), (4, 16, 16), (4, 16), (4, 16, 8), (4, 16)
    rows, *weights = (torch.randn(each).to(device, dtype).requires_grad_() for each in shapes)
    offsets, grad = offsets_of(device), torch.randn(ROWS, 16).to(device, dtype)

    def gradients(spare):
        def spoil(tensor):
            tensor.data[LIVE:] = spare
            return tensor

        outputs = spoil(grouped_linear(spoil(rows), weights[0], offsets, weights[1]))
        hidden = spoil(activate(GPT_OSS, outputs, offsets))
        outputs.register_hook(spoil)
        hidden.register_hook(spoil)
        results = grouped_linear(hidden, weights[2], offsets, weights[3])
        return torch.autograd.grad(results, weights, spoil(grad))

    assert_close(gradients(torch.nan), gradients(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tool", ["plain", "compile"])
def test_a_bias_gradient_is_summed_in_float32(device, dtype, tool):
    rows, weight = (torch.randn(each).to(device, dtype) for each in ((4100, 16), (3, 16, 16)))
    bias = torch.randn(3, 16).to(device, dtype).requires_grad_()
    offsets = offsets_of(device, 0, 4096, 4096, 4099)
    results = TOOLS[tool](lambda rows: grouped_linear(rows, weight, offsets, bias), rows)
    frozen = grouped_linear(rows, weight, offsets, bias.detach())
    assert torch.equal(results[:4099], frozen[:4099])
    results.sum().backward()
    assert bias.grad.T.tolist() == [[4096, 0, 3]] * 16


def saving_only(saved, run, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, [saved.default])
    return checkpoint(run, x, use_reentrant=False, context_fn=contexts)


def under_autocast(run, x):
    with torch.autocast(x.device.type, torch.float16):
        return run(x)


def compiled(run, x):
    torch.compiler.reset()
    return torch.compile(run, fullgraph=True, backend="aot_eager")(x)


def penalised(run, x):
    (grad,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
    return grad[:LIVE]


def jacobian_rows(run, x):
    y = run(x)
    grads = torch.stack([torch.ones_like(y), y.detach()])
    (rows,) = torch.autograd.grad(y, x, grads, retain_graph=True, is_grads_batched=True)
    return y + rows[:, :LIVE].sum(0)


TOOLS = {
    "plain": lambda run, x: run(x),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "saved products": functools.partial(saving_only, torch.ops.epflow.grouped_mm),
    "saved activation": functools.partial(saving_only, torch.ops.epflow.activate),
    "autocast": under_autocast,
    "compile": compiled,
    "second derivative": penalised,
    "batched gradients": jacobian_rows,
    "vmap": lambda run, x: torch.vmap(run)(torch.stack([x, 2 * x])),
    "make_fx": lambda run, x: make_fx(run)(2 * x)(x),
    "trace": lambda run, x: torch.jit.trace(run, 2 * x, check_trace=False)(x),
}


class OnRows(nn.Module):
    def __init__(self, experts, device):
        super().__init__()
        self.experts, self.offsets = experts, offsets_of(device)

    def forward(self, rows):
        return self.experts(rows, self.offsets)[:LIVE]


@pytest.mark.filterwarnings("ignore:.*(jit.trace|batching rule)")
@pytest.mark.parametrize("tool", TOOLS)
def test_torch_s_tools_give_what_they_give_without_it(device, tool):
    layer, x = layer_of(device, nn.SiLU())
    module, results = OnRows(layer.experts, device), []
    for is_used in (True, False):
        with operator(is_used) as spy:
            y, grad, *rest = with_gradients(functools.partial(TOOLS[tool], module), x, module)
        assert spy.called == is_used
        results.append((y, grad[:LIVE], *rest))
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() < (3e-3 if tool == "autocast" else 1e-5) * wanted.norm()


def test_passes_with_and_without_gradients_have_the_same_bits(device, calls):
    layer, x = layer_of(device, dtype=torch.bfloat16)
    wanted = layer(x)
    assert torch.equal(checkpoint(layer, x, use_reentrant=True), wanted)
    with torch.no_grad():
        assert torch.equal(layer(x), wanted)
    assert calls.call_count == 3


HOOKS = {
    "forward": lambda module: module.register_forward_hook(lambda _, given, output: 2 * output),
    "backward": lambda module: module.register_full_backward_hook(lambda _, of, by: (2 * of[0],)),
    "before backward": lambda m: m.register_full_backward_pre_hook(lambda _, by: (2 * by[0],)),
    "all backward": lambda module: register_module_full_backward_hook(
        lambda each, of, by: (2 * of[0],) if each is module else None
    ),
}


def experts_of(device, family):
    """A model's experts, and a function that runs them."""
    model = epflow.parallelize(build(family).to(device)).train()
    experts = next(each for name, each in model.named_modules() if name.endswith(".experts"))
    ids, weights = torch.tensor([[0, 1], [2, 1], [5, 4]]).to(device), torch.rand(3, 2).to(device)
    return experts, lambda x: experts(x[:3], ids, weights)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("family", [None, "qwen3_moe", "llama4"])
def test_hooks_on_the_activation_take_effect(device, calls, hook, family):
    layer, x = layer_of(device, nn.SiLU())
    experts, run = experts_of(device, family) if family else (layer.experts, layer)
    unhooked = with_gradients(run, x, experts)[1]
    with HOOKS[hook](experts.act_fn if family else experts.activation):
        assert not torch.allclose(with_gradients(run, x, experts)[1], unhooked, 1e-2, 0)
    assert calls.call_count == 2


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
def test_a_model_s_experts_train_with_it(device, family):
    experts, run = experts_of(device, family)
    x = torch.randn(3, 32, device=device, requires_grad=True)
    with operator(False):
        wanted = with_gradients(run, x, experts)
    with operator(True) as spy:
        assert_close(with_gradients(run, x, experts), wanted)
        assert_close(with_gradients(functools.partial(compiled, run), x, experts), wanted)
    assert spy.call_count == 4
