"""Random routings, and plain torch code that says what the exchange must give."""

from typing import NamedTuple
from unittest import mock

import torch

import epflow

EXPERTS, TOPK, HIDDEN, MAX_TOKENS = 10, 3, 136, 24
TOKENS = (17, 0, 24, 5)


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def batch_of(rank, device, dtype=torch.float32, seed=0, choices=EXPERTS):
    """Any rank can make any rank's batch."""
    generator = torch.Generator().manual_seed(seed * 100 + rank)
    tokens = TOKENS[(rank + seed) % len(TOKENS)]
    x = torch.randn(tokens, HIDDEN, generator=generator)
    ids = torch.rand(tokens, choices, generator=generator).topk(TOPK).indices
    ids[torch.rand(ids.shape, generator=generator) < 0.15] = -1
    weights = torch.rand(tokens, TOPK, generator=generator)
    return Batch(x.to(device, dtype), ids.to(device), weights.to(device))


def whole_calls():
    """A context that counts the calls of `epf_layer`."""
    return mock.patch.object(epflow._native, "layer", wraps=epflow._native.layer)


def make_group(peers, device, **changes):
    sizes = {"experts": EXPERTS, "topk": TOPK, "hidden": HIDDEN, "max_tokens": MAX_TOKENS}
    limits = {"window_bytes": 1 << 20, "timeout": 60}
    return epflow.Group(peers, device=device, **{**sizes, **limits, **changes})


def all_batches(group, **options):
    """Every rank's tokens in rank order."""
    batches = [batch_of(rank, group.device, **options) for rank in range(group.ranks)]
    return Batch(*map(torch.cat, zip(*batches, strict=True)))


def rows_of_expert(everything, expert):
    return everything.x[(everything.ids == expert).nonzero()[:, 0]]


def expert_slices(handle, layout):
    """An index into the received array for each local expert."""
    counts, offsets = handle.counts.tolist(), handle.offsets.tolist()
    if layout == "padded":
        return [(local, slice(count)) for local, count in enumerate(counts)]
    return [slice(start, start + count) for start, count in zip(offsets, counts, strict=False)]


def run_experts(group, rows, handle, layout="packed"):
    """Expert e multiplies by e + 1. It makes no host wait, and is differentiable."""
    if layout == "padded":
        local = torch.arange(group.local_experts, device=rows.device)[:, None]
    else:
        places = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
        local = (places[:, None] >= handle.offsets[1:]).sum(1)
    return rows * (local + group.first_expert + 1)[..., None].to(rows.dtype)


def expected_output(batch):
    return batch.x.float() * (batch.weights * (batch.ids + 1)).sum(1, keepdim=True)


def round_trip(group, batch, layout="packed", **options):
    rows, handle = group.dispatch(*batch, layout=layout, **options)
    return group.combine(run_experts(group, rows, handle, layout), handle)


def assert_close(actual, expected):
    tolerance = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}[actual.dtype]
    torch.testing.assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance)
