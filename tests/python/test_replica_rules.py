"""The rules that balance a step, from Python and in rebalanced layers."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import epflow
from epflow.balance import Balancer
from epflow.errors import ArgumentError, MismatchError, PeerError
from exchange_cases import HIDDEN, make_group
from test_layer import make_layer

# Expert 0 is on both ranks. Rank 0 also has experts 1 and 2, and rank 1 expert 3.
PLAN = [[0, 1, 2, 0, 3, -1]]


def summed_rows(peers, slots):
    rows = torch.bincount(slots.flatten().cpu(), minlength=6)
    dist.all_reduce(rows, group=peers)
    return rows.tolist()


def sharing(peers, device):
    options = {"topk": 1, "hidden": 8, "max_tokens": 1, "max_statistics": 4, "device": device}
    with epflow.Group(peers, experts=6, **options) as group:
        balancer = Balancer(4, plan=PLAN, rank=group.rank, ranks=2, device=device)

        def route(own, rule, **more):
            ids = torch.tensor(own[group.rank], dtype=torch.int64, device=device)[:, None]
            return summed_rows(peers, balancer.route(ids, replica_rule=rule, group=group, **more))

        assert route([[0, 1], [0, 0]], "shared", low_latency=True) == [0, 1, 0, 3, 0, 0]
        assert route([[0, 3, 0], []], "shared", low_latency=True) == [2, 0, 0, 0, 1, 0]
        assert route([[0] * 10 + [1] * 6, [0] * 4], "split") == [4, 6, 0, 10, 0, 0]
        assert route([[0] * 10 + [1] * 6, [0] * 4], "auto") == [4, 6, 0, 10, 0, 0]
        assert route([[0, 0], [0]], "auto", low_latency=True) == [0, 0, 0, 3, 0, 0]
        assert balancer.counts()[0, 0] == (25, 11)[group.rank]

        # Whichever check refuses the call, the peer hears of it, and both stay in step.
        good = torch.zeros(1, 1, dtype=torch.int32, device=device)
        for bad, error in ((good[0], ArgumentError), (good.float(), TypeError)):
            with pytest.raises(error if group.rank else PeerError):
                balancer.route(bad if group.rank else good, replica_rule="split", group=group)
                group.synchronize()
            assert route([[0], [0]], "split") == [1, 0, 0, 1, 0, 0]

        logits = torch.tensor([[1.0, 0, 0, 0]], device=device)
        slots = balancer.gate(logits, 1, replica_rule="split", group=group)[2]
        assert summed_rows(peers, slots) == [1, 0, 0, 1, 0, 0]


def test_ranks_share_their_counts(on_ranks, device):
    on_ranks(2, sharing, device)


def test_the_fixed_rule_splits_an_expert_that_is_expected_to_be_hot(device):
    balancer = Balancer(4, plan=PLAN, ranks=2, weight_rows=50, device=device)
    balancer.expect([[400, 1, 1, 1]])
    balancer.stage(PLAN)
    balancer.switch()
    ids = torch.zeros(200, 1, dtype=torch.int32, device=device)
    assert balancer.route(ids[:10], replica_rule="fixed").unique().numel() == 1
    assert balancer.route(ids, replica_rule="fixed").unique().tolist() == [0, 3]
    with pytest.raises(ArgumentError, match="replica_rule is 'best'"):
        balancer.route(ids, replica_rule="best")
    with pytest.raises(ArgumentError, match="group is NULL"):
        balancer.route(ids, replica_rule="shared")
    with pytest.raises(TypeError, match="group is a str"):
        balancer.route(ids, replica_rule="shared", group="world")


def one_rank_s_reason(peers, device):
    with make_group(peers, device) as group, torch.no_grad():
        x = torch.randn(5, HIDDEN, generator=torch.Generator().manual_seed(group.rank)).to(device)
        for low_latency, own, prefer in ((True, {"capacity": 64}, "none"), (False, {}, "rank")):
            options = {"spare_slots": 4, "prefer": prefer if group.rank else "none"}
            own = own if group.rank else {}
            plain = make_layer(group, low_latency=low_latency).eval()
            layer = make_layer(group, low_latency=low_latency, rebalance=options, **own).eval()
            assert layer._live._rules[low_latency] == "round_robin"
            torch.testing.assert_close(layer(x), plain(x), rtol=1e-5, atol=1e-5)
            epflow.rebalancer_of(layer).close()
        with pytest.raises(MismatchError, match="choose the replica rule"):
            make_layer(group, rebalance={"replica_rule": "fixed" if group.rank else "auto"})


def test_one_rank_s_capacity_or_preference_keeps_round_robin_on_all(on_ranks, device):
    on_ranks(2, one_rank_s_reason, device)


def layers(peers, device, rule, low_latency, copies):
    with make_group(peers, device) as group, torch.no_grad():
        plain = make_layer(group, low_latency=low_latency).eval()
        options = {"replica_rule": rule, "spare_slots": 4, "background": False}
        layer = make_layer(group, low_latency=low_latency, rebalance=options, copies=copies).eval()
        wanted = {"auto": "fixed" if low_latency else "split"}.get(rule, rule)
        assert layer._live._rules[low_latency] == wanted
        generator = torch.Generator().manual_seed(group.rank)
        x = torch.randn(5 * group.rank, HIDDEN, generator=generator).to(device)
        torch.testing.assert_close(layer(x), plain(x), rtol=1e-5, atol=1e-5)

        with pytest.raises(ArgumentError if group.rank else PeerError):
            layer(x[:, 1:] if group.rank else x)
            layer.group.synchronize()
        # On CUDA combine may raise dispatch's error before its own kernel has met the refusal.
        with contextlib.suppress(*[PeerError] * (device.type == "cuda")):
            layer.group.synchronize()
        torch.testing.assert_close(layer(x), plain(x), rtol=1e-5, atol=1e-5)
        epflow.rebalancer_of(layer).close()


@pytest.mark.parametrize(
    ("rule", "low_latency", "copies"),
    [
        ("auto", False, False),
        ("auto", False, True),
        ("auto", True, False),
        ("shared", True, False),
        ("round_robin", False, False),
    ],
)
def test_a_layer_gives_the_same_under_each_rule(on_ranks, device, rule, low_latency, copies):
    on_ranks(2, layers, device, rule, low_latency, copies)
