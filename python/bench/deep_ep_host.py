"""Times the host's part of each DeepEP call beside the epflow.Group call that does the same work.

    python python/bench/deep_ep_host.py [--device cuda] [--seconds 3]

One rank sends one short row, so that the work itself, which a CPU call includes, is small. A time
is the median over rounds, in which the contenders take turns. An exact dispatch waits for the GPU,
so nothing else should be using that. `Group` has no layout call; the plain form of that one is its
allocations and the library's count.
"""

import argparse
import functools
import itertools
import statistics
import time
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from speed import EXPERTS, TOPK, Call, lap

import epflow
from epflow.deep_ep import Buffer, ElasticBuffer
from epflow.deep_ep._high_throughput import layout

HIDDEN = 128
# Short laps rarely lose the core, and never fill the queue of launches.
MOST_REPEATS = 10
LEAST_ROUNDS = 5


def on_own_stream(call: Call, device: torch.device) -> Call:
    """What `async_finish` asks for, written with torch's streams around the plain call."""
    if device.type != "cuda":
        return call
    stream = torch.cuda.Stream(device)

    def aside() -> None:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()
        stream.record_event()

    return aside


def contenders(device: torch.device) -> dict[str, dict[str, Call]]:
    x = torch.randn(1, HIDDEN).to(device, torch.bfloat16)
    weights, ids = epflow.gate(torch.randn(1, EXPERTS).to(device), TOPK, renormalize=True)
    alone = SimpleNamespace(Get_rank=lambda: 0, Get_size=lambda: 1, allgather=lambda mine: [mine])
    buffer = Buffer(None, comm=alone)
    sizes: dict[str, Any] = {"experts": EXPERTS, "topk": TOPK, "hidden": HIDDEN, "dtype": x.dtype}
    group = epflow.Group(**sizes, device=device)
    decoding = epflow.Group(**sizes, device=device, max_tokens=1, invariant=True)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)

    def our_ll(**options: Any) -> Any:
        return buffer.low_latency_dispatch(x, ids, 1, EXPERTS, **options)

    def plain_ll(**options: Any) -> Any:
        return decoding.dispatch(x, ids, low_latency=True, layout="padded", **options)

    def our_ht(**options: Any) -> Any:
        return buffer.dispatch(
            x, None, per_rank, None, in_rank, per_expert, ids, weights, **options
        )

    def plain_ht(**options: Any) -> Any:
        fields = ["row_ids", "row_weights"]
        return group.dispatch(x, ids, weights, layout="by_token", receipt=fields, **options)

    padded, _, ll, _, _ = our_ll(use_fp8=False)
    rows, _, _, _, ht, _ = our_ht()
    their_ll, their_ht = plain_ll()[1], plain_ht()[1]

    def our_sum(**options: Any) -> Any:
        return buffer.low_latency_combine(padded, ids, weights, ll, **options)

    def plain_sum(**options: Any) -> Any:
        return decoding.combine(padded, their_ll, weights=weights, **options)

    def our_total(**options: Any) -> Any:
        return buffer.combine(rows, ht, **options)

    def plain_total() -> Any:
        return group.combine(rows, their_ht, weighted=False)

    for y in (our_sum()[0], plain_sum(), our_total()[0], plain_total()):
        torch.testing.assert_close(y, x)

    pairs: dict[str, tuple[Any, Call]] = {
        "low_latency_dispatch": (our_ll, lambda: plain_ll(quantize="fp8")),
        "low_latency_combine": (our_sum, plain_sum),
        "dispatch": (our_ht, plain_ht),
        "dispatch, worst case": (
            lambda **options: our_ht(num_worst_tokens=1, **options),
            lambda: plain_ht(capacity=1),
        ),
        "dispatch, with a handle": (
            lambda **options: buffer.dispatch(x, ht, **options),
            lambda: group.dispatch(x, handle=their_ht),
        ),
        "combine": (our_total, plain_total),
    }
    races: dict[str, dict[str, Call]] = {}
    for name, (ours, plain) in pairs.items():
        races[name] = {"deep_ep": ours, "plain": plain}
        races[f"{name}, async"] = {
            "deep_ep": lambda ours=ours: ours(async_finish=True),  # type: ignore[misc]
            "plain": on_own_stream(plain, device),
        }
    races["low_latency_dispatch and its hook"] = {
        "deep_ep": lambda: our_ll(return_recv_hook=True)[4](),
        "plain": lambda: decoding.receive(plain_ll(quantize="fp8", wait=False)[1]),
    }
    races["low_latency_combine and its hook"] = {
        "deep_ep": lambda: our_sum(return_recv_hook=True)[2](),
        "plain": lambda: (plain_sum(wait=False), decoding.receive(their_ll)),
    }
    races["get_dispatch_layout"] = {
        "deep_ep": lambda: buffer.get_dispatch_layout(ids, EXPERTS),
        "plain": lambda: layout(ids, EXPERTS, 1),
    }
    return races


def v2_contenders(device: torch.device) -> dict[str, dict[str, Call]]:
    x = torch.randn(1, HIDDEN).to(device, torch.bfloat16)
    weights, ids = epflow.gate(torch.randn(1, EXPERTS).to(device), TOPK, renormalize=True)
    assert dist.group.WORLD is not None
    buffer = ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=1, hidden=HIDDEN)
    group = epflow.Group(
        experts=EXPERTS, topk=TOPK, hidden=HIDDEN, dtype=x.dtype, device=device, max_tokens=1
    )
    pairs: dict[str, tuple[Any, Call]] = {}
    for expanded, synced in itertools.product((False, True), (True, False)):
        ours = functools.partial(
            buffer.dispatch, x, ids, weights, num_experts=EXPERTS, do_cpu_sync=synced,
            do_expand=expanded, expert_alignment=2,
        )  # fmt: skip
        plain = functools.partial(
            group.dispatch, x, ids, weights, low_latency=not synced, alignment=2,
            layout="packed" if expanded else "by_token",
            receipt=["source_offsets", "row_weights", *([] if expanded else ["row_ids"])],
        )  # fmt: skip
        (rows, _, row_weights, handle, _), (their_rows, theirs) = ours(), plain()
        kind = f"{'expanded' if expanded else 'by token'}{'' if synced else ', no sync'}"
        pairs[f"V2 dispatch, {kind}"] = ours, plain
        pairs[f"V2 cached, {kind}"] = (
            functools.partial(buffer.dispatch, x, handle=handle, do_expand=expanded),
            functools.partial(group.dispatch, x, handle=theirs),
        )
        total = functools.partial(group.combine, their_rows, theirs, weighted=False)
        torch.testing.assert_close(buffer.combine(rows, handle)[0], total())
        pairs[f"V2 combine, {kind}"] = functools.partial(buffer.combine, rows, handle), total
        if synced and not expanded:
            back = functools.partial(group.return_weights, theirs.row_weights, theirs)
            pairs["V2 combine, with weights"] = (
                functools.partial(buffer.combine, rows, handle, row_weights),
                lambda total=total, back=back: (total(), back()),  # type: ignore[misc]
            )
    races: dict[str, dict[str, Call]] = {}
    for name, (ours, plain) in pairs.items():
        races[name] = {"deep_ep": ours, "plain": plain}
        races[f"{name}, async"] = {
            "deep_ep": functools.partial(ours, async_with_compute_stream=True),
            "plain": on_own_stream(plain, device),
        }
    return races


def race(calls: dict[str, Call], device: torch.device, seconds: float) -> dict[str, float]:
    def one_round(repeats: int) -> dict[str, float]:
        return {name: lap(call, repeats, device, host_only=True) for name, call in calls.items()}

    one_round(1)
    end = time.monotonic() + seconds
    affordable = int(seconds * 1e6 / LEAST_ROUNDS / sum(one_round(1).values()))
    repeats = max(1, min(affordable, MOST_REPEATS))
    rounds: list[dict[str, float]] = []
    while len(rounds) < LEAST_ROUNDS or time.monotonic() < end:
        rounds.append(one_round(repeats))
    return {name: statistics.median(each[name] for each in rounds) for name in calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=3, help="for all the timing")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{'microseconds a call':<40}{'deep_ep':>10}{'plain':>10}{'added':>10}")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        races = contenders(options.device) | v2_contenders(options.device)
    finally:
        dist.destroy_process_group()
    for name, calls in races.items():
        times = race(calls, options.device, options.seconds / len(races))
        ours, plain = times["deep_ep"], times["plain"]
        print(f"{name:<40}{ours:10.1f}{plain:10.1f}{ours - plain:10.1f}", flush=True)


if __name__ == "__main__":
    main()
