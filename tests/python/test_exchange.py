"""Dispatch and combine on several processes, held to plain torch code."""

import pytest
import torch
import torch.distributed as dist

import epflow
from epflow._outputs import RECEIPT_FIELDS
from exchange_cases import (
    EXPERTS,
    HIDDEN,
    TOPK,
    Batch,
    all_batches,
    assert_close,
    batch_of,
    expected_output,
    expert_slices,
    make_group,
    round_trip,
    rows_of_expert,
    run_experts,
)

regimes = pytest.mark.parametrize("low_latency", [False, True], ids=["throughput", "latency"])


def by_expert(peers, device, low_latency):
    with make_group(peers, device) as group:
        for seed, dtype in enumerate([torch.float32, torch.bfloat16, torch.float16]):
            mine = batch_of(group.rank, device, dtype, seed)
            everything = all_batches(group, dtype=dtype, seed=seed)
            for layout, alignment in [("packed", 1), ("packed", 8), ("padded", 1)]:
                rows, handle = group.dispatch(
                    *mine, low_latency=low_latency, layout=layout, alignment=alignment
                )
                assert all(offset % alignment == 0 for offset in handle.offsets.tolist())
                for local, place in enumerate(expert_slices(handle, layout)):
                    expected = rows_of_expert(everything, group.first_expert + local)
                    assert torch.equal(rows[place], expected)
                if not low_latency and layout == "packed":
                    assert len(rows) == handle.offsets[-1]
                result = group.combine(run_experts(group, rows, handle, layout), handle)
                assert_close(result, expected_output(mine))


@regimes
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_rows_reach_their_experts_and_come_back(on_ranks, ranks, device, low_latency):
    on_ranks(ranks, by_expert, device, low_latency)


def by_token(peers, device, low_latency):
    with make_group(peers, device, max_statistics=2) as group:
        mine, everything = batch_of(group.rank, device), all_batches(group)
        fields = [name for name in RECEIPT_FIELDS if name != "token_rows" or not low_latency]
        totals = torch.ones(group.local_experts, dtype=torch.int32, device=device)
        statistics = torch.tensor([group.rank, 7], dtype=torch.int32, device=device)
        asked = {"receipt": fields, "totals": totals, "statistics": statistics}
        rows, handle = group.dispatch(*mine, low_latency=low_latency, layout="by_token", **asked)
        receipt = handle.receipt
        local_ids = everything.ids - group.first_expert
        here = (local_ids >= 0) & (local_ids < group.local_experts)
        came, count = here.any(1), int(here.any(1).sum())
        assert torch.equal(rows[:count], everything.x[came])
        assert torch.equal(receipt["row_ids"][:count], local_ids.where(here, -1)[came])
        assert torch.equal(receipt["row_weights"][:count], (everything.weights * here)[came])
        assert receipt["source_counts"].sum() == receipt["source_offsets"][-1] == count
        assert receipt["statistics"].tolist() == [[rank, 7] for rank in range(group.ranks)]
        assert torch.equal(totals, handle.counts + 1)
        assert torch.equal(receipt["source_ranges"][..., 0].sum(1).int(), handle.counts)
        assert torch.equal(receipt["token_ranks"].sum(0).int(), receipt["send_counts"])
        assert torch.equal(receipt["token_nodes"][:, 0], (mine.ids >= 0).any(1))

        factors = (receipt["row_ids"] + group.first_expert + 1) * receipt["row_weights"]
        result = group.combine(rows * factors.sum(1, keepdim=True), handle, weighted=False)
        assert_close(result, expected_output(mine))
        returned = group.return_weights(receipt["row_weights"], handle)
        assert torch.equal(returned, mine.weights * (mine.ids >= 0))


@regimes
def test_by_token_layout_and_receipt(on_ranks, device, low_latency):
    on_ranks(3, by_token, device, low_latency)


def quantized(peers, device, low_latency):
    with make_group(peers, device, arena_bytes=1 << 20) as group:
        mine = batch_of(group.rank, device, torch.bfloat16)
        everything = all_batches(group, dtype=torch.bfloat16)
        for quantize in ("fp8", "fp8_pow2", "fp8_ue8m0"):
            for layout, column_major in [("packed", False), ("packed", True), ("padded", True)]:
                form = {"quantize": quantize, "column_major_scales": column_major}
                rows, handle = group.dispatch(*mine, low_latency=low_latency, layout=layout, **form)
                assert rows.dtype == torch.float8_e4m3fn
                scales = handle.scales
                if column_major:
                    assert scales.stride(-2) == 1 and scales.stride(-1) % 4 == 0
                if quantize == "fp8_ue8m0":
                    exponents = torch.cat([scales & 255, scales >> 8 & 255], -1)
                    scales = 2.0 ** (exponents - 127.0)
                values = rows.float() * scales.repeat_interleave(128, -1)[..., :HIDDEN]
                for local, place in enumerate(expert_slices(handle, layout)):
                    expected = rows_of_expert(everything, group.first_expert + local).float()
                    torch.testing.assert_close(values[place], expected, rtol=0.07, atol=1e-4)


@regimes
def test_fp8(on_ranks, device, low_latency):
    on_ranks(3, quantized, device, low_latency)


def cached_handles(peers, device, low_latency):
    with make_group(peers, device) as group:
        mine, everything = batch_of(group.rank, device), all_batches(group)
        prepared = group.prepare(mine.ids, mine.weights, low_latency=low_latency)
        assert group.measure(mine.ids, low_latency=low_latency).counts == prepared.counts.tolist()
        other = batch_of(group.rank, device, seed=1)
        assert_close(round_trip(group, other, low_latency=low_latency), expected_output(other))

        def codes(x):
            return x.to(torch.float8_e4m3fn).view(torch.uint8)

        column_major = mine.x[:, :5].T.contiguous().T
        rows, handle = group.dispatch(codes(mine.x), handle=prepared, scales=column_major)
        for local, place in enumerate(expert_slices(handle, "packed")):
            expected = rows_of_expert(everything, group.first_expert + local)
            assert torch.equal(rows[place], codes(expected))
            assert torch.equal(handle.scales[place], expected[:, :5])
        rows, handle = group.dispatch(mine.x, handle=prepared)
        result = group.combine(run_experts(group, rows, handle), prepared)
        assert_close(result, expected_output(mine))


@regimes
def test_handles_outlive_later_steps_and_carry_scales(on_ranks, device, low_latency):
    on_ranks(3, cached_handles, device, low_latency)


def halves(peers, device):
    with make_group(peers, device) as group:
        batches = [batch_of(group.rank, device, seed=seed) for seed in (0, 1)]
        sent = [group.dispatch(*batch, low_latency=True, wait=False) for batch in batches]
        results = []
        for rows, handle in sent:
            group.receive(handle)
            # The addend is copied for its strides, and the copy is read only by the receive half.
            ones = torch.ones((), device=device).expand(handle.tokens, HIDDEN)
            outputs = run_experts(group, rows, handle)
            results.append(group.combine(outputs, handle, addends=[ones], wait=False))
            torch.full((handle.tokens, HIDDEN), 9.0, device=device)
        for (_, handle), result, batch in zip(sent, results, batches, strict=True):
            group.receive(handle)
            assert_close(result, expected_output(batch) + 1)
        with pytest.raises(ValueError, match="no open call"):
            group.receive(sent[0][1])


def test_two_micro_batches_in_halves(on_ranks, device):
    on_ranks(3, halves, device)


def invariant_output(peers, device, low_latency):
    with make_group(peers, device, invariant=True) as group:
        mine = batch_of(group.rank, device, torch.bfloat16)
        rows, handle = group.dispatch(mine.x, mine.ids, low_latency=low_latency)
        result = group.combine(run_experts(group, rows, handle), handle, weights=mine.weights)
        assert_close(result, expected_output(mine))
        return result.float().tolist()


def test_invariant_mode_gives_the_same_bits_everywhere(on_ranks, device):
    first = on_ranks(1, invariant_output, torch.device("cpu"), False)[0]
    assert on_ranks(3, invariant_output, device, True)[0] == first
    assert on_ranks(4, invariant_output, device, False)[0] == first


def identity_experts(peers, device, low_latency):
    with make_group(peers, device, identity_experts=4) as group:
        x, ids, weights = batch_of(group.rank, device, choices=EXPERTS + 4)
        rows, handle = group.dispatch(x, ids, weights, low_latency=low_latency)
        out = torch.full_like(x, torch.nan)
        outputs = run_experts(group, rows, handle)
        assert group.combine(outputs, handle, identity=x, addends=[x, 2 * x], out=out) is out
        assert_close(out, expected_output(Batch(x, ids.where(ids < EXPERTS, 0), weights)) + 3 * x)


@regimes
def test_identity_experts_and_addends(on_ranks, device, low_latency):
    on_ranks(3, identity_experts, device, low_latency)


def strided(peers, device, low_latency):
    views = [
        lambda tensor: tensor.mT.contiguous().mT,
        lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
        lambda tensor: tensor.repeat_interleave(2, -2)[..., ::2, :],
        lambda tensor: torch.cat([tensor[..., :1], tensor], -1)[..., 1:],
        lambda tensor: torch.cat([tensor, tensor], -2)[..., : tensor.shape[-2], :],
    ]
    with make_group(peers, device) as group:
        mine = batch_of(group.rank, device)
        for view in views:
            for layout in ("packed", "padded"):
                rows, handle = group.dispatch(
                    *map(view, mine), low_latency=low_latency, layout=layout
                )
                result = group.combine(view(run_experts(group, rows, handle, layout)), handle)
                assert_close(result, expected_output(mine))
        expanded = Batch(mine.x[:1].expand_as(mine.x), mine.ids.int(), mine.weights.bfloat16())
        result = round_trip(group, expanded, low_latency=low_latency)
        assert_close(result, expected_output(expanded._replace(weights=expanded.weights.float())))


@regimes
def test_non_contiguous_tensors(on_ranks, device, low_latency):
    on_ranks(3, strided, device, low_latency)


def arena(peers, device):
    size = 1 << 21
    group = make_group(peers, device, arena_bytes=size)
    mine = batch_of(group.rank, device)
    start = group.empty([size], torch.uint8).data_ptr()
    for _ in range(25):  # more than the arena would hold if nothing came back
        rows, handle = group.dispatch(*mine, capacity=200)
        assert start <= rows.data_ptr() < start + size
    outputs = group.empty(rows.shape).copy_(run_experts(group, rows, handle))
    assert_close(group.combine(outputs, handle), expected_output(mine))
    with pytest.raises(MemoryError):
        group.empty([size], torch.uint8)
    del rows, outputs
    hog = group.empty([size // 4 if group.rank == 0 else 1]).fill_(3)
    assert_close(round_trip(group, mine), expected_output(mine))
    group.close()
    del group
    assert (hog == 3).all()


def test_arena(on_ranks, device):
    on_ranks(3, arena, device)


def fewer_experts_than_ranks(peers, device, low_latency):
    with make_group(peers, device, experts=TOPK) as group:
        assert group.local_experts == (group.rank < TOPK)
        mine = batch_of(group.rank, device, choices=TOPK)
        for layout in ("packed", "padded"):
            result = round_trip(group, mine, layout, low_latency=low_latency)
            assert_close(result, expected_output(mine))


@regimes
def test_a_rank_without_experts(on_ranks, device, low_latency):
    on_ranks(4, fewer_experts_than_ranks, device, low_latency)


def with_own_allgather(peers, device):
    def allgather(mine):
        parts = [None] * peers.size()
        dist.all_gather_object(parts, mine, group=peers)
        return b"".join(parts)

    with make_group(epflow.Bootstrap(peers.rank(), peers.size(), allgather), device) as group:
        mine = batch_of(group.rank, device)
        assert_close(round_trip(group, mine), expected_output(mine))


def test_a_bootstrap_of_ones_own(on_ranks, device):
    on_ranks(3, with_own_allgather, device)


def over_nccl(peers, device):
    nccl = dist.new_group([0, 1], backend="nccl")
    if peers.rank() < 2:
        with make_group(nccl, device) as group:
            mine = batch_of(group.rank, device, seed=2)
            assert_close(round_trip(group, mine), expected_output(mine))


def test_a_group_from_nccl(on_ranks, cuda):
    on_ranks(4, over_nccl, cuda)
