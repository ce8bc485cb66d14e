"""What a buffer holds: its ranks, streams and groups.

DeepEP's constructor is told no shapes, so a group is made by the first call that no earlier group
fits. All ranks pass the same shapes, so they all decide alike. Earlier groups stay, because handles
and graphs may refer to them.
"""

import contextlib
import weakref
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import Call
from ..bootstrap import Bootstrap, resolve_device, to_bootstrap
from ..errors import ArgumentError, Error, UnavailableError
from ..group import Group
from ..handle import HIGH_THROUGHPUT, LOW_LATENCY
from ._settings import read_settings
from ._streams import CudaStreams, Streams

Kind = TypeVar("Kind")

_WINDOW_BYTES = {"cpu": 64 << 20, "cuda": 256 << 20}
# What 16 SMs need of the window, in rows for each rank or choice, with room for token metadata.
_WINDOW_ROWS = 5 * 16


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _bootstrap_from(group: dist.ProcessGroup | None, comm: Any) -> Bootstrap:
    if group is not None:
        return to_bootstrap(group, torch.device("cpu"))
    if comm is None:
        raise ArgumentError("group and comm are both None; one of them must hold the ranks")
    return Bootstrap(comm.Get_rank(), comm.Get_size(), lambda mine: b"".join(comm.allgather(mine)))


def _drain(by_device: dict[torch.device, Streams]) -> None:
    """A closing group gives its queued calls only a second, and a late peer still needs them."""
    if not is_capturing():
        for streams in by_device.values():
            streams.drain()


def require_returned(kind: type[Kind], call: str, handle: object) -> Kind:
    """A handle's tuple carries more than its items, so a copy of it will not do."""
    if not isinstance(handle, kind):
        raise TypeError(
            f"handle is of type {type(handle).__name__}; it must be the very object that {call} "
            "returned"
        )
    return handle


class Runtime:
    """A buffer's `runtime`.

    Attributes:
        groups: The epflow groups made so far, oldest first.
    """

    def __init__(self, group: dist.ProcessGroup | None, comm: Any, timeout: float = 0) -> None:
        self.settings = read_settings()
        self._timeout = self.settings.timeout or timeout
        self.bootstrap = _bootstrap_from(group, comm)
        self.rank, self.ranks = self.bootstrap.rank, self.bootstrap.ranks
        # Launchers fill nodes in the order of the whole job's ranks, whichever of them are here.
        place = self.rank if group is None else dist.get_rank()
        per_node = self.settings.ranks_per_node
        self.node = 1 + place // per_node if per_node else 0
        self.groups: list[Group] = []
        self._found: dict[tuple[object, ...], Group] = {}
        self._latest: dict[int, Group] = {}
        self._streams: dict[torch.device, Streams] = {}
        self._finalizer = weakref.finalize(self, _drain, self._streams)
        # A process that is ending on an error should not first wait out the deadline.
        self._finalizer.atexit = False

    def is_available(self) -> bool:
        return True

    def drain(self) -> None:
        _drain(self._streams)

    def destroy(self) -> None:
        self._finalizer()
        for group in self.groups:
            group.close()

    def streams(self, device: torch.device) -> Streams:
        streams = self._streams.get(device)
        if streams is None:
            on_cuda = resolve_device(device).type == "cuda"
            streams = self._streams[device] = CudaStreams(device) if on_cuda else Streams()
        return streams

    def device(self) -> torch.device:
        """For the calls that take no tensor."""
        if self.groups:
            return self.groups[-1].device
        return resolve_device("cuda" if torch.cuda.is_available() else "cpu")

    def streams_of(self, x: Any) -> Streams:
        """An `x` that is no tensor is refused later, by the call, so that the peers fail too."""
        data = x[0] if isinstance(x, tuple) and x else x
        return self.streams(data.device if isinstance(data, Tensor) else self.device())

    def group_for(
        self, device: torch.device, experts: int, topk: int, row_bytes: int, max_tokens: int,
        invariant: bool = False,
    ) -> Group:  # fmt: skip
        """Collective if no group fits. `max_tokens` is 0 for high throughput."""
        need = (device, experts, topk, row_bytes, max_tokens, invariant and max_tokens > 0)
        group = self._found.get(need)
        if group is None:
            group = self._found[need] = self._find(*need) or self.create(*need)
            self._latest[LOW_LATENCY if max_tokens else HIGH_THROUGHPUT] = group
        return group

    def _find(
        self, device: torch.device, experts: int, topk: int, row_bytes: int, max_tokens: int,
        invariant: bool,
    ) -> Group | None:  # fmt: skip
        for group in self.groups:
            kind = (group.device, group.experts, group.max_tokens > 0)
            room = group.topk >= topk and group.hidden * group.dtype.itemsize >= row_bytes
            if (
                kind == (device, experts, max_tokens > 0)
                and room
                and group.max_tokens >= max_tokens
                and group.invariant >= invariant
            ):
                return group
        return None

    def create(
        self, device: torch.device, experts: int, topk: int, row_bytes: int, max_tokens: int,
        invariant: bool = False,
    ) -> Group:  # fmt: skip
        """Collective."""
        if is_capturing():
            raise ArgumentError(
                "the buffer has not seen these shapes yet, and cannot allocate for them under "
                "graph capture; make the same call once on all ranks before capturing"
            )
        if masked := self.masked_ranks():
            raise UnavailableError(
                f"the buffer has not seen these shapes yet, and cannot allocate for them while "
                f"ranks {masked} are masked"
            )
        transport = self.settings.transport
        sizes: dict[str, Any] = {"max_tokens": max_tokens, "window_bytes": 0}
        if not max_tokens:
            least = _WINDOW_ROWS * max(self.ranks, topk) * row_bytes
            window = max(_WINDOW_BYTES[device.type], least)
            sizes = {"window_bytes": window, "max_statistics": experts}
            if transport == "nvshmem":  # which carries only low-latency calls
                transport = "nccl"
        group = Group(
            self.bootstrap, experts=experts, topk=topk, hidden=-(-row_bytes // 2),
            dtype=torch.bfloat16, device=device, invariant=invariant,
            transport=transport, node=self.node,
            sms=self.settings.sms, **sizes,
        )  # fmt: skip
        # Only now, since a short deadline must not fail ranks that loaded a model minutes apart.
        if self._timeout:
            group.set_timeout(self._timeout)
        self.groups.append(group)
        return group

    def masked_ranks(self) -> list[int]:
        return sorted({rank for group in self.groups for rank in group.masked_ranks()})

    def refuse(self, call: Call, regime: int) -> None:
        """Fails the peers' call too, when this rank's arguments do not tell which group it is on.

        Most likely they are on the latest one, or else, in a call that routes, creating the first.
        """
        if is_capturing():
            return
        group = self._latest.get(regime)
        if group is not None:
            self.streams(group.device).stay()
            group._core.refuse(call, regime)
        elif call in ("measure", "dispatch"):
            with contextlib.suppress(Error):
                Group(self.bootstrap, experts=0, topk=1, hidden=1, device="cpu")
