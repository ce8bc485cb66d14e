"""The environment variables of the DeepEP interface."""

import time

import pytest
import torch
import torch.distributed as dist

from deep_ep_cases import Step, environment
from epflow import errors
from epflow.deep_ep import Buffer, _runtime
from test_deep_ep import Comm, low_latency_round_trip


def nodes(peers, device):
    with environment(RANKS_PER_NODE=2, TRANSPORT="peer_memory", SMS=4):
        buffer, step = Buffer(peers), Step(peers, device)
    step.check(low_latency_round_trip(buffer, step), quantized=True)
    rows, ids, weights, _, handle, _ = step.dispatch(buffer)
    step.check(buffer.combine(step.by_token_experts(rows, ids, weights), handle)[0])
    places = [(group.node, group.nodes, group._options["sms"]) for group in buffer.runtime.groups]
    assert places == [(step.rank // 2, 2, 4)] * 2


def test_nodes_and_sms(on_ranks, device):
    on_ranks(3, nodes, device)


def timeout(peers):
    with environment(TIMEOUT=0.2):
        buffer, step = Buffer(peers), Step(peers, torch.device("cpu"))
    # It does not bound the wait for a rank to come to the first call.
    time.sleep(0.4 * step.rank)
    step.dispatch(buffer, num_worst_tokens=30)
    if step.rank == 0:
        start = time.monotonic()
        with pytest.raises(errors.TimeoutError, match="rank 1"):
            step.dispatch(buffer)
        assert time.monotonic() - start < 10
    dist.barrier(peers)


def test_timeout(on_ranks):
    on_ranks(2, timeout)


@pytest.mark.parametrize(
    ("asked", "used"), [("", ["auto"] * 2), ("mpi", ["mpi"] * 2), ("nvshmem", ["nvshmem", "nccl"])]
)
def test_each_regime_gets_a_transport_that_serves_it(monkeypatch, asked, used):
    make, transports = _runtime.Group, []

    def record(*arguments, transport, **options):
        transports.append(transport)
        return make(*arguments, **options)

    monkeypatch.setattr(_runtime, "Group", record)
    with environment(TRANSPORT=asked):
        runtime = Buffer(None, comm=Comm()).runtime
    for max_tokens in (4, 0):
        runtime.group_for(torch.device("cpu"), 2, 1, 128, max_tokens)
    assert transports == used


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TRANSPORT", "ib"), ("RANKS_PER_NODE", "0"), ("SMS", "-1"), ("SMS", "2.5"),
        ("TIMEOUT", "nan"), ("TIMEOUT", "5s"), ("LOW_LATENCY_TOKENS", "all"), ("QUERY_WAITS", "2"),
    ],
)  # fmt: skip
def test_a_bad_value_is_named(name, value):
    message = f"EPFLOW_DEEP_EP_{name} is '{value}'"
    with environment(**{name: value}), pytest.raises(errors.ArgumentError, match=message):
        Buffer(None, comm=Comm())
