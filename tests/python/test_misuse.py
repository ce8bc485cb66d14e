"""Steps that fail on one rank, and tensors used in ways that could give wrong results."""

import contextlib
import functools
import gc

import pytest
import torch
import torch.distributed as dist

import epflow
from epflow import errors
from epflow.grouped import grouped_linear
from exchange_cases import (
    HIDDEN,
    TOPK,
    assert_close,
    batch_of,
    expected_output,
    make_group,
    round_trip,
    run_experts,
)
from test_errors import assert_usable

REGIMES = pytest.mark.parametrize("low_latency", [False, True], ids=["throughput", "latency"])


def overflow(peers, device, form, short_ranks):
    with make_group(peers, device) as group:
        x, ids, weights = batch_of(2 * group.rank, device)
        short = group.rank in short_ranks
        options = {"low_latency": True, "capacity": 1 if short else 200}
        for _ in range(3):
            with pytest.raises(errors.CapacityError if short else errors.PeerError):
                if form == "prepared":
                    rows, handle = group.dispatch(x, handle=group.prepare(ids, weights, **options))
                elif form == "halves":
                    rows, handle = group.dispatch(x, ids, weights, wait=False, **options)
                    group.receive(handle)
                else:
                    rows, handle = group.dispatch(x, ids, record=form == "autograd", **options)
                group.combine(rows, handle)
                group.synchronize()
            dist.barrier(peers)
            if device.type == "cuda":
                # The combine's poll may have found the dispatch's error ahead of its own.
                torch.cuda.synchronize()
                with contextlib.suppress(errors.PeerError, errors.ArgumentError):
                    group.check()
            assert_usable(group, low_latency=True)


@pytest.mark.parametrize("short_ranks", [[0], [0, 1, 2]], ids=["one", "all"])
@pytest.mark.parametrize("form", ["eager", "autograd", "prepared", "halves"])
def test_the_step_after_a_low_latency_overflow_works(on_ranks, device, form, short_ranks):
    on_ranks(3, overflow, device, form, short_ranks)


def combine_after_overflow(peers):
    with make_group(peers, "cpu") as group:
        capacity = 200 if group.rank else 1
        rows, handle = group.dispatch(
            *batch_of(0, "cpu"), low_latency=True, capacity=capacity, wait=False
        )
        with contextlib.nullcontext() if group.rank else pytest.raises(errors.CapacityError):
            group.receive(handle)
        with pytest.raises(errors.PeerError if group.rank else errors.ArgumentError):
            group.combine(rows, handle)
        assert_usable(group, low_latency=True)


def test_a_rank_may_still_make_the_combine_of_an_overflowed_step(on_ranks):
    on_ranks(2, combine_after_overflow)


ARENA_BYTES = 1 << 20


def late_peer(peers, device):
    with make_group(peers, device, arena_bytes=ARENA_BYTES) as group:
        mine = batch_of(2 * group.rank, device)
        handle = group.prepare(mine.ids, capacity=200)
        group.synchronize()
        if group.rank == 0:
            group.set_timeout(0.1)
            with pytest.raises(errors.TimeoutError):
                group.dispatch(mine.x, handle=handle)
                group.synchronize()
            gc.collect()
            fresh = group.empty([200, HIDDEN]).zero_()
            with pytest.raises(errors.OutOfMemoryError, match="until a reset or mask"):
                group.empty([ARENA_BYTES - fresh.nbytes], torch.uint8)
        dist.barrier(peers)
        if group.rank == 1:
            group.set_timeout(1)
            with pytest.raises(errors.TimeoutError):
                group.dispatch(mine.x, handle=handle)
                group.synchronize()
        dist.barrier(peers)
        if group.rank == 0:
            assert not fresh.any()
            del fresh
        gc.collect()
        group.set_timeout(60)
        group.reset()
        assert group.empty([ARENA_BYTES], torch.uint8).nbytes == ARENA_BYTES
        assert_usable(group)


def test_a_late_peer_does_not_write_into_a_new_arena_tensor(on_ranks, device):
    on_ranks(2, late_peer, device)


def overlapping(peers, device, low_latency):
    with make_group(peers, device) as group:
        x, ids, weights = mine = batch_of(2 * group.rank, device)
        options, tokens = {"low_latency": low_latency}, len(x)
        buffer = x.new_zeros(200, HIDDEN)

        def refused(call, bad, message):
            with pytest.raises(errors.PeerError if group.rank else ValueError) as caught:
                call(**({} if group.rank else bad))
                group.synchronize()
            assert group.rank or caught.match(message)

        def dispatch(x=x, **more):
            return group.dispatch(x, ids, weights, out=buffer, **options, **more)

        refused(dispatch, {"x": buffer[-tokens:]}, "output .* overlaps input")
        refused(dispatch, {"totals": buffer[9, :5].view(torch.int32)}, "overlaps receipt")
        _, handle = dispatch()
        rows = run_experts(group, buffer, handle)
        combine = functools.partial(group.combine, rows, handle)
        refused(combine, {"out": rows[:tokens]}, "output .* overlaps input")
        refused(combine, {"out": buffer[1:][:tokens], "addends": [buffer[:tokens]]}, "addends")

        residual = x.clone()
        combine(addends=[residual], identity=residual, out=residual)
        assert_close(residual, x + expected_output(mine))
        # Columns of one buffer interleave, but do not overlap.
        left, right = x.new_zeros(200, 2 * HIDDEN).chunk(2, dim=1)
        _, handle = group.dispatch(left[:tokens].copy_(x), ids, weights, out=right, **options)
        right.copy_(run_experts(group, right, handle))
        assert_close(group.combine(right, handle, out=left[:tokens]), expected_output(mine))
        group.synchronize()


@REGIMES
def test_outputs_overlap_inputs_only_where_that_is_right(on_ranks, device, low_latency):
    on_ranks(2, overlapping, device, low_latency)


def second_derivative(peers, device):
    with make_group(peers, device) as group:
        mine = batch_of(2 * group.rank, device)
        x, weights = mine.x.requires_grad_(), mine.weights.requires_grad_()
        # The first of these is linear in x, so its gradient depends only on the weights.
        for power, first, second in [(1, x, weights), (1, weights, x), (2, x, x)]:
            y, expected = round_trip(group, mine), expected_output(mine)
            (grad,) = torch.autograd.grad(y.pow(power).sum(), first, create_graph=True)
            (right,) = torch.autograd.grad(expected.pow(power).sum(), first)
            torch.testing.assert_close(grad, right, rtol=1e-4, atol=1e-3)
            with pytest.raises(errors.UnavailableError, match="no second derivative"):
                torch.autograd.grad(grad.square().sum(), second, allow_unused=True)
        assert_usable(group)


def test_a_second_derivative_through_the_exchange_is_refused(on_ranks, device):
    on_ranks(2, second_derivative, device)


def assert_same_second_derivatives(ours, plain, *inputs):
    results = []
    for function in (ours, plain):
        leaves = [each.detach().requires_grad_() for each in inputs]
        grads = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
        results.append(torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


SCORES = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("score", SCORES)
def test_the_second_derivative_of_gate_is_right(device, score, renormalize):
    def ours(logits, factors):
        rule = {"score": score, "renormalize": renormalize, "scale": 2.5}
        return epflow.gate(logits, TOPK, expert_scale=factors, **rule)[0]

    def plain(logits, factors):
        weights, ids = SCORES[score](logits).topk(TOPK)
        return 2.5 * factors[ids] * weights / (weights.sum(1, keepdim=True) if renormalize else 1)

    x = batch_of(0, device).x
    assert_same_second_derivatives(ours, plain, x[:, :8], x[0, -8:])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("width", "out"), [(8, 8), (8, 16), (5, 3)])
def test_the_second_derivative_of_grouped_linear_is_right(device, width, out, transposed):
    offsets = torch.tensor([0, 4, 4, 16], dtype=torch.int32, device=device)
    experts = torch.arange(3, device=device).repeat_interleave(offsets.diff())
    generator = torch.Generator().manual_seed(0)
    rows, weight, bias = (
        torch.randn(sizes, generator=generator).to(device) / 2
        for sizes in [(16, width), (3, out, width), (3, out)]
    )
    assert_same_second_derivatives(
        lambda rows, weight, bias: grouped_linear(rows, weight, offsets, bias),
        lambda rows, weight, bias: (weight[experts] * rows[:, None]).sum(2) + bias[experts],
        rows, weight.mT.contiguous().mT if transposed else weight, bias,
    )  # fmt: skip
