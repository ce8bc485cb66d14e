"""Seeded steps for the DeepEP interface. Every rank can make every rank's, and so the answers."""

import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from epflow import errors


def environment(**settings):
    values = {f"EPFLOW_DEEP_EP_{name}": str(value) for name, value in settings.items()}
    return mock.patch.dict(os.environ, values)


def refusal_by_rank_0(rank):
    """Gives a function whose call has the `bad` arguments on rank 0 alone, and fails on all."""

    def refused(call, error, message, arguments, **bad):
        if rank == 0:
            with pytest.raises(error, match=message):
                call(**{**arguments, **bad})
        else:
            with pytest.raises(errors.PeerError):
                call(**arguments)

    return refused


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


class Step:
    """Expert e multiplies by `gain(e)`. Rank 0 has `tokens` tokens, and later ranks ever fewer."""

    def __init__(self, peers, device, seed=0, tokens=9, hidden=512, experts=8, topk=3):
        self.rank, self.ranks = dist.get_rank(peers), dist.get_world_size(peers)
        self.device, self.hidden, self.experts = device, hidden, experts
        self.held = torch.arange(experts).tensor_split(self.ranks)
        self.first, self.local = int(self.held[self.rank][0]), len(self.held[self.rank])
        generator = torch.Generator().manual_seed(seed)
        self.batches = []
        for rank in range(self.ranks):
            count = max(tokens - 3 * rank, 0)
            x = torch.randn(count, hidden, generator=generator).bfloat16()
            weights, ids = torch.rand(count, experts, generator=generator).topk(topk)
            ids[torch.rand(count, topk, generator=generator) < 0.15] = -1
            self.batches.append(Batch(x, ids, weights))
        self.own = self.batches[self.rank]
        self.x, self.ids, self.weights = (part.to(device) for part in self.own)

    @staticmethod
    def gain(ids):
        return (ids + 1) / 4

    def received(self):
        """The rows, local ids and weights that a high-throughput dispatch must bring."""
        x, ids, weights = (torch.cat(parts) for parts in zip(*self.batches, strict=True))
        here = torch.isin(ids, self.held[self.rank])
        came = here.any(1)
        return Batch(x[came], torch.where(here, ids - self.first, -1)[came], (weights * here)[came])

    def counts(self):
        ids = self.received().ids
        return [int((ids == expert).sum()) for expert in range(self.local)]

    def in_rank(self):
        return torch.stack([torch.isin(self.own.ids, held).any(1) for held in self.held], 1)

    def by_token_experts(self, rows, ids, weights):
        factor = (self.gain(ids + self.first) * weights * (ids >= 0)).sum(1, keepdim=True)
        return (rows.float() * factor).bfloat16()

    def padded_experts(self, rows):
        ids = torch.arange(self.first, self.first + self.local, device=self.device)
        return (rows.float() * self.gain(ids)[:, None, None]).bfloat16()

    def answer(self, x=None, weights=None):
        x = self.own.x if x is None else x
        weights = self.own.weights if weights is None else weights
        return x.float() * (self.gain(self.own.ids) * weights).sum(1, keepdim=True)

    def check(self, y, quantized=False):
        assert y.dtype == torch.bfloat16 and y.device == self.device
        tolerance = 0.08 if quantized else 0.02
        torch.testing.assert_close(y.float().cpu(), self.answer(), rtol=tolerance, atol=1e-3)

    def dispatch(self, buffer, x=None, **options):
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(
            self.ids, self.experts
        )
        options = {"topk_idx": self.ids, "topk_weights": self.weights, **options}
        return buffer.dispatch(
            self.x if x is None else x, None, per_rank, per_node, in_rank, per_expert, **options
        )


def dequantize(data, scales):
    if scales.dtype == torch.int32:
        exponents = scales.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        scales = torch.exp2(exponents.float() - 127)
    return data.float() * scales.repeat_interleave(128, -1)[..., : data.shape[-1]]


def quantize(x):
    blocks = x.float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2).clamp(min=1e-4) / 448
    return (blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)
