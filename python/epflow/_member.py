"""A rank's membership of a group: creation, the arena, errors and recovery."""

import array
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from . import _native, errors
from ._checks import require_size
from ._core import Core
from ._deadline import Deadline, poll
from ._followers import followers_of, reset_followers
from ._store_gather import RESET, StoreAllGather
from .bootstrap import (
    Peers,
    allgather_for,
    allgather_for_creation,
    expert_group,
    resolve_device,
    to_bootstrap,
)
from .errors import ArgumentError
from .handle import HIGH_THROUGHPUT, LOW_LATENCY

if TYPE_CHECKING:
    from typing_extensions import Self

    from .group import Group

_CREATE = "create or rejoin the group"
_DEFAULT_WINDOW_BYTES = 64 << 20
# A reset waits this much longer than a step, and then this much for the peers that it has told.
_RESET_GRACE_SECONDS, _RESET_LAST_SECONDS = 0.2, 0.55


class Server(Protocol):
    """A thread that makes steps on a group while the caller makes none."""

    def pause(self) -> None:
        """Before a step of the caller's. Collective."""

    def interrupt(self) -> None:
        """Before a reset, mask, rejoin or close. Local."""

    def resume(self) -> None:
        """After a reset or mask."""


class Member:
    """All of `Group` but the calls of a step."""

    def __init__(
        self,
        process_group: Peers = None,
        *,
        experts: int,
        topk: int,
        hidden: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
        max_tokens: int = 0,
        window_bytes: int = _DEFAULT_WINDOW_BYTES,
        arena_bytes: int = 0,
        identity_experts: int = 0,
        invariant: bool = False,
        sms: int = 0,
        max_statistics: int = 0,
        node: int = 0,
        timeout: float = 100.0,
        transport: str = "auto",
    ) -> None:
        """Collective. Ranks pass the same values, except for `device`, `node` and `timeout`.

        Args:
            process_group: Used only here and by `reset`. None is the default process group, or a
                single rank if torch.distributed is not initialised. Of a DeviceMesh, the ranks
                along the dimension "ep" form the group, and `MoE`'s experts are then DTensors.
            experts: E. Ranks hold contiguous runs, the first `E % ranks` one expert more.
            topk: The most choices that a token makes.
            hidden: With `dtype`, the widest row; any row of no more bytes may be sent.
            dtype: torch.float32, float16, bfloat16 or float8_e4m3fn.
            device: The CPU or a CUDA device. None is the mesh's, or torch's default device.
            max_tokens: The most tokens that a rank passes to a low-latency call. 0: no such calls.
            window_bytes: The window through which high-throughput rows pass. 0: no such calls.
            arena_bytes: Memory that peers write and read in place, which saves high throughput a
                copy. Eager dispatch takes its outputs from it while they fit; see also `empty`.
            identity_experts: How many ids from E on stand for the token's own row.
            invariant: Combine's bits do not depend on rank count, placement, batch or device.
            sms: The most SMs that a call holds. 0: all in low latency, and 16 in high throughput.
            max_statistics: The longest `statistics` that a routing carries.
            node: Ranks with the same non-zero value form a node. 0: the ranks of a host do.
            timeout: The deadline of each wait, in seconds. Unless it is below the default, ranks
                have at least 30 minutes to come to this call, to `reset` and to `rejoin`.
            transport: What carries rows between nodes: "peer_memory", "mpi", "nccl" or "nvshmem".
                "auto" is peer memory on one host, and otherwise MPI on the CPU and NCCL on GPUs.
        """
        self._options = {name: value for name, value in locals().items() if name != "self"}
        self._variants: dict[tuple[int, int], Self] = {}
        self._deadline, self._closed = Deadline(timeout), False
        self._is_variant = False
        self._server: Server | None = None
        self.mesh = process_group if isinstance(process_group, DeviceMesh) else None
        if device is None and self.mesh is not None:
            device = self.mesh.device_type
        self.device = resolve_device(device)
        self._bootstrap = bootstrap = to_bootstrap(process_group, self.device)
        self.process_group = expert_group(process_group)
        # Counts resets, masks and rejoins, after which layers drop what a broken step left behind.
        self._resets = 0
        self.rank, self.ranks = bootstrap.rank, bootstrap.ranks
        allgather = allgather_for_creation(bootstrap, _CREATE, self._deadline)
        (
            self._native, self.node, self.nodes, first, local, self.total_window_bytes,
            self.arena_bytes, self.transport,
        ) = _native.create(
            self.rank, self.ranks, allgather, self.device.type, self.device.index or 0,
            experts, identity_experts, topk, str(dtype), hidden, max_tokens, window_bytes,
            arena_bytes, sms, max_statistics, node, invariant, timeout, transport,
        )  # fmt: skip
        self.experts, self.identity_experts = experts, identity_experts
        self.first_expert, self.local_experts = first, local
        self.topk, self.hidden, self.dtype = topk, hidden, dtype
        self.max_tokens, self.invariant = max_tokens, bool(invariant)
        self._core = Core(
            self._native, self.device, ranks=self.ranks, nodes=self.nodes, local_experts=local,
            has_arena=arena_bytes > 0, describe=f"{experts} {max_tokens}",
        )  # fmt: skip
        # By the address of a handle's memory: whether its open call is a combine, and its arrays.
        self._open: dict[int, tuple[bool, object]] = {}
        with torch.inference_mode(False):
            # An input that needs a gradient, for steps that autograd must record regardless.
            self._anchor = torch.zeros(
                0, dtype=torch.float32, device=self.device, requires_grad=True
            )

    def __repr__(self) -> str:
        return (
            f"Group(rank {self.rank} of {self.ranks}, {self.local_experts} of {self.experts} "
            f"experts from {self.first_expert}, on {self.device})"
        )

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> "Self":
        """Copies of a model share its group."""
        return self

    def __getstate__(self) -> object:
        raise TypeError("a group cannot be pickled; save the model's state_dict instead")

    def close(self) -> None:
        """Frees the group, once no arena tensor is left. Local; on CUDA it synchronises.

        Graphs that hold the group's calls must not be replayed afterwards.
        """
        self._interrupt_server()
        _native.close(self._native)
        self._closed = True
        self._open.clear()
        for variant in self._variants.values():
            variant.close()

    def _over_slots(self, slots: int, statistics: int) -> "Self":
        """A group like this one, for rebalanced layers, which share it. Collective."""
        if (slots, statistics) not in self._variants:
            most = max(statistics, self._options["max_statistics"])
            changes = {"experts": slots, "max_statistics": most, "device": self.device}
            self._variants[slots, statistics] = type(self)(**{**self._options, **changes})
            self._variants[slots, statistics]._is_variant = True
        return self._variants[slots, statistics]

    def _members(self) -> "list[Member]":
        """The groups that a call on this one reaches: rebalanced layers step on its variants."""
        return [*(each for each in list(self._variants.values()) if not each._closed), self]

    def empty(self, sizes: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Gives an uninitialised tensor in the arena, of the group's dtype by default.

        Its memory goes back when the tensor dies, and may be handed out again at once: use it only
        on the stream of the group's calls, and keep it alive as long as a graph that uses it.
        """
        sizes = [require_size("a size", size, 0) for size in sizes]
        return self._core.arena_tensor(sizes, self.dtype if dtype is None else dtype)

    def check(self) -> None:
        """Raises an error that the group's work has reported. It does not synchronise."""
        for member in self._members():
            _native.check(member._native)

    def synchronize(self) -> None:
        """Waits for the current stream, then checks. Unlike torch's waits, Ctrl-C ends it."""
        self._wait_for_stream()
        self.check()

    def _wait_for_stream(self) -> None:
        if self.device.type == "cuda":
            try:
                poll(torch.cuda.current_stream(self.device).query)
            except KeyboardInterrupt:
                self.abort()
                raise

    def silent_ranks(self) -> list[int]:
        """After a time-out, the ranks that caused it, without those that only waited for them."""
        flags = [_native.silent_ranks(member._native) for member in self._members()]
        return [rank for rank in range(self.ranks) if any(each[rank] for each in flags)]

    def set_timeout(self, seconds: float) -> None:
        """Changes the deadline, also of waits under way and of graphs. Safe from any thread."""
        for member in self._members():
            _native.set_timeout(member._native, seconds)
            member._deadline.set(seconds)
            member._options["timeout"] = seconds
            for follower in followers_of(member):
                follower.set_timeout(seconds)

    def abort(self) -> None:
        """Ends this rank's waits, now and until a reset. Safe from any thread."""
        for member in self._members():
            _native.abort(member._native)
            member._deadline.aborted = True
            for follower in followers_of(member):
                follower.abort()

    def reset(self) -> None:
        """Clears every error and brings the ranks back in step. Collective; handles go stale.

        If it fails, call it again.
        """
        self._interrupt_server()
        members, deadline = self._members(), self._deadline
        for member in members:
            if masked := member.masked_ranks():
                raise ArgumentError(
                    f"rank {masked[0]} is masked, and a reset needs all ranks; call mask again, or "
                    "rejoin"
                )
        deadline.aborted = False
        allgather = self._bootstrap.allgather
        if isinstance(allgather, StoreAllGather):
            self._wait_for_all(members)
            allgather = allgather.for_call(RESET, deadline, Deadline.for_start, made=1)
        for member in members:
            _native.reset(member._native, self.rank, self.ranks, allgather)
            member._begin_anew()
        self._reset_rebalancers()

    def _wait_for_all(self, members: "list[Member]") -> None:
        """Waits until all ranks have come to reset.

        A peer that waits for this rank in a step comes only after its own deadline, which may have
        begun later. So when time is up, this rank refuses that step, and waits a little longer.
        """

        def barrier(limit: Callable[[Deadline], float]) -> None:
            allgather_for(self._bootstrap, RESET, self._deadline, limit)(b"")

        try:
            try:
                barrier(lambda deadline: deadline.for_start() + _RESET_GRACE_SECONDS)
            finally:
                # Steps must fail if the reset does. Any earlier, this could cancel a refusal that
                # is still queued on the GPU, and that the peers need in order to come.
                for member in members:
                    _native.abort(member._native)
        except errors.TimeoutError:
            for member in members:
                member._core.refuse_prepare(LOW_LATENCY if member.max_tokens else HIGH_THROUGHPUT)
        else:
            return
        barrier(lambda _: _RESET_LAST_SECONDS)

    def _reset_rebalancers(self) -> None:
        """A failed step may have left their ranks with different plans."""
        for member in self._members():
            # A variant's layers may be gone on only some ranks, and all must take part.
            if member._is_variant or followers_of(member):
                reset_followers(cast("Group", member))
        if self._server is not None:
            self._server.resume()

    def _interrupt_server(self) -> None:
        if self._server is not None:
            self._server.interrupt()

    def _begin_anew(self) -> None:
        self._open.clear()
        self._deadline.aborted = False
        self._resets += 1

    def mask(self, dead_ranks: Iterable[int] | None = None) -> list[int]:
        """Resets the group without its dead ranks, and gives all that are masked.

        Collective among the survivors, who all get the same list. A masked rank sends no tokens,
        and its experts give zeros; the receipt's `lost_choices` says to whom. Handles go stale,
        while graphs and arena tensors stay valid. If it fails, call it again.

        Args:
            dead_ranks: Ranks not to wait for. None: those that showed no sign of life at a
                time-out. Any other rank has the deadline plus two seconds to make this call.
        """
        flags = None
        if dead_ranks is not None:
            dead = {require_size("a dead rank", rank, 0) for rank in dead_ranks}
            if max(dead, default=0) >= self.ranks:
                raise ArgumentError(
                    f"dead_ranks names rank {max(dead)}; there are {self.ranks} ranks"
                )
            flags = bytes(rank in dead for rank in range(self.ranks))
        self._interrupt_server()
        # Variants come first, since that is where a rebalanced layer's time-out has named ranks.
        for member in self._members():
            _native.mask(member._native, flags)
            member._begin_anew()
            flags = _native.masked_ranks(member._native)
        self._reset_rebalancers()
        return self.masked_ranks()

    def masked_ranks(self) -> list[int]:
        """The ranks that the group goes on without."""
        return [rank for rank, masked in enumerate(_native.masked_ranks(self._native)) if masked]

    def rejoin(self, process_group: Peers = None) -> None:
        """Makes the group whole again, while each replacement constructs its `Group`.

        Collective over `process_group`, a new one of all ranks. Rebalanced layers must be built
        again afterwards, as the replacements build theirs.
        """
        self._interrupt_server()
        bootstrap = to_bootstrap(process_group, self.device)
        self._deadline.aborted = False
        # Replacements join the survivors from `Group()`, so the purpose is the same.
        allgather = allgather_for_creation(bootstrap, _CREATE, self._deadline)
        _native.rejoin(self._native, bootstrap.rank, bootstrap.ranks, allgather)
        self._bootstrap = bootstrap
        self._options["process_group"] = process_group
        self.mesh = process_group if isinstance(process_group, DeviceMesh) else None
        self.process_group = expert_group(process_group)
        for member in self._members():
            member._begin_anew()
        self._variants.clear()

    def waiting_times(self) -> list[float]:
        """The seconds that this rank has waited for each rank, since the latest reset or mask."""
        times = [array.array("d", _native.waiting_times(each._native)) for each in self._members()]
        return [sum(for_rank) for for_rank in zip(*times, strict=True)]
