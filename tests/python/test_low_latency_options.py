"""Rows in place, one launch, and FP8 combine."""

import pytest
import torch

import epflow
from epflow import errors
from exchange_cases import (
    HIDDEN,
    assert_close,
    batch_of,
    expected_output,
    expert_slices,
    make_group,
    round_trip,
    run_experts,
    whole_calls,
)


def same_bytes(first, second):
    return first.dtype == second.dtype and torch.equal(
        first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8)
    )


def gather(window, slots):
    return window.view(torch.uint8)[slots].view(window.dtype)


def in_place(peers, device):
    with make_group(peers, device) as group:
        mine = batch_of(group.rank, device, torch.bfloat16)
        given = {"scales": mine.weights.half()}
        for layout in ("packed", "padded", "by_token"):
            for form in ({}, given, {"quantize": "fp8"}, {"quantize": "fp8_ue8m0"}):
                options = {"low_latency": True, "layout": layout, "receipt": ["source_counts"]}
                rows, copied = group.dispatch(*mine, **options, **form)
                window, handle = group.dispatch(*mine, in_place=True, **options, **form)
                places = expert_slices(handle, layout)
                if layout == "by_token":
                    places = [slice(int(handle.source_counts.sum()))]
                assert handle.slots.shape == rows.shape[:-1] and copied.slots is None
                assert (handle.scales is None) == (not form)
                for at in places:
                    assert same_bytes(gather(window, handle.slots)[at], rows[at])
                    if form:
                        assert same_bytes(handle.scales[handle.slots][at], copied.scales[at])

        slots = torch.zeros(80, dtype=torch.int32, device=device)
        window, handle = group.dispatch(*mine, low_latency=True, in_place=True, out=slots)
        assert handle.slots is slots and handle.capacity == 80
        result = group.combine(run_experts(group, window[slots], handle), handle)
        assert_close(result, expected_output(mine))
        assert torch.equal(result, round_trip(group, mine, low_latency=True, one_launch=True))

        window, again = group.dispatch(-mine.x, handle=handle, in_place=True, wait=False)
        group.receive(again)
        results = run_experts(group, window[again.slots], again)
        assert torch.equal(group.combine(results, again), -result)
        for _ in range(2):
            round_trip(group, mine, low_latency=True)
        with pytest.raises(errors.ArgumentError, match="overwritten"):
            group.combine(results, again)
        group.synchronize()
    assert window.float().shape[1] == HIDDEN  # the view outlives the group


def test_rows_in_place_are_those_that_dispatch_copies(on_ranks, device):
    on_ranks(3, in_place, device)


def results_in_place(peers, device):
    with make_group(peers, device) as group:
        mine = batch_of(group.rank, device, torch.bfloat16)
        options = {"low_latency": True, "layout": "by_token", "receipt": ["source_counts"]}
        rows, handle = group.dispatch(*mine, **options)
        wanted = group.combine(rows.float() * (group.rank + 2), handle, weighted=False)
        for wait in (True, False):
            rows, handle = group.dispatch(*mine, in_place=True, **options)
            slots, results = handle.slots[: int(handle.source_counts.sum())], group.window()
            results[slots] = rows[slots].float() * (group.rank + 2)
            with pytest.raises(errors.ArgumentError, match="view of the whole window"):
                group.combine(results.clone(), handle, weighted=False, in_place=True)
            found = group.combine(results, handle, weighted=False, in_place=True, wait=wait)
            if not wait:
                group.receive(handle)
            assert torch.equal(found, wanted)
        with pytest.raises(errors.ArgumentError, match="do not fit a slot"):
            group.window(4 * HIDDEN)
        group.synchronize()


def test_results_in_place_give_the_same_sums(on_ranks, device):
    on_ranks(3, results_in_place, device)


def test_cached_dispatches_count_as_overwriting(device):
    with make_group(None, device) as group:
        mine = batch_of(0, device)
        _, handle = group.dispatch(*mine, low_latency=True, in_place=True)
        for _ in range(2):
            rows, _ = group.dispatch(mine.x, handle=handle)
        with pytest.raises(errors.ArgumentError, match="overwritten"):
            group.combine(rows, handle)


def test_refusals(device):
    with pytest.raises(errors.ArgumentError, match="invariant and fp8_combine"):
        make_group(None, device, invariant=True, fp8_combine=True)
    with make_group(None, device) as group:
        mine = batch_of(0, device)
        for words, options in [
            ("in_place needs low_latency", {"in_place": True}),
            ("one_launch needs low_latency", {"one_launch": True}),
            ("column_major", {"in_place": True, "low_latency": True, "column_major_scales": True}),
            ("in_place", {"in_place": True, "low_latency": True, "record": True}),
            ("1-dimensional", {"in_place": True, "low_latency": True, "out": mine.x}),
        ]:
            with pytest.raises(errors.ArgumentError, match=words):
                group.dispatch(*mine, **options)
        rows, handle = group.dispatch(*mine)
        with pytest.raises(errors.ArgumentError, match="FP8 combine needs low latency"):
            group.combine(rows, handle, fp8=True)
        assert_close(round_trip(group, mine, low_latency=True), expected_output(mine))


def draw_results(kind, rows, hidden, generator):
    values = torch.randn(rows, hidden, generator=generator)
    if kind == "heavy tails":  # Student's t with 2 degrees of freedom
        values /= torch.empty(rows, hidden).exponential_(generator=generator).sqrt()
    if kind == "outliers":
        values[:, ::500] *= 1000
    return values


def fp8_errors(peers, device):
    tokens, hidden, generator = 24, 2048, torch.Generator().manual_seed(0)
    sizes = {"experts": 64, "topk": 8, "hidden": hidden, "dtype": torch.bfloat16}
    with make_group(peers, device, invariant=True, **sizes) as group:
        ids = torch.rand(tokens, 64, generator=generator).topk(8).indices.to(device)
        weights = torch.rand(tokens, 8, generator=generator).to(device)
        handle = group.prepare(ids, weights, low_latency=True)
        for kind in ("normal", "heavy tails", "outliers"):
            generator.manual_seed(1 + group.rank)
            results = draw_results(kind, handle.capacity, hidden, generator)
            results = results.to(device, torch.bfloat16)
            for invariant in (False, True):
                exact = group.combine(results, handle, invariant=invariant).float()
                found = group.combine(results, handle, invariant=invariant, fp8=True).float()
                # A block's largest value is exact, so outliers would hide the others' error.
                ordinary = torch.arange(hidden, device=device) % 500 > 0
                error = float((found - exact)[:, ordinary].norm() / exact[:, ordinary].norm())
                if group.rank == 0:
                    print(f"{kind}, {invariant=}: {error:.4f}")
                assert 0.01 < error < 0.028


def test_the_error_of_fp8_combine(on_ranks, device):
    on_ranks(2, fp8_errors, device)


def test_a_group_s_fp8_combine_serves_low_latency_and_layers(device):
    outputs = {}
    for fp8 in (False, True):
        with make_group(None, device, dtype=torch.bfloat16, fp8_combine=fp8) as group:
            mine = batch_of(0, device, torch.bfloat16)
            x = mine.x.clone().requires_grad_()
            recorded = round_trip(group, mine._replace(x=x), low_latency=True)
            recorded.sum().backward()
            assert torch.equal(recorded, round_trip(group, mine, low_latency=True))
            torch.manual_seed(0)
            layer = epflow.MoE(group, 24, low_latency=True).eval()
            with whole_calls() as calls, torch.no_grad():
                outputs[fp8] = (x.grad, round_trip(group, mine), recorded, layer(mine.x))
            assert calls.call_count == 1
    for nth, (exact, found) in enumerate(zip(outputs[False], outputs[True], strict=True)):
        error = (found.float() - exact.float()).norm() / exact.float().norm()
        assert error == 0 if nth < 2 else 0.01 < error < 0.04
