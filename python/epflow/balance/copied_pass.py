"""One layer's pass with `copies`, forward and backward.

The rank's own experts and the spare slots are two stacks of weights, so the experts run twice. The
second run takes its rows from the end of the first's, and puts its results there. All layers share
the spare slots, so the backward pass fills them again.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _native
from .._torch_private import are_operators_intercepted
from ..errors import ArgumentError
from ..group import Group
from ..handle import HIGH_THROUGHPUT
from .copier import Copier

# From the experts' tensors by name, rows and offsets, to the results.
Run = Callable[[Mapping[str, Tensor], Tensor, Tensor], Tensor]


class CopiedPass:
    """Its methods are collective, and come in their order here.

    Attributes:
        group: The one to dispatch and combine on.
    """

    def __init__(self, copier: Copier, sized: bool) -> None:
        """Unless the dispatch is `sized`, the host learns the counts from it."""
        self.group, self._copier, self._sized = copier.group, copier, sized
        self._steps_left = 2
        self._sends_again = False
        # The context of `_Join`, which holds this object.
        self._join: weakref.ref[Any]
        # The own experts, only from a send until its wait. The autograd graph holds this object,
        # so checkpointing could not drop weights that were computed, as LoRA's are.
        self._bytes: list[Tensor] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def route(self, ids: Tensor, own: Mapping[str, Tensor], tag: int) -> Tensor:
        """Gives the ids to dispatch, and starts copying from `own`, this rank's experts by name."""
        group, copier = self.group, self._copier
        self._own, self._tag = dict(own), int(tag)
        self._bytes = _as_bytes(own.values())
        # Selective checkpointing may then keep the results of the dispatch, and not run it again.
        self._intercepted = are_operators_intercepted()
        slots = ids.new_empty(ids.shape)
        self._copies = ids.new_empty(group.ranks, copier.spare_slots, dtype=torch.int32)
        self._steps_left = 1
        copier.route(ids, slots, self._copies, self._tag)
        self._steps_left = 0
        self._spare_bytes = self._send()
        # It has arrived once the dispatch has waited for its size.
        self._on_host = (
            None if self._sized else self._copies.to("cpu", non_blocking=not self._intercepted)
        )
        return slots

    def refuse(self) -> Group:
        """After a failure before the dispatch: uses up the steps that the peers make until then.

        Gives the group on which to refuse the dispatch.
        """
        for _ in range(self._steps_left):
            self.group._core.refuse("prepare", HIGH_THROUGHPUT)
        return self.group

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, run: Run, rows: Tensor, offsets: Tensor) -> Tensor:
        """Passes the dispatched rows through the own experts, and then through the copies."""
        # Dropped here, since the autograd graph holds this object.
        own, self._own = self._own, {}
        own_offsets = offsets[: len(next(iter(own.values()))) + 1]
        if self._on_host is not None and self._on_host.max() < 0:
            results = run(own, rows, own_offsets)
            self._wait()
            return results
        spare_slots = self._copier.spare_slots
        self._offsets, self._spare_rows = offsets[-1 - spare_slots :], len(rows)
        if not self._sized and self._intercepted:
            first, *_, last = self._offsets.tolist()
            self._spare_rows = last - first
        elif not self._sized:
            counts = memoryview(self.group._core.measured_counts).cast("i")
            self._spare_rows = sum(counts[-spare_slots:])
        spare = {
            name: matrix.view(like.dtype).view(-1, *like.shape[1:])
            for (name, like), matrix in zip(own.items(), self._spare_bytes, strict=True)
        }
        sent = [each.detach() for each in own.values()]
        learning = [name for name, each in own.items() if each.requires_grad]
        rows, spare_rows, *both = _Divide.apply(  # type: ignore[no-untyped-call]
            self, rows, *(each[name] for each in (own, spare) for name in learning)
        )
        own.update(zip(learning, both[: len(learning)], strict=True))
        spare.update(zip(learning, both[len(learning) :], strict=True))
        results = run(own, rows, own_offsets).contiguous()
        self._wait()
        spare_results = run(spare, spare_rows, self._offsets - self._offsets[0])
        joined: Tensor = _Join.apply(self, sent, results, spare_results)  # type: ignore[no-untyped-call]
        self._sends_again = joined.requires_grad
        return joined

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def watch(self, output: Tensor) -> None:
        """Takes the output of combine, beside whose backward pass the copies travel again."""
        # A node's hooks follow all of the tensor's, among which FSDP gathers the weights again.
        if self._sends_again and output.grad_fn is not None:
            output.grad_fn.register_prehook(self._send_again)

    def _send(self) -> list[Tensor]:
        spare = self._copier.send(self._copies, self._bytes, self._tag)
        self._holder = self._copier.holder
        return spare

    def _send_again(self, gradients: object) -> None:
        # It is gone only from a graph that was freed, for which autograd raises next.
        if (join := self._join()) is not None:
            self._bytes = _as_bytes(join.saved_tensors)
            self._send()

    def _wait(self) -> None:
        self._copier.wait(self._copies)
        # On CUDA the stream now follows the send, so it may use this memory again.
        self._bytes = []

    def _holds_spare_slots(self) -> bool:
        return self._copier.holder is self._holder

    def _take_rows(self, rows: Tensor) -> Tensor:
        spare = rows.new_empty(self._spare_rows, rows.shape[1])
        _native.move_spare_rows(rows.detach().contiguous(), spare, self._offsets, False)
        return spare

    def _put_rows(self, rows: Tensor, spare: Tensor) -> None:
        _native.move_spare_rows(rows.detach(), spare.detach().contiguous(), self._offsets, True)


def _as_bytes(stacks: Iterable[Tensor]) -> list[Tensor]:
    """Each as a matrix with a row for each expert."""
    return [
        each.detach().contiguous().view(torch.uint8).view(len(each), _expert_bytes(each))
        for each in stacks
    ]


def _expert_bytes(stack: Tensor) -> int:
    return stack.shape[1:].numel() * stack.itemsize


class _Divide(torch.autograd.Function):
    """From the rows and the stacks that learn, own and then spare, to the inputs of both runs.

    Only the runs use its outputs, so it may write to their gradients.
    """

    @staticmethod
    def forward(ctx: Any, step: CopiedPass, rows: Tensor, *stacks: Tensor) -> tuple[Tensor, ...]:
        ctx.step = step
        return rows, step._take_rows(rows), *stacks

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, rows: Tensor, spare_rows: Tensor, *stacks: Tensor
    ) -> tuple[Tensor | None, ...]:
        step: CopiedPass = ctx.step
        if not step._holds_spare_slots():
            raise ArgumentError(
                "another layer with copies ran in the middle of this one's backward pass, and has "
                "overwritten the spare slots; run the layers of a group one after another"
            )
        rows, count = rows.contiguous(), len(stacks) // 2
        step._put_rows(rows, spare_rows)
        own = [each.contiguous() for each in stacks[:count]]
        if own:
            step._copier.return_gradients(step._copies, own, stacks[count:], step._tag)
        return None, rows, *own, *[None] * count


class _Join(torch.autograd.Function):
    """Writes the spare slots' results into the others, and saves the stacks that were `sent`."""

    @staticmethod
    def forward(
        ctx: Any, step: CopiedPass, sent: list[Tensor], results: Tensor, spare: Tensor
    ) -> Tensor:
        ctx.step, step._join = step, weakref.ref(ctx)
        ctx.save_for_backward(*sent)
        if step._intercepted:  # selective checkpointing may have kept the results
            results = results.clone()
        else:
            ctx.mark_dirty(results)
        step._put_rows(results, spare)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor, Tensor]:
        step: CopiedPass = ctx.step
        # Activation checkpointing has run layers since the hook did.
        if not step._holds_spare_slots():
            step._send()
        step._wait()
        return None, None, gradient, step._take_rows(gradient)
