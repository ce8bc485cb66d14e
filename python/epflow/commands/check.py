"""Check that an exchange works between the launched ranks, and measure their links.

Start it as your job is started, for example with `torchrun --nproc-per-node 8 -m epflow check`.
Alone, it is one rank. Rank 0 prints the report, and the exit status is 1 if anything failed.
"""

import argparse
import importlib.util
import json
import math
import os
import statistics
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .. import __version__
from ..errors import UnavailableError

if TYPE_CHECKING:
    from .._cluster.job import StageError

_Report = dict[str, Any]

_MOST_RANKS_IN_TABLE = 16
_MOST_SECONDS = 86400


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most {_MOST_SECONDS}")
    return seconds


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda if torch finds a GPU"
    )
    parser.add_argument(
        "--transport", choices=["auto", "peer_memory", "mpi", "nccl", "nccl_gin", "nvshmem"],
        default="auto", help="what carries rows between nodes (default: auto)",
    )  # fmt: skip
    parser.add_argument(
        "--ranks-per-node", type=_count, default=0, metavar="N",
        help="make a node of every N ranks (default: of each host's ranks)",
    )  # fmt: skip
    parser.add_argument(
        "--timeout", type=_seconds, default=20.0, metavar="SECONDS",
        help="how long to wait for a rank (default: 20)",
    )  # fmt: skip
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _topology_lines(report: _Report) -> Iterator[str]:
    from .._cluster.job import name_ranks

    yield "topology:"
    alike: dict[str, list[int]] = {}
    for place in report["ranks"]:
        node = "" if place["node"] is None else f"node {place['node']}, "
        what = f"{node}host {place['host']}, {place['gpu'] or 'cpu'}, torch {place['torch']}"
        alike.setdefault(what, []).append(place["rank"])
    for what, ranks in alike.items():
        yield f"  {name_ranks(ranks)}: {what}"
    gpus = [place["gpu_uuid"] for place in report["ranks"] if place["gpu_uuid"]]
    if len(set(gpus)) < len(gpus):
        yield f"  {len(gpus)} ranks share {len(set(gpus))} GPU(s), which makes them slow"


def _link_lines(report: _Report) -> Iterator[str]:
    ranks, links = range(len(report["ranks"])), report["links"]
    yield f"links, in GB/s ({len(links)} of {len(ranks) ** 2} measured):"
    rates = {
        (each["source"], each["destination"]): each["bytes_per_second"] / 1e9 for each in links
    }
    if 1 < len(ranks) <= _MOST_RANKS_IN_TABLE:
        yield "  from \\ to" + "".join(f"{to:>8}" for to in ranks)
        for source in ranks:
            cells = (f"{rates[source, to]:.2f}" if (source, to) in rates else "-" for to in ranks)
            yield f"  {source:>9}" + "".join(f"{cell:>8}" for cell in cells)
    for kind in dict.fromkeys(each["kind"] for each in links):
        pairs = [(each["source"], each["destination"]) for each in links if each["kind"] == kind]
        source, to = min(pairs, key=lambda pair: rates[pair])
        yield (
            f"  {kind.replace('_', ' '):<15}median {statistics.median(rates[p] for p in pairs):.2f}"
            f", slowest {rates[source, to]:.2f} (rank {source} to rank {to})"
        )


def _lines(report: _Report) -> Iterator[str]:
    yield f"epflow {report['epflow']}"
    if report["ranks"]:
        yield from _topology_lines(report)
    if report["transport"]:
        yield f"transport: {report['transport']}"
    if report["exact"]:
        yield f"exact results: {', '.join(report['exact']).replace('_', ' ')}"
    if report["links"]:
        yield from _link_lines(report)
    if report["round_trips"]:
        yield f"{'round trips, in us:':<26}{'tokens':>7}{'time':>11}{'floor':>11}"
    for trip in report["round_trips"]:
        floor = "-" if trip["floor_seconds"] is None else f"{trip['floor_seconds'] * 1e6:,.1f}"
        regime = trip["regime"].replace("_", " ")
        yield f"  {regime:<24}{trip['tokens']:>7}{trip['seconds'] * 1e6:>11,.1f}{floor:>11}"
    yield "passed" if report["passed"] else "FAILED"


def run(options: argparse.Namespace) -> None:
    if importlib.util.find_spec("torch") is None:
        raise UnavailableError("torch is missing: install it with `pip install torch`")
    from .._cluster.job import Job, StageError
    from .._cluster.stages import Check

    report: _Report = {
        "epflow": __version__, "passed": False, "failures": [], "ranks": [], "transport": None,
        "exact": [], "links": [], "round_trips": [],
    }  # fmt: skip

    def finish(error: "StageError | None") -> None:
        report.update(passed=error is None, failures=error.failures if error else [])
        if job.rank == 0:
            print(json.dumps(report) if options.json else "\n".join(_lines(report)), flush=True)
        # A failure that all ranks know of is said once on each host.
        if error and (job.local_rank == 0 or not error.known_to_all):
            sys.stderr.write(f"epflow check: {error}\n")
            sys.stderr.flush()

    def end_process(error: "StageError") -> None:
        try:
            finish(error)
            job.leave()
        finally:
            os._exit(1)

    job = Job(options.timeout, end_process)
    try:
        Check(job, report, options.device, options.transport, options.ranks_per_node).run()
    except StageError as error:
        finish(error)
        job.leave()
        raise SystemExit(1) from None
    finish(None)
