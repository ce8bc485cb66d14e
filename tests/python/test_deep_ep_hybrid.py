"""The calls of HybridEPBuffer against a plain reference."""

import gc

import pytest
import torch

from deep_ep_cases import Step, assert_same
from epflow import errors
from epflow.deep_ep import HybridEPBuffer
from test_deep_ep_v2 import expected_routing


def as_map(step):
    chosen = (step.ids[..., None] == torch.arange(step.experts, device=step.device)).float()
    return chosen.any(1), (chosen * step.weights[..., None]).sum(1)


def round_trip(buffer, step, **options):
    rows, probs, _, counts, handle = buffer.dispatch_with_permute(hidden=step.x, **options)
    places = torch.arange(len(rows), device=step.device)
    local = torch.bucketize(places, counts.to(step.device).cumsum(0), right=True)
    results = (rows.float() * (step.gain(local + step.first) * probs)[:, None]).bfloat16()
    y, returned = buffer.combine_with_unpermute(hidden=results, probs=probs, handle=handle)
    return rows, probs, counts, handle, y, returned


def calls(peers, device):
    """Rank 3 has no tokens."""
    step = Step(peers, device)
    buffer = HybridEPBuffer(peers, 512, 9, step.local)
    (routing_map, dense), expected = as_map(step), step.received()
    _, _, places, starts = expected_routing(step, 4)
    wanted, wanted_probs = torch.zeros(starts[-1], 512).bfloat16(), torch.zeros(starts[-1])
    wanted[places[places >= 0]] = expected.x[(places >= 0).nonzero()[:, 0]]
    wanted_probs[places[places >= 0]] = expected.weights[places >= 0]
    by_ids = {"topk_idx": step.ids.short(), "num_of_experts": step.experts}
    for options in (
        {"routing_map": routing_map, "probs": dense.where(routing_map, 5)},
        {"routing_map": routing_map, "probs": dense, "num_permuted_tokens": 40},
        {**by_ids, "topk_weights": step.weights},
        {**by_ids, "probs": dense, "num_permuted_tokens": 40, "non_blocking": True},
    ):
        rows, probs, counts, handle, y, returned = round_trip(
            buffer, step, pad_multiple=4, **options
        )
        assert len(rows) == options.get("num_permuted_tokens", starts[-1]) and handle[-1] == 0
        assert counts.device == (device if "non_blocking" in options else torch.device("cpu"))
        assert_same(counts, torch.tensor(starts).diff())
        assert_same(rows[: len(wanted)], wanted)
        assert_same(probs[: len(wanted)], wanted_probs)
        step.check(y)
        assert_same(returned, dense)

        rows, probs, scales, *_ = buffer.dispatch_with_permute(
            hidden=-step.x, scaling_factor=step.x[:, :4].float(), handle=handle
        )
        assert probs is None
        assert_same(rows[: len(wanted)], -wanted)
        assert_same(scales[: len(wanted)], wanted[:, :4].float())
        probs = buffer.dispatch_with_permute(hidden=step.x, probs=2 * dense, handle=handle)[1]
        assert_same(probs[: len(wanted)], 2 * wanted_probs)


def test_calls(on_ranks, device):
    on_ranks(4, calls, device)


def refusals(peers):
    step = Step(peers, torch.device("cpu"), experts=40)
    buffer = HybridEPBuffer(peers, 512, 9, step.local)
    routing_map, probs = as_map(step)
    good = {"routing_map": routing_map, "probs": probs}
    step.check(round_trip(buffer, step, **good)[4])
    crowded = torch.ones_like(routing_map)
    for error, message, bad in (
        (errors.UnavailableError, "40 experts", {"routing_map": crowded}),
        (errors.ArgumentError, "torch.bool", {"routing_map": probs}),
        (errors.ArgumentError, "needs num_permuted_tokens", {"non_blocking": True}),
    ):
        if step.rank == 1:
            error, message, bad = errors.PeerError, "rank 0", {}
        with pytest.raises(error, match=message):
            round_trip(buffer, step, **{**good, **bad})
    with pytest.raises(errors.CapacityError):
        round_trip(buffer, step, **good, num_permuted_tokens=1, non_blocking=True)
    step.check(round_trip(buffer, step, **good)[4])
    with pytest.warns(RuntimeWarning), pytest.raises(errors.ExpertIdError, match="more experts"):
        round_trip(buffer, step, routing_map=crowded, probs=probs, num_permuted_tokens=400)
    with pytest.raises(errors.UnavailableError, match="dispatch_with_permute"):
        buffer.dispatch(step.x)


def test_refusals(on_ranks):
    on_ranks(2, refusals)


def graphs(peers, device):
    # A group that an earlier test left to the collector would synchronise during a capture.
    gc.collect()
    step = Step(peers, device)
    buffer = HybridEPBuffer(peers, 512, 9, step.local)
    routing_map, probs = as_map(step)
    options = {"routing_map": routing_map, "probs": probs, "num_permuted_tokens": 40}
    round_trip(buffer, step, **options, non_blocking=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        *_, handle, y, _ = round_trip(buffer, step, **options, non_blocking=True)
    graph.replay()
    step.check(y)
    assert handle[-1] == 0
    routing_map.fill_(True)
    graph.replay()
    assert handle[-1] == 1


def test_a_replay_shows_an_overflow(on_ranks, cuda):
    on_ranks(2, graphs, cuda)
