"""The check's stages. Each adds to the report, so that a failure leaves what came before it."""

import functools
import importlib
import socket
import statistics
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .. import __version__, errors
from ..group import Group
from . import links
from .job import Job, StageError, name_ranks
from .workload import DTYPE, HIDDEN, LOCAL_EXPERTS, ROW_BYTES, TOPK, Rows, Step, differing_rows

Report = dict[str, Any]

_DECODE_TOKENS = 128
_PREFILL_TOKENS = {"cpu": 256, "cuda": 4096}
# Enough that a step's fixed costs are small beside its bytes' time.
_LINK_TOKENS = {"cpu": 1024, "cuda": 8192}
_LINKS_SECONDS = 20.0
_BATCH_SECONDS = 0.01
_BATCHES, _MOST_STEPS = 3, 100


def _start_mpi() -> ModuleType:
    try:
        # After a failure, MPI_Finalize would wait for a silent rank without end.
        importlib.import_module("mpi4py").rc.finalize = False
        return importlib.import_module("mpi4py.MPI")  # which calls MPI_Init
    except ImportError as error:
        raise errors.UnavailableError(f"the mpi transport needs mpi4py: {error}") from error


class Check:
    def __init__(
        self, job: Job, report: Report, device: str | None, transport: str, ranks_per_node: int
    ) -> None:
        self._job, self._report = job, report
        self._device_type, self._transport, self._ranks_per_node = device, transport, ranks_per_node
        self._regimes = ["low_latency"] + ["high_throughput"] * (transport != "nvshmem")
        self._group: Group
        self._mpi: ModuleType | None = None

    def run(self) -> None:
        self._job.connect()
        self._compare_ranks()
        self._create_group()
        for regime in self._regimes:
            self._verify(regime)
        self._measure_links()
        self._time_round_trip("low_latency", 1)
        for regime in self._regimes:
            self._time_round_trip(regime, self._tokens_of(regime))
        self._run("close the group", self._group.close)
        if self._mpi is not None:
            self._job.run("finalize MPI", self._mpi.Finalize)

    def _run(self, stage: str, work: Callable[[], Any]) -> list[Any]:
        def naming_silent_ranks() -> Any:
            try:
                return work()
            except errors.TimeoutError as error:
                if silent := self._group.silent_ranks():
                    raise errors.TimeoutError(
                        f"{name_ranks(silent)} stayed silent for {self._job.timeout:g} seconds"
                    ) from error
                raise

        return self._job.run(stage, naming_silent_ranks)

    def _tokens_of(self, regime: str) -> int:
        return _DECODE_TOKENS if regime == "low_latency" else _PREFILL_TOKENS[self._device.type]

    # ---- topology ----

    def _open_device(self) -> dict[str, Any]:
        has_gpu = torch.cuda.is_available()
        self._device, name, uuid = torch.device("cpu"), None, None
        if self._device_type == "cuda" and not has_gpu:
            raise errors.UnavailableError(f"torch {torch.__version__} finds no GPU")
        if self._device_type != "cpu" and has_gpu:
            # A launcher may show each rank only its own GPU.
            self._device = torch.device("cuda", self._job.local_rank % torch.cuda.device_count())
            torch.cuda.set_device(self._device)
            properties = torch.cuda.get_device_properties(self._device)
            name, uuid = properties.name, str(properties.uuid)
        self._rows = Rows(self._device)
        place = {"rank": self._job.rank, "host": socket.gethostname(), "node": None}
        shared = {
            "epflow": __version__,
            "the device": self._device.type,
            "--transport": self._transport,
            "--ranks-per-node": self._ranks_per_node or "not given",
        }
        gpu = {"device": str(self._device), "gpu": name, "gpu_uuid": uuid}
        return {"place": {**place, **gpu, "torch": str(torch.__version__)}, "shared": shared}

    def _compare_ranks(self) -> None:
        found = self._job.run("find every rank and its device", self._open_device)
        self._report["ranks"] = [each["place"] for each in found]
        differences = {}
        for rank, each in enumerate(found):
            for name, first in found[0]["shared"].items():
                if (value := each["shared"].get(name)) != first:
                    differences[rank] = f"{name} is {value}, but {first} on rank 0"
        if differences:
            raise StageError("find the same settings on all ranks", differences, known_to_all=True)

    def _open_group(self) -> int:
        job, ranks = self._job, self._job.ranks
        hosts = {place["host"] for place in self._report["ranks"]}
        needs_mpi = self._transport == "mpi" or (self._transport == "auto" and len(hosts) > 1)
        if needs_mpi and self._device.type == "cpu" and job.launcher in ("mpirun", "srun"):
            self._mpi = _start_mpi()
        window_bytes = arena_bytes = 0
        if "high_throughput" in self._regimes:
            window_bytes = max(64 << 20, 8 * ranks * ROW_BYTES)
            arena_bytes = self._tokens_of("high_throughput") * TOPK * ROW_BYTES * 5 // 4
        self._group = Group(
            job.bootstrap, experts=ranks * LOCAL_EXPERTS, topk=TOPK, hidden=HIDDEN, dtype=DTYPE,
            device=self._device, max_tokens=_DECODE_TOKENS, window_bytes=window_bytes,
            arena_bytes=arena_bytes, timeout=job.timeout, transport=self._transport,
            node=1 + job.rank // self._ranks_per_node if self._ranks_per_node else 0,
        )  # fmt: skip
        return self._group.node

    def _create_group(self) -> None:
        self._nodes = self._job.run("create a group", self._open_group)
        self._report["transport"] = self._group.transport
        for place, node in zip(self._report["ranks"], self._nodes, strict=True):
            place["node"] = node

    # ---- exact results ----

    def _verify(self, regime: str) -> None:
        """The third step reuses the first one's buffers."""
        ranks, most = self._job.ranks, self._tokens_of(regime)
        uneven = [most * rank // max(ranks - 1, 1) if ranks > 1 else 3 for rank in range(ranks)]

        def verify(number: int, tokens: list[int]) -> None:
            step = Step(self._group, self._rows, tokens, regime == "low_latency", number)
            step.verify(in_arena=number % 2 == 0)

        first = 4 * self._regimes.index(regime)
        for number, tokens in enumerate([[most] * ranks, [most] * ranks, uneven], first):
            stage = f"exchange rows in {regime.replace('_', ' ')}"
            self._run(stage, functools.partial(verify, number, tokens))
        self._report["exact"].append(regime)

    # ---- times ----

    def _time(self, stage: str, step: Callable[[], object]) -> float:
        """The seconds of a step, on the slowest rank."""

        def batches(count: int, steps: int) -> float:
            step()  # ranks leave the store's all-gather at different times
            self._group.synchronize()
            times = []
            for _ in range(count):
                start = time.perf_counter()
                for _ in range(steps):
                    step()
                self._group.synchronize()
                times.append((time.perf_counter() - start) / steps)
            return statistics.median(times)

        once: float = max(self._run(stage, lambda: batches(1, 1)))
        steps = max(1, min(int(_BATCH_SECONDS / once), _MOST_STEPS))
        return float(max(self._run(stage, lambda: batches(_BATCHES, steps))))

    def _measure_link(self, source: int, destination: int, began: float) -> float:
        """Only this link carries rows. Gives the seconds since `began`, the same on all ranks."""
        group, low_latency = self._group, "high_throughput" not in self._regimes
        tokens = _DECODE_TOKENS if low_latency else _LINK_TOKENS[self._device.type]
        numbers = (source * group.ranks + destination) * tokens + torch.arange(tokens)
        stage = f"send rows from rank {source} to rank {destination}"
        x = handle = None

        def verify() -> float:
            nonlocal x, handle
            x = self._rows.any_bits(numbers if group.rank == source else numbers[:0])
            ids = torch.full((len(x), 1), destination * LOCAL_EXPERTS, device=self._device)
            rows, handle = group.dispatch(
                x, ids, low_latency=low_latency, layout="by_token", capacity=tokens
            )
            group.synchronize()
            if group.rank == destination:
                wrong = differing_rows(rows, self._rows.any_bits(numbers))
                if wrong.any():
                    raise errors.Error(f"dispatch gave {int(wrong.sum())} wrong rows of {tokens}")
            return round(time.monotonic() - began, 3)

        def send() -> None:
            assert x is not None
            group.dispatch(x, handle=handle)

        elapsed: float = max(self._run(stage, verify))
        rate = tokens * ROW_BYTES / self._time(stage, send)
        kind = links.kind_of(source, destination, self._nodes)
        self._report["links"].append(
            {"source": source, "destination": destination, "kind": kind, "bytes_per_second": rate}
        )
        return elapsed

    def _measure_links(self) -> None:
        began = time.monotonic()
        for source, destination in links.pairs_in_order(self._nodes):
            if self._measure_link(source, destination, began) > _LINKS_SECONDS:
                break

    def _time_round_trip(self, regime: str, tokens: int) -> None:
        group, stage = self._group, f"time a round trip in {regime.replace('_', ' ')}"
        rates: dict[str, float] = {}
        for link in self._report["links"]:
            rates[link["kind"]] = max(rates.get(link["kind"], 0), link["bytes_per_second"])
        relayed = regime == "high_throughput" and group.transport != "peer_memory"
        steps: list[Step] = []

        def prepare() -> float | None:
            steps.append(
                Step(group, self._rows, [tokens] * group.ranks, regime == "low_latency", 0)
            )
            destinations = steps[0].destinations()
            return links.floor_seconds(group.rank, destinations, self._nodes, rates, relayed)

        floors = self._run(stage, prepare)
        seconds = self._time(stage, steps[0].round_trip)
        floor = None if None in floors else max(floors)
        self._report["round_trips"].append(
            {"regime": regime, "tokens": tokens, "seconds": seconds, "floor_seconds": floor}
        )
