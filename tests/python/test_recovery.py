"""Going on without a rank, and taking one in again."""

import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import epflow
from epflow import errors
from exchange_cases import (
    assert_close,
    batch_of,
    expected_output,
    make_group,
    round_trip,
    run_experts,
)
from reference_models import build
from test_huggingface import CLOSE, parallel, tokens_of
from test_layer import make_layer

LOST = 1
DOCS_SIZES = {"experts": 8, "topk": 2, "hidden": 64}


def lose_and_replace(peers, device, low_latency):
    group = make_group(peers, device)
    mine = batch_of(group.rank, device)
    firsts = [0, 4, 7, 10]
    if group.rank != LOST:
        group.set_timeout(0.5)
        with pytest.raises(errors.TimeoutError, match=f"rank {LOST} stayed"):
            round_trip(group, mine, low_latency=low_latency)
            group.synchronize()
        group.set_timeout(60)
        with pytest.raises(ValueError, match="dead_ranks names rank 3"):
            group.mask([3])
        assert group.mask() == group.masked_ranks() == [LOST]
        rows, handle = group.dispatch(*mine, low_latency=low_latency, receipt=["lost_choices"])
        output = group.combine(run_experts(group, rows, handle), handle)
        lost = (mine.ids >= firsts[LOST]) & (mine.ids < firsts[LOST + 1])
        assert lost.any() and torch.equal(handle.receipt["lost_choices"], lost)
        assert_close(output, expected_output(mine._replace(ids=mine.ids.masked_fill(lost, -1))))
    dist.barrier(peers)
    if group.rank == LOST:
        with pytest.raises(errors.AbortedError, match="has been masked"):
            group.check()
        group.close()
        group = make_group(peers, device)
    else:
        group.rejoin(peers)
    assert group.masked_ranks() == []
    assert_close(round_trip(group, mine, low_latency=low_latency), expected_output(mine))
    group.close()


@pytest.mark.parametrize("low_latency", [False, True], ids=["throughput", "latency"])
def test_a_rank_is_masked_and_replaced(on_ranks, device, low_latency):
    on_ranks(3, lose_and_replace, device, low_latency)


def straggle(peers, device):
    with make_group(peers, device) as group:
        mine = batch_of(group.rank, device)
        round_trip(group, mine)
        group.reset()
        time.sleep(0.6 * group.rank)
        round_trip(group, mine)
        group.synchronize()
        assert (group.waiting_times()[1 - group.rank] > 0.3) == (group.rank == 0)


def test_waiting_times_show_a_straggler(on_ranks, device):
    on_ranks(2, straggle, device)


def restore_lost_experts(peers, device):
    # The survivors need room for all experts.
    plain, rank = build("mixtral").to(device), peers.rank()
    options = {"source": "host", "window": 3, "spare_slots": plain.config.num_local_experts}
    model = parallel("mixtral", peers, device, rebalance=options)
    group, rebalancer = epflow.group_of(model), epflow.rebalancer_of(model)
    with torch.no_grad():
        tokens = tokens_of(rank, device, 0)
        wanted = plain(tokens).logits
        torch.testing.assert_close(model(tokens).logits, wanted, **CLOSE)
        dist.barrier(peers)  # or the lost rank could be masked within its last combine
        if rank != LOST:
            rebalancer.drop_ranks(group.mask([LOST]))
            for _ in range(200):
                found = model(tokens).logits
                time.sleep(0.005)
            rebalancer.check()
            torch.testing.assert_close(found, wanted, **CLOSE)
    dist.barrier(peers)
    rebalancer.close()
    group.close()


def test_a_model_gets_its_lost_experts_back(on_ranks, device):
    on_ranks(3, restore_lost_experts, device)


def following_the_docs(peers, blocks):
    names = {}
    torch.manual_seed(0)
    for block in blocks:
        exec(block, names)
    group, layer, x = names["group"], names["layer"], torch.randn(32, 64)
    with torch.no_grad():
        state = epflow.full_state_dict(layer)
        state["experts.down_proj"][2 * LOST : 2 * LOST + 2] = 0
        alone = epflow.MoE(epflow.Group(epflow.Bootstrap(0, 1, bytes), **DOCS_SIZES), 128)
        epflow.load_full_state_dict(alone, state)
    dist.barrier(peers)
    if group.rank != LOST:
        group.set_timeout(2)
        torch.testing.assert_close(names["serve"](x), alone(x), **CLOSE)
        assert group.masked_ranks() == [LOST]
        with pytest.raises(ValueError, match=f"rank {LOST} is masked"):
            group.reset()
    dist.barrier(peers)
    group.close()


def test_the_examples_of_the_docs_survive_a_lost_rank(on_ranks):
    text = (Path(__file__).parents[2] / "docs" / "faults.md").read_text()
    on_ranks(4, following_the_docs, re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def masking_a_rebalanced_layer(peers, device):
    with make_group(peers, device) as group, torch.no_grad():
        # Each rank holds every expert, so none is lost.
        layer = make_layer(group, rebalance={"spare_slots": 20, "window": 3}).eval()
        x = batch_of(0, device).x
        wanted = layer(x)
        dist.barrier(peers)
        if group.rank != LOST:
            group.set_timeout(2)
            with pytest.raises(errors.TimeoutError):
                layer(x)
                group.synchronize()
            epflow.rebalancer_of(layer).drop_ranks(group.mask())
            group.set_timeout(60)
            for _ in range(200):
                found = layer(x)
                time.sleep(0.005)
            torch.testing.assert_close(found, wanted, **CLOSE)
        dist.barrier(peers)
        epflow.rebalancer_of(layer).close()


def test_a_rebalanced_layer_goes_on_with_its_other_replicas(on_ranks, device):
    on_ranks(3, masking_a_rebalanced_layer, device)
