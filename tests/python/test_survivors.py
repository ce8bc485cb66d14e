"""Agreeing on the survivors through a store, as a group on NCCL's GIN does before it masks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from epflow import _survivors, errors
from epflow._deadline import Deadline
from epflow._store_gather import StoreAllGather


def make(ranks):
    store = dist.HashStore()
    return [
        _survivors.Survivors(StoreAllGather(store, rank, ranks, False), rank, ranks)
        for rank in range(ranks)
    ]


def agree(group, callers, dead, seconds=30):
    """Gives the ranks that each caller then gathers from."""

    def call(rank):
        return list(group[rank].agree(dead, Deadline(seconds)).allgather(bytes([rank])))

    with ThreadPoolExecutor(len(callers)) as pool:
        return list(pool.map(call, callers))


def test_named_ranks_are_not_waited_for_and_stay_out():
    group = make(4)
    assert agree(group, [0, 2, 3], bytes([0, 1, 0, 0])) == [[0, 2, 3]] * 3
    for _ in range(2):
        with pytest.raises(errors.AbortedError, match="has been masked"):
            group[1].agree(None, Deadline())
    assert agree(group, [0, 3], bytes([0, 0, 1, 0])) == [[0, 3]] * 2
    assert agree(group, [0, 3], None) == [[0, 3]] * 2
    with pytest.raises(errors.ArgumentError, match="names this rank"):
        group[0].agree(bytes([1, 0, 0, 0]), Deadline())


def test_a_rank_that_does_not_come_is_left_out(monkeypatch):
    monkeypatch.setattr(_survivors, "_MARGIN_SECONDS", 0)
    assert agree(make(3), [1], None, seconds=0.05) == [[1]]
