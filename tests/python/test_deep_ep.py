"""DeepEP's interface beyond what the frameworks call: shapes, options, errors and streams."""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from deep_ep_cases import Step, assert_same, dequantize, refusal_by_rank_0
from epflow import errors
from epflow.deep_ep import Buffer, Config, EventOverlap

MAX_TOKENS = 12


class Comm:
    """The part of an mpi4py communicator that a buffer uses."""

    def __init__(self, peers=None, ranks=1):
        self.peers, self.ranks = peers, peers.size() if peers else ranks

    def Get_rank(self):
        return self.peers.rank() if self.peers else 0

    def Get_size(self):
        return self.ranks

    def allgather(self, mine):
        parts = [mine] * self.ranks
        if self.peers:
            dist.all_gather_object(parts, mine, self.peers)
        return parts


@pytest.mark.parametrize(
    ("ranks", "experts", "tokens", "dtype"),
    [(3, 8, 50, torch.int64), (16, 64, 50, torch.int32), (2, 4, 0, torch.int64)],
)
def test_layout(device, ranks, experts, tokens, dtype):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(-2, experts + 2, (tokens, 5), generator=generator, dtype=dtype)
    per_rank, per_node, per_expert, in_rank, event = Buffer(
        None, comm=Comm(ranks=ranks)
    ).get_dispatch_layout(ids.to(device), experts)
    held = torch.arange(experts).tensor_split(ranks)
    expected = torch.stack([torch.isin(ids, each).any(1) for each in held], 1)
    assert_same(in_rank, expected)
    assert_same(per_rank, expected.sum(0).int())
    assert_same(per_expert, (ids.flatten()[:, None] == torch.arange(experts)).sum(0).int())
    if ranks > 8:
        assert_same(per_node, expected.view(tokens, -1, 8).any(2).sum(0).int())
    else:
        assert per_node is None
    assert event.event is None


def high_throughput_options(peers, device):
    buffer = Buffer(None, comm=Comm(peers))
    step = Step(peers, device, tokens=6, hidden=136)
    expected = step.received()
    count = len(expected.x)

    rows, ids, weights, counts, handle, _ = step.dispatch(buffer, topk_idx=None, topk_weights=None)
    assert_same(rows, expected.x)
    assert (ids, weights, counts) == (None, None, step.counts())
    came = [torch.isin(batch.ids, step.held[step.rank]).any(1) for batch in step.batches]
    assert_same(handle[0][:, step.rank], torch.stack([c.sum() for c in came]).cumsum(0).int())
    assert_same(handle[3], torch.cat([c.nonzero()[:, 0] for c in came]).int())

    rows, ids, weights, counts, handle, _ = step.dispatch(buffer, num_worst_tokens=20)
    assert counts == [] and len(rows) == len(ids) == len(weights) == 20
    for actual, wanted in zip((rows, ids, weights), expected, strict=True):
        assert_same(actual[:count], wanted)
    assert (ids[count:] == -1).all()

    # Column-major int32 scales, each of which repeats its row's first value.
    data = step.x.to(torch.float8_e4m3fn)
    scales = step.x[:, 0].mul(99).int().repeat(2, 1).T
    (data, scales), *rest, _ = buffer.dispatch((data, scales), handle=handle)
    assert rest == [None] * 4
    assert_same(data[:count].float(), expected.x.to(torch.float8_e4m3fn).float())
    assert_same(scales[:count], expected.x[:, :1].mul(99).int().expand(-1, 2))

    copies = step.in_rank().sum(1, keepdim=True)
    y, sums, _ = buffer.combine(rows, handle, torch.ones_like(weights), bias=(step.x, step.x))
    assert_same(y, (step.own.x.float() * (copies + 2)).bfloat16())
    assert_same(sums, copies.float().expand(-1, 3))
    assert len(buffer.runtime.groups) == 1


def test_high_throughput_options(on_ranks, device):
    on_ranks(3, high_throughput_options, device)


def low_latency_options(peers, device):
    buffer = Buffer(peers)
    step = Step(peers, device, hidden=1024)
    capacity = step.ranks * MAX_TOKENS
    totals = torch.ones(step.local, dtype=torch.int32, device=device)
    for ue8m0, count in ((False, 8), (True, 2)):
        (data, scales), *_ = buffer.low_latency_dispatch(
            step.x, step.ids, MAX_TOKENS, step.experts, totals, round_scale=True, use_ue8m0=ue8m0
        )
        assert data.shape == (step.local, capacity, 1024) and data.dtype == torch.float8_e4m3fn
        assert scales.shape == (step.local, capacity, count)
        assert scales.stride() == (capacity * count, 1, capacity)
        assert scales.dtype == (torch.int32 if ue8m0 else torch.float32)
    assert totals.tolist() == [1 + 2 * count for count in step.counts()]

    rows, _, handle, event, hook = buffer.low_latency_dispatch(
        step.x, step.ids, MAX_TOKENS, step.experts, use_fp8=False
    )
    assert event.event is None and hook is None
    sources, ranges, *sizes = handle
    assert sizes == [MAX_TOKENS, 1024, step.experts]
    assert sources.dtype == torch.int32 and ranges.dtype == torch.int64
    sources, ranges, received = sources.cpu(), ranges.tolist(), rows.cpu()
    for expert in range(step.local):
        for batch, packed in zip(step.batches, ranges[expert], strict=True):
            first, count = divmod(packed, 1 << 32)
            tokens = (batch.ids == step.first + expert).nonzero()[:, 0]
            assert_same(sources[expert, first : first + count], tokens.int())
            assert_same(received[expert, first : first + count], batch.x[tokens])

    staged = buffer.get_next_low_latency_combine_buffer(handle)
    assert staged.stride() == (capacity * 1040, 1040, 1)
    staged.copy_(step.padded_experts(rows))
    step.check(buffer.low_latency_combine(rows, step.ids, step.weights, handle, zero_copy=True)[0])


def test_low_latency_options(on_ranks, device):
    on_ranks(2, low_latency_options, device)


def low_latency_round_trip(buffer, step, max_tokens=MAX_TOKENS, **modes):
    rows, _, handle, event, hook = buffer.low_latency_dispatch(
        step.x, step.ids, max_tokens, step.experts, **modes
    )
    with event:
        hook and hook()
    results = step.padded_experts(dequantize(*rows))
    y, event, hook = buffer.low_latency_combine(results, step.ids, step.weights, handle, **modes)
    with event:
        hook and hook()
    return y


def other_widths(peers, device):
    step = Step(peers, device, hidden=136)
    for modes in ({}, {"async_finish": True}, {"return_recv_hook": True}):
        buffer = Buffer(peers)
        # The first wider combine goes in parts, and moves later steps to a wider group.
        for width, groups in ((40, 1), (680, 2), (680, 2)):
            rows, _, handle, _, _ = buffer.low_latency_dispatch(
                step.x, step.ids, MAX_TOKENS, step.experts, use_fp8=False
            )
            results = step.padded_experts(rows).repeat(1, 1, 5)[..., :width]
            y, event, hook = buffer.low_latency_combine(
                results, step.ids, step.weights, handle, **modes
            )
            with event:
                hook and hook()
            expected = step.answer().repeat(1, 5)[:, :width]
            torch.testing.assert_close(y.float().cpu(), expected, rtol=0.02, atol=1e-3)
            assert len(buffer.runtime.groups) == groups
        assert handle.plan.group is buffer.runtime.groups[1]


def test_low_latency_combine_takes_the_width_of_its_input(on_ranks, device):
    on_ranks(2, other_widths, device)


def growth(peers, device):
    buffer = Buffer(peers, 1 << 40, 1 << 40, explicitly_destroy=True)
    assert buffer.runtime.groups == []
    small = Step(peers, device, hidden=7)
    rows, ids, weights, _, handle, _ = small.dispatch(buffer)
    large = Step(peers, device, hidden=2880, experts=20, topk=13)
    for step, max_tokens, groups in ((small, 9, 2), (large, 10, 3), (large, 9, 3), (small, 11, 4)):
        step.check(low_latency_round_trip(buffer, step, max_tokens), quantized=True)
        assert len(buffer.runtime.groups) == groups
    assert_same(large.dispatch(buffer)[0], large.received().x)
    small.check(buffer.combine(small.by_token_experts(rows, ids, weights), handle)[0])
    assert all(group.total_window_bytes < 4 << 20 for group in buffer.runtime.groups[1:4])

    buffer.destroy()
    with pytest.raises(errors.ArgumentError, match="destroyed"):
        buffer.combine(rows, handle)


def test_new_shapes_leave_old_handles_valid(on_ranks, device):
    on_ranks(2, growth, device)


def refusals(peers):
    """Rank 0 errs and rank 1 does not. Both must hear of it, and stay in step."""
    buffer, step = Buffer(peers), Step(peers, torch.device("cpu"))
    refused = refusal_by_rank_0(step.rank)
    wrong = errors.ArgumentError
    call = buffer.low_latency_dispatch
    good = {"x": step.x, "topk_idx": step.ids, "num_experts": step.experts, "use_fp8": False}
    good["num_max_dispatch_tokens_per_rank"] = MAX_TOKENS
    for _ in ("while the group is being made", "once it exists"):
        refused(call, TypeError, "x is of type", good, x=None)
        rows, _, handle, _, _ = call(**good)
    refused(call, wrong, "18 tokens", good, topk_idx=step.ids.repeat(2, 1))
    refused(call, errors.UnavailableError, "use_nvfp4", good, use_nvfp4=True, x_global_scale=step.x)
    refused(call, wrong, "round_scale", good, use_fp8=True, use_ue8m0=True)
    refused(call, wrong, "both set", good, async_finish=True, return_recv_hook=True)
    refused(call, TypeError, "dtype", good, topk_idx=step.ids.float())

    call = buffer.low_latency_combine
    good = {"x": step.padded_experts(rows), "topk_idx": step.ids, "topk_weights": step.weights}
    good["handle"] = handle
    refused(call, errors.UnavailableError, "use_logfmt", good, use_logfmt=True)
    good.update(overlap=False, src_signals=None, comp_signal=None, block_m=64, num_sms=3)
    refused(call, errors.UnavailableError, "single-batch overlap", good, overlap=True)
    refused(call, wrong, "get_next_low_latency_combine_buffer", good, zero_copy=True)
    refused(call, TypeError, "very object", good, handle=tuple(handle))
    refused(call, TypeError, "topk_weights", good, topk_weights=None)
    with pytest.warns(UserWarning, match="combine_wait_recv_cost_stats"):
        step.check(call(**good, combine_wait_recv_cost_stats=torch.zeros(2, dtype=torch.int64))[0])

    for sizing in ({}, {"num_worst_tokens": 30}):
        good = {"buffer": buffer, **sizing}
        refused(step.dispatch, wrong, "go together", good, topk_weights=None)
        refused(step.dispatch, wrong, "expert_alignment", good, expert_alignment=0)
        rows, ids, weights, _, handle, _ = step.dispatch(**good)
    refused(buffer.dispatch, wrong, "None", {"x": step.x, "handle": handle}, topk_idx=step.ids)
    good = {"x": step.by_token_experts(rows, ids, weights), "handle": handle}
    good["topk_weights"] = weights
    refused(buffer.combine, wrong, "pair", good, bias=(step.x,) * 3)
    refused(buffer.combine, TypeError, "very object", good, handle=None)
    step.check(buffer.combine(**good)[0])
    with pytest.raises(errors.CapacityError):
        step.dispatch(buffer, num_worst_tokens=1)


def test_a_refusal_reaches_the_peers(on_ranks):
    on_ranks(2, refusals)


def masks(peers, device, announced):
    """Rank 1 stalls and comes back. The way back is vLLM's."""
    buffer, step = Buffer(peers, enable_shrink=True), Step(peers, device)
    wide, without = Step(peers, device, hidden=1024), Step(peers, device)
    without.own.weights.masked_fill_(torch.isin(step.own.ids, step.held[1]), 0)
    status = torch.full((3,), 7, dtype=torch.int32, device=device)

    def masked():
        buffer.low_latency_query_mask_buffer(status)
        return status.tolist()

    for each in (step, wide):
        each.check(low_latency_round_trip(buffer, each), quantized=True)
    assert masked() == [0, 0, 0]
    dist.barrier(peers)
    if step.rank != 1:
        if announced:
            buffer.low_latency_update_mask_buffer(1, True)
        else:
            buffer.runtime.groups[1].set_timeout(1)
            # On CUDA the step may return before its kernels give up.
            with contextlib.suppress(errors.TimeoutError):
                low_latency_round_trip(buffer, wide).cpu()
            # The deadline also bounds the survivors' barrier, which is slow on a shared GPU.
            buffer.runtime.groups[1].set_timeout(100)
        assert masked() == [0, 1, 0]
        without.check(low_latency_round_trip(buffer, step), quantized=True)
        with pytest.raises(errors.UnavailableError, match="unmasked alone"):
            buffer.low_latency_update_mask_buffer(1, False)
        with pytest.raises(errors.UnavailableError, match="are masked"):
            low_latency_round_trip(buffer, step, MAX_TOKENS + 1)
    for _ in ("with a masked rank", "with none"):
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        assert masked() == [0, 0, 0]
        for each in (step, wide):
            each.check(low_latency_round_trip(buffer, each), quantized=True)


@pytest.mark.parametrize("announced", [False, True])
def test_masks(on_ranks, device, announced):
    on_ranks(3, masks, device, announced)


def late_peer(peers, device, ending):
    """Rank 0 queues its last call and ends at once, while that call still waits for rank 1."""
    buffer = Buffer(peers, explicitly_destroy=True, enable_shrink=True)
    step = Step(peers, device)
    step.check(low_latency_round_trip(buffer, step), quantized=True)
    dist.barrier(peers)
    if step.rank == 1:
        time.sleep(1.5)
    y = low_latency_round_trip(buffer, step)
    if ending == "drop":
        del buffer
    else:
        getattr(buffer, ending)()
    step.check(y, quantized=True)


@pytest.mark.parametrize("ending", ["destroy", "drop", "low_latency_clean_mask_buffer"])
def test_queued_calls_finish_for_a_late_peer(on_ranks, cuda, ending):
    on_ranks(2, late_peer, cuda, ending)


def graphs(peers, device):
    # A group that an earlier test left to the collector would synchronise during a capture.
    gc.collect()
    buffer, step = Buffer(peers), Step(peers, device)

    def body():
        modes = ({}, {"async_finish": True}, {"return_recv_hook": True})
        ys = [low_latency_round_trip(buffer, step, **mode) for mode in modes]
        *received, _, handle, event = step.dispatch(buffer, num_worst_tokens=20, async_finish=True)
        event.current_stream_wait()
        return [*ys, buffer.combine(step.by_token_experts(*received), handle)[0]]

    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step.x.add_(0)
        with pytest.raises(errors.ArgumentError, match="graph capture"):
            low_latency_round_trip(buffer, step)
        with pytest.raises(errors.ArgumentError, match="graph capture"):
            buffer.dispatch(
                step.x, num_tokens_per_expert=step.ids.new_empty(step.experts), topk_idx=step.ids,
                topk_weights=step.weights, num_worst_tokens=20, async_finish=True,
            )  # fmt: skip
    body()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ys = body()
    for seed in (1, 2):
        other = Step(peers, device, seed)
        for name in ("x", "ids", "weights"):
            getattr(step, name).copy_(getattr(other, name))
        graph.replay()
        for y in (*ys, *body()):
            other.check(y, quantized=True)


def test_graphs(on_ranks, cuda):
    on_ranks(2, graphs, cuda)


def stream_order(peers, device):
    buffer, step = Buffer(peers), Step(peers, device)
    handle = step.dispatch(buffer)[4]
    buffer.dispatch(step.x, handle=handle, async_finish=True)[5].current_stream_wait()
    caller, own, x = torch.cuda.current_stream(), buffer.get_comm_stream(), torch.zeros_like(step.x)
    # About a second, which outlasts the other processes' time slices on a shared GPU.
    delay = 2_000_000_000
    # Loading a kernel may synchronise, which later on would hide a missing wait.
    negated = -step.x
    torch.cuda._sleep(1)

    # The call waits for its input, and not for what the caller queues after `previous_event`.
    torch.cuda._sleep(delay // 8)
    x.copy_(step.x)
    previous = buffer.capture()
    torch.cuda._sleep(delay)
    rows = buffer.dispatch(x, handle=handle, previous_event=previous, async_finish=True)[0]
    assert torch.cuda.current_stream() == caller != own
    own.synchronize()
    assert not caller.query()
    assert_same(rows, step.received().x)

    # A synchronous call follows an asynchronous one that nobody has waited for.
    with torch.cuda.stream(own):
        torch.cuda._sleep(delay // 8)
    rows = buffer.dispatch(negated, handle=handle, async_finish=True)[0]
    copies = step.in_rank().sum(1, keepdim=True)
    assert_same(buffer.combine(rows, handle)[0], (-step.own.x.float() * copies).bfloat16())


def test_stream_order(on_ranks, cuda):
    on_ranks(1, stream_order, cuda)


def test_size_hints_are_deepeps():
    assert Buffer.get_low_latency_rdma_size_hint(128, 3072, 8, 288) == 920_127_872
    assert Config().get_nvl_buffer_size_hint(14336, 8) == 80 * (20 + 256 * 16392) + 64
    assert Config().get_rdma_buffer_size_hint(14336, 8) == 0
    assert Config().get_rdma_buffer_size_hint(14336, 16) == 40 * (72 + 258 * 16408) + 64


def test_scratch_keeps_its_contents_as_it_grows():
    buffer = Buffer(None, comm=Comm())
    buffer.get_local_buffer_tensor(torch.int32, torch.Size([2, 3]), offset=8).fill_(7)
    grown = buffer.get_local_buffer_tensor(torch.int32, torch.Size([1 << 20]))
    assert grown[:9].tolist() == [0, 0, *[7] * 6, 0]
    assert not buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).any()


def test_events():
    with pytest.raises(errors.ArgumentError, match="async_finish"):
        EventOverlap().current_stream_wait()
    event, runs = Buffer.capture(), []
    event.register_hook_after_wait(lambda: runs.append(1))
    event.current_stream_wait()
    with event(release_handle=True):
        assert event.event is not None
    assert runs == [1] and event.event is None


def test_constructor_errors():
    with pytest.raises(errors.ArgumentError, match="both None"):
        Buffer(None)
    with pytest.raises(errors.ArgumentError, match="explicitly_destroy"):
        Buffer(None, comm=Comm()).destroy()
    with pytest.raises(errors.ArgumentError, match="enable_shrink"):
        Buffer(None, comm=Comm()).low_latency_clean_mask_buffer()


def test_the_compat_package_gives_deepeps_name():
    code = (
        "import deep_ep, epflow.deep_ep as ours; from deep_ep.utils import EventHandle; "
        "from deep_ep.buffer import Buffer; assert Buffer is deep_ep.Buffer is ours.Buffer; "
        "assert EventHandle is ours.EventHandle and deep_ep.Config is ours.Config"
    )
    folder = Path(__file__).parents[2] / "compat" / "deep_ep"
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": path}, check=True)


def test_the_host_benchmark_runs(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "python" / "bench")
    monkeypatch.setattr(sys, "argv", ["deep_ep_host.py", "--seconds", "0.1"])
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    importlib.import_module("deep_ep_host").main()
    rows = [line.rsplit(maxsplit=3) for line in capsys.readouterr().out.splitlines()[1:]]
    assert {"dispatch", "combine, async", "get_dispatch_layout"} < {row[0] for row in rows}
    assert all(float(ours) > 0 and float(plain) > 0 for _, ours, plain, _ in rows)
