"""The MoE layer's routing, masks, dropping, replay and given experts, held to one process."""

import dataclasses
import math
import warnings
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.nn.functional import silu

import epflow
from epflow import errors
from epflow.routing import Routing
from exchange_cases import EXPERTS, HIDDEN, TOPK, batch_of, make_group
from test_layer import RULE, make_layer

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


class Stacked(nn.Module):
    def __init__(self, group, outputs, inputs):
        super().__init__()
        generator = torch.Generator().manual_seed(outputs)
        weight = torch.randn(EXPERTS, outputs, inputs, generator=generator) * inputs**-0.5
        own = weight.narrow(0, group.first_expert, group.local_experts)
        self.weight = nn.Parameter(own.to(group.device, copy=True))

    def forward(self, rows, offsets):
        return epflow.grouped_linear(rows, self.weight, offsets)


class TanhExperts(nn.Module):
    """All its parameters are in submodules."""

    def __init__(self, group):
        super().__init__()
        self.up, self.down = Stacked(group, 8, HIDDEN), Stacked(group, HIDDEN, 8)

    def forward(self, rows, offsets):
        return self.down(self.up(rows, offsets).tanh(), offsets)


def plain_expert(state, expert, x):
    if expert >= EXPERTS:
        return x
    if "experts.up.weight" in state:
        inner = (x @ state["experts.up.weight"][expert].T).tanh()
        return inner @ state["experts.down.weight"][expert].T
    gates, ups = (x @ state["experts.gate_up_proj"][expert].T).chunk(2, -1)
    return (silu(gates) * ups) @ state["experts.down_proj"][expert].T


def plain_dropped(layer, ids, weights, real):
    dropped = torch.zeros_like(ids, dtype=torch.bool)
    if layer.capacity_factor is None:
        return dropped
    dropped[~real] = ids[~real] >= 0
    even = Fraction(int(real.sum()) * TOPK, layer.router.out_features)
    capacity = math.ceil(Fraction(str(layer.capacity_factor)) * even)
    for expert in range(EXPERTS):
        choices = ((ids == expert) & real[:, None]).nonzero().tolist()
        if layer.drop_policy == "probs":
            choices.sort(key=lambda at: -weights[at[0], at[1]].item())
        for token, k in choices[capacity:]:
            dropped[token, k] = True
    return dropped


def plain_forward(layer, state, x, mask=None, ids=None):
    real = x.new_ones(len(x), dtype=torch.bool) if mask is None else mask.bool()
    logits = x @ state["router.weight"].T
    ids = logits.topk(TOPK).indices if ids is None else ids
    scores = logits.sigmoid().gather(1, ids.clamp(min=0).long()) * (ids >= 0)
    weights = scores / scores.sum(1, keepdim=True).clamp(min=1e-30)
    dropped = plain_dropped(layer, ids, weights, real)
    result = x @ state["shared.weight"].T + state["shared.bias"]
    for expert in range(logits.shape[1]):
        weight = (weights * ((ids == expert) & ~dropped)).sum(1, keepdim=True)
        result = result + weight * plain_expert(state, expert, x)
    counts = torch.stack([(ids[real] == expert).sum() for expert in range(logits.shape[1])])
    return result, Routing(logits, ids, counts, dropped)


def loss_of(result, routing):
    """With terms like the auxiliary loss and the z loss."""
    auxiliary = (routing.logits.softmax(-1) * routing.counts).sum()
    return result.square().sum() + auxiliary + routing.logits.logsumexp(-1).square().sum()


def inputs_of(rank, device, seed, given):
    batch = batch_of(rank, device, seed=seed)
    inputs = {"mask": (batch.weights[:, 0] > 0.3).long(), "ids": batch.ids}
    return batch.x, {name: inputs[name] for name in given}


def check_against_plain(layer, forward, given, seed=0, average=epflow.average_gradients):
    """Gives the number of real tokens' choices that were dropped."""
    group = layer.group
    state = {
        name: tensor.to(group.device).clone().requires_grad_()
        for name, tensor in epflow.full_state_dict(layer).items()
    }
    inputs = [inputs_of(rank, group.device, seed, given) for rank in range(group.ranks)]
    x, keywords = inputs[group.rank]
    x.requires_grad_()
    expected = [plain_forward(layer, state, each, **more) for each, more in inputs]
    (sum(loss_of(*each) for each in expected) / group.ranks).backward()
    expected_grad, x.grad = x.grad * group.ranks, None

    layer.zero_grad()
    batched = {name: value[None] for name, value in keywords.items()}
    result, routing = forward(x[None], return_routing=True, **batched)
    loss_of(result, routing).backward()
    average(layer)
    wanted_result, wanted = expected[group.rank]
    torch.testing.assert_close(
        (result, routing.logits, routing.ids, routing.dropped, routing.counts, x.grad),
        (
            *(each[None] for each in (wanted_result, wanted.logits, wanted.ids, wanted.dropped)),
            wanted.counts,
            expected_grad,
        ),
        **CLOSE,
    )
    plan = epflow.rebalancer_of(layer).plan()[0] if layer._live else torch.arange(EXPERTS)
    own = plan.narrow(0, group.first_expert, group.local_experts).to(group.device)
    for name, parameter in layer.named_parameters():
        found, wanted_grad = parameter.grad, state[name].grad
        if name.startswith("experts."):
            found, wanted_grad = found[own >= 0], wanted_grad[own[own >= 0]]
        torch.testing.assert_close(found, wanted_grad, **CLOSE)
    return int(wanted.dropped[keywords["mask"].bool() if "mask" in given else ...].sum())


def eager(peers, device, options, given):
    with make_group(peers, device, identity_experts=2) as group:
        layer = make_layer(group, **options)
        dropped = check_against_plain(layer, layer, given)
        if "rebalance" in options:
            epflow.rebalancer_of(layer).close()
        return dropped


CASES = {
    "routing": ({}, ()),
    "mask": ({}, ("mask",)),
    "replay": ({}, ("ids",)),
    "drop": ({"capacity_factor": 1}, ()),
    "drop-position": ({"capacity_factor": 0.7, "drop_policy": "position"}, ("mask",)),
    "all-latency": ({"capacity_factor": 0.8, "low_latency": True}, ("mask", "ids")),
    "all-rebalanced": ({"capacity_factor": 0.8, "rebalance": True}, ("mask", "ids")),
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_routing_and_gradients(on_ranks, device, case):
    options, given = CASES[case]
    dropped = on_ranks(3, eager, device, options, given)
    assert (sum(dropped) > 0) == ("capacity_factor" in options)


def with_given_experts(group, **options):
    return make_layer(group, None, experts=TanhExperts(group), **options)


def compiled(peers, device, backend, given):
    torch.compiler.reset()
    with make_group(peers, device) as group:
        layer = with_given_experts(group, capacity_factor=0.8)
        forward = torch.compile(layer, fullgraph=True, backend=backend)
        # Token counts change, so sizes turn symbolic; one rank has none.
        for seed in (2,) if backend == "inductor" else (0, 2):
            check_against_plain(layer, forward, given, seed)


@pytest.mark.parametrize(
    ("backend", "given"),
    [("aot_eager", ()), ("aot_eager", ("mask", "ids")), ("inductor", ("mask",))],
)
def test_all_of_it_compiles_as_one_graph(on_ranks, device, backend, given):
    on_ranks(2, compiled, device, backend, given)


def test_a_routing_replays_bit_for_bit_and_after_the_router_has_changed(device):
    with make_group(None, device) as group:
        layer, x = make_layer(group, capacity_factor=1), batch_of(0, device).x
        result, routing = layer(x, return_routing=True)
        assert torch.equal(layer(x, ids=routing.ids), result)
        with pytest.raises(dataclasses.FrozenInstanceError):
            routing.ids = None
        layer.router.reset_parameters()
        assert not torch.equal(layer(x, return_routing=True)[1].ids, routing.ids)
        again = layer(x, ids=routing.ids.int(), return_routing=True)[1]
        assert torch.equal(again.counts, routing.counts)


@pytest.mark.parametrize(("factor", "kept"), [(1.1, 33), (1.11, 34), (1e-6, 1), (1e30, 100)])
def test_the_capacity_is_exact_and_ties_go_to_the_earlier_token(device, factor, kept):
    with make_group(None, device) as group:
        layer = make_layer(group, capacity_factor=factor)
        dropped = layer(torch.zeros(100, HIDDEN, device=device), return_routing=True)[1].dropped
        assert dropped.tolist() == [[token >= kept] * TOPK for token in range(100)]


def test_an_id_out_of_range_is_reported_and_not_counted(device):
    with make_group(None, device) as group, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        layer = make_layer(group, capacity_factor=1)
        ids = torch.tensor([[0, EXPERTS, -1]], device=device)
        routing = layer(torch.ones(1, HIDDEN, device=device), ids=ids, return_routing=True)[1]
        assert routing.counts.tolist() == [1] + [0] * (EXPERTS - 1)
        # On CUDA the kernels may end after combine has looked for their errors.
        if not any("out of range" in str(each.message) for each in warned):
            with pytest.raises(errors.ExpertIdError):
                group.synchronize()


def padding_and_rebalancing(peers, device):
    with make_group(peers, device) as group:
        options = {"window": 1, "spare_slots": 2, "max_moved": 1.0, "min_gain": 0}
        layer = make_layer(group, rebalance=options)
        x = batch_of(0, device).x
        # A few real tokens choose expert 7, and much padding chooses expert 2.
        mask = torch.arange(len(x), device=device) < 4
        ids = torch.full((len(x), TOPK), -1, device=device)
        ids[:, 0] = torch.where(mask, 7, 2)
        for _ in range(3):
            layer(x, mask=mask, ids=ids)
            epflow.commit_rebalancing(layer)
        rebalancer = epflow.rebalancer_of(layer)
        plan = rebalancer.plan()[0].tolist()
        rebalancer.close()
        assert plan.count(7) > plan.count(2) == 1


def test_padding_is_no_load_for_rebalancing(on_ranks, device):
    on_ranks(2, padding_and_rebalancing, device)


def test_all_of_it_replays_in_a_cuda_graph(cuda):
    with make_group(None, cuda, dtype=torch.bfloat16) as group, torch.no_grad():
        options = {"capacity_factor": 0.8, "bias": True, "bias_update_rate": 0.1}
        layer = make_layer(group, low_latency=True, **options)
        x, keywords = inputs_of(0, cuda, 0, ["mask"])
        x = x.bfloat16()
        first = layer(x, return_routing=True, **keywords)[1]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result, routing = layer(x, return_routing=True, **keywords)
        x.neg_()
        keywords["mask"][:5] = 0
        graph.replay()
        assert torch.equal(layer._bias_counts, first.counts + routing.counts)
        expected, wanted = layer(x, return_routing=True, **keywords)
        torch.testing.assert_close((result, vars(routing)), (expected, vars(wanted)))


def given_experts(peers, device):
    with make_group(peers, device) as group:
        layer = with_given_experts(group, capacity=200)
        names = ["experts.up.weight", "experts.down.weight"]
        assert list(epflow.expert_parameters(layer)) == names
        check_against_plain(layer, layer, ())
        wrapped = epflow.distributed_data_parallel(layer)
        check_against_plain(layer, wrapped, (), seed=2, average=lambda layer: None)
        state = epflow.full_state_dict(layer)
        epflow.load_full_state_dict(layer, {name: 2 * value for name, value in state.items()})
        assert torch.equal(layer.experts.up.weight, 2 * TanhExperts(group).up.weight)
        return {name: tensor.tolist() for name, tensor in state.items()}


def test_the_callers_experts_train_save_and_load(on_ranks, device):
    assert on_ranks(3, given_experts, device)[2] == on_ranks(1, given_experts, device)[0]


def test_bad_options_are_refused_by_name():
    with make_group(None, "cpu") as group:
        listed = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(EXPERTS))
        buffered, tied, good = (TanhExperts(group) for _ in range(3))
        buffered.up.register_buffer("scale", torch.ones(EXPERTS))
        tied.again = tied.up
        for message, intermediate, options in [
            (r"experts.0.weight has shape \[136, 136\]", None, {"experts": listed}),
            ("experts.up.scale is a buffer", None, {"experts": buffered}),
            ("experts.again.weight is also experts.up.weight", None, {"experts": tied}),
            ("rebalance moves only", None, {"experts": good, "rebalance": True}),
            ("activation is", None, {"experts": good, "activation": torch.tanh}),
            ("intermediate is 8", 8, {"experts": good}),
            ("intermediate is None", None, {}),
            ("capacity_factor is 0;", 8, {"capacity_factor": 0}),
            ("capacity_factor is nan", 8, {"capacity_factor": math.nan}),
            ("drop_policy is 'last'", 8, {"drop_policy": "last"}),
            ("bias_update_rate is -1", 8, {"bias": True, "bias_update_rate": -1}),
            ("pass bias=True", 8, {"bias_update_rate": 0.1}),
        ]:
            with pytest.raises(errors.ArgumentError, match=message):
                epflow.MoE(group, intermediate, **RULE, **options)
        with pytest.raises(TypeError, match="experts is of type int"):
            epflow.MoE(group, None, experts=4)


def refusals(peers, device):
    with make_group(peers, device) as group:
        layer = with_given_experts(group)
        x, ids, _ = batch_of(0, device)
        expected = layer(x)
        for kind, message, keywords, hook in [
            (ValueError, r"mask has shape \[3\]; it must be \[17\]", {"mask": ids[0]}, None),
            (TypeError, "mask has dtype torch.float32", {"mask": x[:, 0]}, None),
            (TypeError, "mask is of type list", {"mask": [1]}, None),
            (ValueError, r"ids has shape \[3, 17\]", {"ids": ids.T}, None),
            (TypeError, "ids has dtype torch.int16", {"ids": ids.short()}, None),
            (ValueError, "experts returned shape", {}, lambda *call: call[2][:, :8]),
            (TypeError, "experts returned a tuple", {}, lambda *call: (call[2],)),
            (ZeroDivisionError, "by zero", {}, lambda *call: 1 / 0),
        ]:
            if group.rank == 0:
                kind, message, keywords, hook = errors.PeerError, None, {}, None
            handle = layer.experts.register_forward_hook(hook or (lambda *call: None))
            with handle, pytest.raises(kind, match=message):
                layer(x, **keywords)
                group.synchronize()
            if device.type == "cuda":
                group.reset()
            assert torch.equal(layer(x), expected)


def test_one_ranks_bad_input_is_an_error_on_all(on_ranks, device):
    on_ranks(2, refusals, device)
