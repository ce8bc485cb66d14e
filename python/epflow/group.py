"""A rank's group: creation, dispatch and combine."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed.device_mesh import DeviceMesh

from . import _arguments, _native, _ops
from ._checks import require_device, require_dimensions, require_size
from ._core import Core
from ._deadline import Deadline
from ._outputs import Storage
from ._recovery import CREATE, Recovery
from .bootstrap import Peers, allgather_for_creation, expert_group, resolve_device, to_bootstrap
from .errors import ArgumentError
from .handle import HIGH_THROUGHPUT, LOW_LATENCY, PADDED, Handle, Layout, Quantization, Sizes

if TYPE_CHECKING:
    from typing_extensions import Self

_DEFAULT_WINDOW_BYTES = 64 << 20
# Indexed by `column_major_scales`.
_EAGER_STORAGE = [Storage(arena=True, zeroed=False, column_major_scales=c) for c in (False, True)]


class Group(Recovery):
    """One rank's share of an expert-parallel exchange.

    The calls of a step are collective: all ranks make the same calls in the same order, with the
    same regime, layout, K, dtype, hidden size and tag. Each rank has its own number of tokens, zero
    included. If one rank's arguments are refused, the others raise `errors.PeerError`. On CUDA the
    calls run on the current stream, and their kernels' errors are raised by `check` or at the end
    of a later combine. One thread at a time uses a group.

    Attributes:
        rank, ranks, node, nodes: This rank's place.
        mesh: The DeviceMesh that it was made from, or None.
        transport: The one in use between nodes.
        first_expert, local_experts: The first id that this rank holds, and how many: L.
        total_window_bytes, arena_bytes: The memory that this rank holds.
    """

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
        fp8_combine: bool = False,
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
            sms: The most SMs that a call holds. 0: all in low latency, and 16 in high throughput,
                where `MoE` and models take nearly all unless ranks share a GPU.
            max_statistics: The longest `statistics` that a routing carries.
            node: Ranks with the same non-zero value form a node. 0: the ranks of a host do.
            timeout: The deadline of each wait, in seconds. Unless it is below the default, ranks
                have at least 30 minutes to come to this call, to `reset` and to `rejoin`.
            transport: What carries rows between nodes: "peer_memory", "mpi", "nccl", "nccl_gin" or
                "nvshmem". "auto" is peer memory on one host, and otherwise MPI on the CPU, and on
                GPUs "nccl_gin" where it works, or else "nccl".
            fp8_combine: The default of `combine`'s `fp8` in low latency, so also of layers.
                Not with `invariant`.
        """
        self._options = {name: value for name, value in locals().items() if name != "self"}
        self._variants = {}
        self._deadline, self._closed = Deadline(timeout), False
        if invariant and fp8_combine:
            raise ArgumentError(
                "invariant and fp8_combine are both set; only low latency has FP8 combine, so "
                "results would depend on the regime"
            )
        self._is_variant = False
        self.mesh = process_group if isinstance(process_group, DeviceMesh) else None
        if device is None and self.mesh is not None:
            device = self.mesh.device_type
        self.device = resolve_device(device)
        self._bootstrap = bootstrap = to_bootstrap(process_group, self.device)
        self.process_group = expert_group(process_group)
        # Counts resets, masks and rejoins, after which layers drop what a broken step left behind.
        self._resets = 0
        self.rank, self.ranks = bootstrap.rank, bootstrap.ranks
        allgather = allgather_for_creation(bootstrap, CREATE, self._deadline)
        (
            self._native, self.node, self.nodes, first, local, self.total_window_bytes,
            self.arena_bytes, self.transport,
        ) = _native.create(
            self.rank, self.ranks, allgather, backend=self.device.type,
            device=self.device.index or 0, experts=experts, identity_experts=identity_experts,
            topk=topk, dtype=str(dtype), hidden=hidden, max_tokens=max_tokens,
            window_bytes=window_bytes, arena_bytes=arena_bytes, sms=sms, node=node,
            max_statistics=max_statistics, invariant=invariant, timeout=timeout,
            transport=transport,
        )  # fmt: skip
        self._prepare_for_masks()
        self.experts, self.identity_experts = experts, identity_experts
        self.first_expert, self.local_experts = first, local
        self.topk, self.hidden, self.dtype = topk, hidden, dtype
        self.max_tokens, self.invariant = max_tokens, bool(invariant)
        self._core = Core(
            self._native, self.device, ranks=self.ranks, nodes=self.nodes, experts=experts,
            identity_experts=identity_experts, local_experts=local, topk=topk,
            max_tokens=max_tokens, has_arena=arena_bytes > 0, sms=sms,
            fp8_combine=bool(fp8_combine),
        )  # fmt: skip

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
        """Frees the group, once no tensor of its memory is left. Local; on CUDA it synchronises.

        Graphs that hold the group's calls must not be replayed afterwards.
        """
        self._interrupt_server()
        _native.close(self._native)
        self._closed = True
        self._core.open_calls.clear()
        self._core.window_views.clear()
        for variant in self._variants.values():
            variant.close()

    def _make_variant(self, **changes: object) -> "Self":
        """A group like this one. Fault calls reach it once it is in `_variants`. Collective."""
        variant = type(self)(**{**self._options, "device": self.device, **changes})
        variant._is_variant = True
        return variant

    def _over_slots(self, slots: int, statistics: int) -> "Self":
        """The variant for rebalanced layers, which share it. Collective."""
        if (slots, statistics) not in self._variants:
            most = max(statistics, self._options["max_statistics"])
            variant = self._make_variant(experts=slots, max_statistics=most)
            self._variants[slots, statistics] = variant
        return self._variants[slots, statistics]

    def empty(self, sizes: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Gives an uninitialised tensor in the arena, of the group's dtype by default.

        Its memory goes back when the tensor dies, and may be handed out again at once: use it only
        on the stream of the group's calls, and keep it alive as long as a graph that uses it.
        """
        sizes = [require_size("a size", size, 0) for size in sizes]
        return self._core.arena_tensor(sizes, self.dtype if dtype is None else dtype)

    def window(self, hidden: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """The low-latency window as [slots, hidden], by default with the group's hidden and dtype.

        For `combine(..., in_place=True)`, write each result to its row's place, `handle.slots`.
        """
        hidden = self.hidden if hidden is None else require_size("hidden", hidden, 1)
        return self._core.view_window(0, hidden, self.dtype if dtype is None else dtype)

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        handle: Handle | None = None,
        low_latency: bool = False,
        layout: Layout = "packed",
        capacity: int | None = None,
        alignment: int = 1,
        quantize: Quantization | None = None,
        scales: Tensor | None = None,
        column_major_scales: bool = False,
        receipt: Sequence[str] = (),
        statistics: Tensor | None = None,
        totals: Tensor | None = None,
        sms: int = 0,
        record: bool = False,
        out: Tensor | None = None,
        wait: bool = True,
        tag: int = 0,
        in_place: bool = False,
        one_launch: bool = False,
    ) -> tuple[Tensor, Handle]:
        """Sends each token's row to its experts, and returns `(rows, handle)`.

        Within an expert, rows stand in the order (source rank, token, k). Rows past the counts are
        uninitialised, or zero when autograd records the call.

        Args:
            x: [T, H], of float32, float16, bfloat16 or any one-byte type.
            ids: [T, K], of int32 or int64. -1 chooses nothing. Or a dense map: [T, E] of bool,
                with further columns for identity experts. K is then the group's `topk`, and a
                token's choices stand in the order of their ids.
            weights: In the shape of `ids`, which combine applies. None: all 1.
            handle: In place of `ids`, a routing to follow again, with its regime, layout and tag.
            low_latency: Rows leave at once, without an exchange of counts. For decoding.
            layout: "packed" is [capacity, H], expert after expert; "padded" is [L, capacity, H];
                "by_token" is [capacity, H], one row for each token that chose a local expert.
            capacity: None, in high throughput, waits on the host for the exact size, and all ranks
                must then pass None. In low latency it gives room for any routing without repeats.
                If more rows come in low latency, this rank raises `errors.CapacityError`, and its
                peers raise `errors.PeerError` in their combine.
            alignment: Packed experts begin at multiples of it, with zero rows between them.
            quantize: Sends float8_e4m3fn, with `handle.scales` for blocks of 128 channels.
            scales: [T, S], which travel with the rows of `x` and arrive as `handle.scales`.
            column_major_scales: Gives `handle.scales` the strides that FP8 matrix products want.
            receipt: More fields of epf_receipt for `handle.receipt`, such as "row_weights".
            statistics: int32 [n], gathered from all ranks into the receipt's "statistics".
            totals: int32 [L], to which the experts' counts are added.
            sms: The most SMs that calls with this handle hold. 0: the group's.
            record: Autograd records the step even if no input needs a gradient on this rank. The
                backward pass is collective, so pass it when ranks may differ in that.
            out: Where to put the rows. Its size sets the capacity.
            wait: False, in low latency, only sends; `receive(handle)` then completes the results.
            tag: From 0 to 2**63 - 1: tells this step from others of its shape, such as other
                layers'. The handle carries it to combine and the backward pass, and ranks whose
                tags differ in a call raise `errors.MismatchError`. torch.compile takes a module's
                int for a constant, and would compile each layer anew. So let a module hold its tag
                as `torch.fx.experimental.sym_node.DynamicInt(tag)`, an int that stays symbolic.
            in_place: In low latency, rows stay where they arrived. `rows` and `handle.scales` are
                then views of the whole window, and `rows[handle.slots]` stands in the
                layout; `out` is where to put the slots. The rows last until the handle's combine,
                which must come before the second dispatch after this one. Implies `one_launch`.
            one_launch: In low latency on CUDA, this call and the handle's combine are one
                cooperative launch each, which starts only once all of its SMs are free.
        """
        core = self._core
        measures = handle is None and capacity is None and out is None and not low_latency
        try:
            require_dimensions("x", x, 2, "[tokens, hidden]")
            if scales is not None:
                require_dimensions("scales", scales, 2, "[tokens, scales]")
            quantization = 0 if quantize is None else _arguments.quantization_code(quantize)
            fields = _arguments.receipt_fields(receipt) if receipt else []
            if handle is None:
                if out is not None and capacity is None:
                    padded = layout == "padded"
                    dims = 1 + padded + (not in_place)
                    require_dimensions("out", out, dims, f"{dims}-dimensional")
                    capacity = out.shape[1 if padded else 0]
                shape = core.make_shape(
                    ids, low_latency=low_latency, layout=layout, capacity=capacity,
                    alignment=alignment, sms=sms, tag=tag,
                )  # fmt: skip
                weights = _arguments.widen_weights(weights)
                topk_weights = _arguments.weights_by_choice(ids, weights, shape.topk)
                memory, autograd_edge, exact = None, None, measures and shape.layout != PADDED
            else:
                routing = (ids, weights, fields or None, statistics, totals)
                shape, topk_weights = _arguments.require_cached(handle, tag, *routing), None
                memory, autograd_edge, exact = handle._memory, handle._autograd_edge, handle._exact
            if in_place or one_launch or shape.flags:
                shape = shape.with_flags(
                    _arguments.handle_flags(shape, in_place, one_launch, column_major_scales)
                )
            if record and autograd_edge is None:
                autograd_edge = core.anchor
            needs_grad = _arguments.any_requires_grad(x, weights, autograd_edge)
            eager_only = out is not None or totals is not None or not wait or in_place
            if needs_grad and (eager_only or quantization or x.element_size() == 1):
                raise ArgumentError(
                    "autograd cannot record a dispatch with out, totals, wait=False, in_place, "
                    "quantize or one-byte rows; call it under torch.no_grad()"
                )
            compiling = is_compiling()
            as_operator = needs_grad or (compiling and not eager_only)
            if as_operator:
                require_device(
                    self.device, x=x, ids=ids, weights=weights, scales=scales, statistics=statistics
                )
        except Exception:
            # The peers are in this step already, and must fail too.
            core.refuse_dispatch(handle, low_latency=low_latency, sized=not measures, sms=sms)
            raise

        if as_operator:  # which autograd and torch.compile see, and which calls core.dispatch
            dense = None if weights is None or topk_weights is weights else weights.detach()
            storage = Storage(
                arena=not compiling, zeroed=needs_grad and not exact,
                column_major_scales=bool(column_major_scales),
            )  # fmt: skip
            inputs = _ops.DispatchInputs(
                x=x, topk_weights=topk_weights, autograd_edge=autograd_edge, ids=ids,
                memory=memory, scales=scales, statistics=statistics, key=core.key,
                shape=list(shape), fields=" ".join(fields), quantization=quantization,
                invariant=self.invariant, storage=list(storage), dense_weights=dense,
            )  # fmt: skip
            rows, out_scales, memory, arrays, autograd_edge = _ops.dispatch(inputs)
            shape = shape.with_capacity(rows.shape[-2]) if handle is None else shape
        else:
            if measures and ids is not None:
                shape = shape.with_capacity(core.measure(ids, shape)[0])
            rows, out_scales, memory, arrays = core.dispatch(
                shape, memory, x, scales=scales, ids=ids, weights=weights, statistics=statistics,
                fields=fields, quantization=quantization, out=out, totals=totals, wait=wait,
                storage=_EAGER_STORAGE[bool(column_major_scales)],
            )  # fmt: skip
        if handle is not None:
            arrays, topk_weights = handle.receipt, handle._topk_weights
        assert memory is not None and arrays is not None
        handle = Handle(
            shape, memory, arrays, topk_weights=topk_weights, exact=exact, scales=out_scales,
            autograd_edge=autograd_edge,
        )  # fmt: skip
        if in_place:
            handle.slots = rows
            rows, handle.scales = core.view_arrivals(x, scales, quantization)
        return rows, handle

    def combine(
        self,
        rows: Tensor,
        handle: Handle,
        *,
        weights: Tensor | None = None,
        weighted: bool = True,
        invariant: bool | None = None,
        identity: Tensor | None = None,
        addends: Sequence[Tensor] = (),
        out: Tensor | None = None,
        wait: bool = True,
        fp8: bool | None = None,
        in_place: bool = False,
    ) -> Tensor:
        """Brings the experts' rows home, and returns each token's weighted sum, [T, H].

        Args:
            rows: The experts' results in the handle's layout, of float32, float16 or bfloat16.
            handle: From `dispatch` or `prepare`.
            weights: [T, K], in place of the routing's. Only in invariant mode.
            weighted: False sums the rows as they are.
            invariant: Sends each choice's row home, to be summed in k order. None: as the group.
            identity: [T, H], what identity experts give.
            addends: Up to two [T, H], added before rounding; a shared expert's output, say.
            out: Where to put the result.
            wait: False, in low latency, only sends; `receive(handle)` then completes the result.
            fp8: In low latency, rows go home as FP8 with block scales: half the bytes, for a
                relative error of about 2.6%. Gradients pass straight through. None: as the group.
            in_place: `rows` is `window(...)`, in which the results have replaced the rows of an
                in-place dispatch, and peers read them there. Only by token, with `weighted=False`,
                on one node.
        """
        if getattr(handle, "_combine_refused", False):
            handle._combine_refused = False
            raise ArgumentError("the handle holds no routing, as its dispatch lacked capacity")
        try:
            shape = _arguments.require_handle(handle)
            if shape.layout == PADDED and not in_place:
                require_dimensions("rows", rows, 3, "[local experts, capacity, hidden]")
            else:
                require_dimensions("rows", rows, 2, "[capacity, hidden]")
            if isinstance(addends, Tensor) or len(addends) > 2:
                raise ArgumentError("addends must be a list of at most two tensors")
            first, second = (*addends, None, None)[:2]
            invariant = self.invariant if invariant is None else bool(invariant)
            if fp8 is None:
                fp8 = self._core.fp8_combine and shape.regime == LOW_LATENCY and not in_place
            given = weights is not None
            weights = _arguments.widen_weights(weights) if given else handle._topk_weights
            edge, memory = handle._autograd_edge, handle._memory
            needs_grad = _arguments.any_requires_grad(rows, weights, edge, identity, first, second)
            eager_only = out is not None or not wait or in_place
            if needs_grad and eager_only:
                raise ArgumentError(
                    "autograd cannot record a combine with out, wait=False or in_place; call it "
                    "under torch.no_grad()"
                )
            compiling = is_compiling()
            as_operator = needs_grad or (compiling and not eager_only)
            if as_operator:
                require_device(self.device, rows=rows, weights=weights, identity=identity)
                require_device(self.device, **{"addends[0]": first, "addends[1]": second})
        except Exception:
            self._core.refuse_combine(handle)
            raise

        if as_operator:
            storage = Storage(arena=not compiling, zeroed=not handle._exact)
            inputs = _ops.CombineInputs(
                rows=rows, weights=weights, autograd_edge=edge, identity=identity,
                first_addend=first, second_addend=second, memory=memory, key=self._core.key,
                shape=list(shape), weights_given=given, weighted=bool(weighted),
                invariant=invariant, grad_storage=list(storage), fp8=bool(fp8),
            )  # fmt: skip
            return _ops.combine(inputs)
        return self._core.combine(
            shape, memory, rows, weights=weights if given else None, identity=identity,
            weighted=bool(weighted), invariant=invariant, first_addend=first,
            second_addend=second, out=out, wait=wait, fp8=bool(fp8), in_place=bool(in_place),
        )  # fmt: skip

    def receive(self, handle: Handle) -> None:
        """Ends the handle's call that was made with `wait=False`. Two such calls may be open."""
        self._core.receive(handle)

    def measure(
        self,
        ids: Tensor,
        *,
        low_latency: bool = False,
        layout: Layout = "packed",
        alignment: int = 1,
        sms: int = 0,
        tag: int = 0,
    ) -> Sizes:
        """Waits on the host for the capacity that a routing needs here, and the experts' counts."""
        try:
            shape = self._core.make_shape(
                ids, low_latency=low_latency, layout=layout, capacity=0, alignment=alignment,
                sms=sms, tag=tag,
            )  # fmt: skip
        except Exception:
            self._core.refuse("measure", LOW_LATENCY if low_latency else HIGH_THROUGHPUT)
            raise
        capacity, counts = self._core.measure(ids, shape)
        return Sizes(capacity, memoryview(counts).cast("i").tolist())

    def prepare(
        self,
        ids: Tensor,
        weights: Tensor | None = None,
        *,
        low_latency: bool = False,
        layout: Layout = "packed",
        capacity: int | None = None,
        alignment: int = 1,
        receipt: Sequence[str] = (),
        statistics: Tensor | None = None,
        totals: Tensor | None = None,
        sms: int = 0,
        tag: int = 0,
    ) -> Handle:
        """Exchanges a routing without its rows. The arguments are `dispatch`'s."""
        measures = capacity is None and not low_latency
        if measures:
            capacity = self.measure(ids, layout=layout, alignment=alignment, sms=sms, tag=tag)[0]
        return self._core.prepare(
            ids, weights, low_latency=low_latency, layout=layout, capacity=capacity,
            alignment=alignment, sms=sms, tag=tag, receipt=receipt, statistics=statistics,
            totals=totals, measured=measures,
        )  # fmt: skip

    def return_weights(self, row_weights: Tensor, handle: Handle) -> Tensor:
        """Carries a float32 for each choice home, from the shape of "row_weights" to [T, K]."""
        return self._core.return_weights(row_weights, handle)
