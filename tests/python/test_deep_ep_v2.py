"""DeepEP V2's ElasticBuffer against plain references."""

import gc
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from deep_ep_cases import Step, assert_same, environment, quantize, refusal_by_rank_0
from epflow import deep_ep, errors
from epflow.deep_ep import ElasticBuffer

M = 12


def make_buffer(peers, **options):
    return ElasticBuffer(peers, num_max_tokens_per_rank=M, hidden=512, **options)


def dispatch(buffer, step, x=None, **options):
    routing = {"topk_idx": step.ids, "topk_weights": step.weights, "num_experts": step.experts}
    *received, event = buffer.dispatch(step.x if x is None else x, **{**routing, **options})
    with event:
        return received


def round_up(value, multiple):
    return -(-value // multiple) * multiple


def expected_routing(step, alignment):
    """Each received token's source and number, its choices' expanded rows, and experts' starts."""
    ids, held = step.received().ids, step.held[step.rank]
    came = [torch.isin(batch.ids, held).any(1).nonzero()[:, 0] for batch in step.batches]
    sources = torch.cat([torch.full_like(tokens, rank) for rank, tokens in enumerate(came)])
    starts = [0, *itertools.accumulate(round_up(count, alignment) for count in step.counts())]
    rows = torch.full_like(ids, -1)
    for expert, count in enumerate(step.counts()):
        rows[ids == expert] = starts[expert] + torch.arange(count)
    return sources, torch.cat(came), rows, starts


def experts(step, rows, ids, weights, handle):
    """Weighted results in either layout, with no wait on the host."""
    if ids is not None:
        return step.by_token_experts(rows, ids, weights)
    places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    local = torch.bucketize(places, handle.psum_num_recv_tokens_per_expert, right=True)
    return (rows.float() * (step.gain(local + step.first) * weights)[:, None]).bfloat16()


def check_handle(step, handle, alignment, expanded, synced):
    sources, tokens, rows, starts = expected_routing(step, alignment)
    counts, topk = step.counts(), step.ids.shape[1]
    aligned = [round_up(count, alignment) for count in counts]
    most = round_up(
        step.ranks * M * min(topk, step.local) + (alignment - 1) * step.local, alignment
    )
    sizes = (len(tokens), starts[-1], aligned) if synced else (step.ranks * M, most, [])
    assert sizes == (
        handle.num_recv_tokens, handle.num_expanded_tokens, handle.num_recv_tokens_per_expert_list
    )  # fmt: skip
    ends = [start + count for start, count in zip(starts, counts, strict=False)]
    assert handle.psum_num_recv_tokens_per_expert.tolist() == (ends if expanded else starts[1:])
    assert handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
    by_source = sources.bincount(minlength=step.ranks).cumsum(0)
    assert_same(handle.psum_num_recv_tokens_per_scaleup_rank, by_source.int())

    metadata = handle.recv_src_metadata
    assert metadata.dtype == torch.int32 and metadata.shape == (sizes[0], 2 + topk)
    metadata = metadata[: len(tokens)].long()
    assert_same(metadata[:, 0], sources * M + tokens)
    assert_same(metadata[:, 1], sources * topk + ((rows >= 0) * torch.arange(topk)).amax(1))
    if expanded:
        assert_same(metadata[:, 2:], rows)
    slots, sent = handle.dst_buffer_slot_idx.cpu(), step.in_rank()
    for rank, held in enumerate(step.held):
        chosen = slots[torch.isin(step.own.ids, held)]
        assert chosen[chosen >= 0].tolist() == [
            step.rank * M + n for n in range(sent[:, rank].sum())
        ]
    return sizes[expanded]


def check_rows(step, received, alignment, quantized):
    rows, ids, weights, handle = received
    expected, (_, _, places, starts) = step.received(), expected_routing(step, alignment)
    wanted = [part.float() for part in quantize(expected.x)] if quantized else [expected.x.float()]
    wanted_weights = expected.weights
    if handle.do_expand:
        assert ids is None
        tokens, taken = (places >= 0).nonzero()[:, 0], places[places >= 0]

        def expand(values):
            return values.new_zeros(starts[-1], *values.shape[1:]).index_copy(0, taken, values)

        wanted = [expand(part[tokens]) for part in wanted]
        wanted_weights = expand(expected.weights[places >= 0])
    else:
        assert_same(ids[: len(expected.ids)], expected.ids)
    for actual, part in zip(rows if quantized else [rows], wanted, strict=True):
        assert_same(actual[: len(part)].float(), part)
    if weights is not None:
        assert_same(weights[: len(wanted_weights)], wanted_weights)


def layouts(peers, device, regime):
    """Rank 3 has no tokens, and the experts do not divide by the ranks."""
    synced = regime == "synced"
    with environment(LOW_LATENCY_TOKENS=M if regime == "low_latency" else M - 1):
        buffer = make_buffer(peers)
    step = Step(peers, device, experts=10)
    data, scales = (part.to(device) for part in quantize(step.own.x))
    for expanded, alignment, aside in itertools.product((False, True), (1, 4), (False, True)):
        totals = torch.ones(step.local, dtype=torch.int32, device=device)
        stream = {"async_with_compute_stream": aside, "allocate_on_comm_stream": aside}
        options = {"do_expand": expanded, "expert_alignment": alignment, **stream}
        received = dispatch(
            buffer, step, do_cpu_sync=synced, cumulative_local_expert_recv_stats=totals,
            do_handle_copy=aside, **options,
        )  # fmt: skip
        rows, ids, weights, handle = received
        assert len(rows) == check_handle(step, handle, alignment, expanded, synced)
        check_rows(step, received, alignment, quantized=False)
        assert totals.tolist() == [1 + count for count in step.counts()]
        assert (handle.topk_idx is not step.ids) == aside and torch.equal(handle.topk_idx, step.ids)

        previous = {"previous_event_before_epilogue": buffer.capture()} if alignment > 1 else {}
        y, returned, event = buffer.combine(
            experts(step, *received), handle, weights, **stream, **previous
        )
        assert (event.event is not None) == aside
        with event:
            pass
        step.check(y)
        assert_same(returned, step.own.weights * (step.own.ids >= 0))

        if ids is not None:
            ids.fill_(7)  # as vLLM overwrites them
        for given in (None, step.weights):
            cached = dispatch(
                buffer, step, (data, scales.T.contiguous().T), handle=handle, topk_idx=None,
                topk_weights=given, use_tma_aligned_col_major_sf=True, do_zero_padding=expanded,
                **options,
            )  # fmt: skip
            assert cached[3] is handle and (cached[2] is None) == (given is None)
            assert cached[0][1].stride() == (1, round_up(len(rows), 4))
            check_rows(step, cached, alignment, quantized=True)
        fresh = dispatch(buffer, step, (data, scales), do_cpu_sync=synced, **options)
        assert fresh[0][1].is_contiguous()
        check_rows(step, fresh, alignment, quantized=True)
    assert [group.max_tokens for group in buffer.runtime.groups] == [M * (regime == "low_latency")]


@pytest.mark.parametrize("regime", ["synced", "low_latency", "high_throughput"])
def test_layouts(on_ranks, device, regime):
    on_ranks(4, layouts, device, regime)


def changing_sizes(peers, device):
    """vLLM's way: M follows the batch, and two micro-batches' handles are alive at once."""
    with environment(LOW_LATENCY_TOKENS=16):
        buffer = ElasticBuffer(peers, None, 0, 64, 512, 3, allow_multiple_reduction=False)
    for max_tokens in (2, 64, 16, 1, 32):
        steps = [Step(peers, device, seed, tokens=max_tokens) for seed in (1, 2)]
        options = {"num_max_tokens_per_rank": max_tokens, "do_cpu_sync": False}
        both = [dispatch(buffer, step, **options) for step in steps]
        for step, received in zip(steps, both, strict=True):
            assert len(received[0]) == step.ranks * max_tokens
            assert received[3]._plan.group.max_tokens == (16 if max_tokens <= 16 else 0)
            step.check(buffer.combine(experts(step, *received), received[3])[0])
    assert len(buffer.runtime.groups) == 2


def test_small_batches_share_one_low_latency_group(on_ranks, device):
    on_ranks(2, changing_sizes, device)


def default_regimes(peers, device):
    buffer = ElasticBuffer(peers, num_max_tokens_per_rank=1024, hidden=64)
    for max_tokens, expanded, room in ((512, False, 512), (1024, False, 0), (1024, True, 1024)):
        step = Step(peers, device, tokens=max_tokens, hidden=64)
        options = {"num_max_tokens_per_rank": max_tokens, "do_expand": expanded}
        received = dispatch(buffer, step, do_cpu_sync=False, **options)
        assert received[3]._plan.group.max_tokens == room
        step.check(buffer.combine(experts(step, *received), received[3])[0])


def test_decoding_takes_low_latency_by_default(on_ranks, device):
    on_ranks(2, default_regimes, device)


def added(terms):
    total = torch.zeros(terms[0].shape)
    for term in terms:
        total += term
    return total.bfloat16()


def expected_sum(step, token, results, biases, partial_sums):
    """`results` is [K, hidden]."""
    places = {}
    for k, expert in enumerate(step.own.ids[token].tolist()):
        if expert >= 0:
            rank = next(rank for rank, held in enumerate(step.held) if expert in held)
            places.setdefault(rank if partial_sums else k, []).append(k)
    order = sorted(places, key=lambda place: places[place][-1])
    terms = [added(results[places[place]]) for place in order]
    return added([torch.zeros(step.hidden), *biases, *terms])


def order_of_summing(peers, device, multiple):
    """Large terms cancel, so that a small one survives only in some orders."""
    buffer = make_buffer(peers, allow_multiple_reduction=multiple)
    step = Step(peers, device, tokens=M, hidden=64, topk=5)
    values = torch.tensor([2.0**30, -(2.0**30), 1, 3, 2.0**8]).bfloat16()
    picks = torch.randint(5, (step.ranks, M, 7, 64), generator=torch.Generator().manual_seed(0))
    results, biases = values[picks].split([5, 2], dim=2)
    sources, tokens, places, _ = expected_routing(step, 4)
    local = results[sources, tokens] * (places >= 0)[..., None]
    biases = biases[step.rank, : len(step.x)].unbind(1)
    for expanded, synced, count in itertools.product((False, True), (False, True), (0, 1, 2)):
        options = {"do_expand": expanded, "do_cpu_sync": synced, "expert_alignment": 4}
        rows, _, _, handle = dispatch(buffer, step, **options)
        x = torch.full(rows.shape, torch.nan, dtype=torch.bfloat16)
        if expanded:
            x[places[places >= 0]] = local[places >= 0]
        else:
            x[: len(local)] = added(local.unbind(1))
        given = tuple(bias.to(device) for bias in biases[:count])
        y = buffer.combine(
            x.to(device), handle, bias=given if count == 2 else next(iter(given), None)
        )[0]
        for token, row in enumerate(y):
            terms = (results[step.rank, token], [bias[token] for bias in biases[:count]])
            assert_same(row, expected_sum(step, token, *terms, multiple or not expanded))


@pytest.mark.parametrize("multiple", [True, False], ids=["partial_sums", "one_sum"])
def test_order_of_summing(on_ranks, device, multiple):
    on_ranks(4, order_of_summing, device, multiple)


def refusals(peers, device):
    """Rank 0 errs and rank 1 does not. Both must hear of it, and stay in step."""
    buffer, step = make_buffer(peers, explicitly_destroy=True), Step(peers, device)
    refused = refusal_by_rank_0(step.rank)
    wrong = errors.ArgumentError
    for synced in (True, False):
        good = {"x": step.x, "topk_idx": step.ids, "topk_weights": step.weights}
        good.update(num_experts=step.experts, do_cpu_sync=synced)
        for _ in ("while the group is being made", "once it exists"):
            refused(buffer.dispatch, TypeError, "num_experts is None", good, num_experts=None)
            *received, _ = buffer.dispatch(**good)
        refused(buffer.dispatch, wrong, "allows 12", good, topk_idx=step.ids.repeat(2, 1))
        refused(buffer.dispatch, wrong, "needs do_expand", good, do_zero_padding=True)
        refused(buffer.dispatch, wrong, "expert_alignment", good, expert_alignment=0)
        refused(buffer.dispatch, TypeError, "dtype", good, topk_weights=step.weights.half())
        refused(buffer.dispatch, TypeError, "dtype", good, topk_idx=step.ids > 0)

        good = {"x": step.x, "handle": received[3]}
        refused(buffer.dispatch, wrong, "must be None", good, topk_idx=step.ids)
        refused(buffer.dispatch, wrong, "do_cpu_sync", good, do_cpu_sync=True)
        refused(buffer.dispatch, wrong, "do_expand is True", good, do_expand=True)
        refused(buffer.dispatch, wrong, "num_experts is 4", good, num_experts=4)
        refused(buffer.dispatch, TypeError, "EPHandle", good, handle=())

        good = {"x": experts(step, *received), "handle": received[3], "topk_weights": received[2]}
        refused(buffer.combine, wrong, "pair", good, bias=(step.x,) * 3)
        refused(buffer.combine, wrong, "bias|addends", good, bias=step.x[1:])
        refused(buffer.combine, wrong, "topk_weights", good, topk_weights=received[2][:, 0])
        refused(buffer.combine, wrong, "rows", good, x=good["x"][1:])
        refused(buffer.combine, TypeError, "EPHandle", good, handle=deep_ep.EPHandle())
        step.check(buffer.combine(**good)[0])

    # Repeated ids overflow rank 0 alone, and rank 1 hears of it in its combine.
    crowded = {"topk_idx": torch.zeros(M, 6, dtype=torch.int64), "num_experts": step.experts}
    x = torch.zeros(M, 512, dtype=torch.bfloat16)
    with pytest.raises(errors.CapacityError if step.rank == 0 else errors.PeerError):
        rows, _, _, handle, _ = buffer.dispatch(x, **crowded, do_cpu_sync=False, do_expand=True)
        buffer.combine(rows, handle)
    check_rows(step, dispatch(buffer, step, do_cpu_sync=False), 1, quantized=False)

    with pytest.raises(AttributeError, match="no engram_fetch"):
        buffer.engram_fetch()
    buffer.destroy()
    with pytest.raises(wrong, match="destroyed"):
        dispatch(buffer, step)


def test_a_refusal_reaches_the_peers(on_ranks):
    on_ranks(2, refusals, torch.device("cpu"))


def domains(peers):
    with environment(RANKS_PER_NODE=2, SMS=6):
        buffer = make_buffer(peers)
        assert deep_ep.get_physical_domain_size(peers) == (2, 2)
    assert buffer.get_physical_domain_size() == (2, 2) and buffer.get_theoretical_num_sms(8, 2) == 6
    assert buffer.get_logical_domain_size() == deep_ep.get_logical_domain_size(peers) == (1, 4)
    assert make_buffer(peers).get_physical_domain_size() == (1, 4)
    unequal = environment(LOW_LATENCY_TOKENS=peers.rank())
    with unequal, pytest.raises(errors.MismatchError, match="LOW_LATENCY_TOKENS"):
        make_buffer(peers)


def test_domains_and_settings(on_ranks):
    on_ranks(4, domains)


def barrier(peers):
    buffer = make_buffer(peers, num_gpu_timeout_secs=1)
    dispatch(buffer, Step(peers, torch.device("cpu")))
    buffer.barrier()
    if peers.rank() == 0:
        with pytest.raises(errors.TimeoutError, match="rank 1"):
            buffer.barrier(with_cpu_sync=True)
    dist.barrier(peers)


def test_the_barrier_waits_for_all_ranks_until_the_deadline(on_ranks):
    on_ranks(2, barrier)


def test_the_size_hint_is_deepeps():
    eight = SimpleNamespace(size=lambda: 8)
    # A dispatched token has 14,336 bytes and 12 * 6 + 4 of metadata, rounded up to 96.
    assert ElasticBuffer.get_buffer_size_hint(eight, 4096, 7168, 6) == 226 << 21
    # In FP8 combine's 6 rows of 14,336 + 64 bytes are the larger.
    assert ElasticBuffer.get_buffer_size_hint(eight, 4096, 7168, 6, True) == 169 << 21


def graphs(peers, device, low_latency_tokens):
    # A group that an earlier test left to the collector would synchronise during a capture.
    gc.collect()
    with environment(LOW_LATENCY_TOKENS=low_latency_tokens):
        buffer, step = make_buffer(peers), Step(peers, device)

    def body():
        ys = []
        for expanded, aside in itertools.product((False, True), repeat=2):
            stream = {"async_with_compute_stream": aside}
            options = {"do_expand": expanded, "expert_alignment": 4, "do_cpu_sync": False}
            received = dispatch(buffer, step, **options, **stream)
            y, _, event = buffer.combine(experts(step, *received), received[3], **stream)
            with event:
                ys.append(y)
        return ys, received[3]

    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step.x.add_(0)
        with pytest.raises(errors.ArgumentError, match="graph capture"):
            body()
    body()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ys, handle = body()
    for seed in (1, 2):
        other = Step(peers, device, seed)
        for name in ("x", "ids", "weights"):
            getattr(step, name).copy_(getattr(other, name))
        graph.replay()
        check_handle(other, handle, 4, expanded=True, synced=False)
        for y in (*ys, *body()[0]):
            other.check(y)


@pytest.mark.parametrize("low_latency_tokens", [M, 0])
def test_graphs(on_ranks, cuda, low_latency_tokens):
    on_ranks(2, graphs, cuda, low_latency_tokens)


def stream_order(peers, device):
    buffer, step = make_buffer(peers), Step(peers, device)
    options = {"topk_idx": step.ids, "num_experts": step.experts, "do_cpu_sync": False}
    options["async_with_compute_stream"] = True
    caller, own, x = torch.cuda.current_stream(), buffer.get_comm_stream(), torch.zeros_like(step.x)
    # Loading a kernel may synchronise, which later on would hide a missing wait.
    rows, _, _, handle, _ = buffer.dispatch(x, do_expand=True, expert_alignment=4, **options)
    buffer.combine(rows, handle)
    buffer.dispatch(x, **options)[4].current_stream_wait()
    torch.cuda._sleep(1)
    expected = step.received().x

    # The call waits for its input, and not for what the caller queues after `previous_event`.
    torch.cuda._sleep(250_000_000)
    x.copy_(step.x)
    previous = buffer.capture()
    torch.cuda._sleep(2_000_000_000)
    rows, _, _, handle, _ = buffer.dispatch(x, previous_event=previous, **options)
    assert torch.cuda.current_stream() == caller != own
    own.synchronize()
    assert not caller.query()
    assert_same(rows[: len(expected)], expected)

    # Nor does a call without host sync wait on the host.
    torch.cuda._sleep(2_000_000_000)
    rows, _, _, handle, _ = buffer.dispatch(x, do_expand=True, expert_alignment=4, **options)
    assert handle.psum_num_recv_tokens_per_scaleup_rank.is_cuda
    y = buffer.combine(rows, handle)[0]
    assert not caller.query()
    assert_same(y, (step.own.x.float() * (step.own.ids >= 0).sum(1, keepdim=True)).bfloat16())


def test_stream_order(on_ranks, cuda):
    on_ranks(1, stream_order, cuda)
