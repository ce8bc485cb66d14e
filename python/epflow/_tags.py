"""The tags by which ranks tell a group's layers apart, worked out without communication.

Layers are numbered in the order of their construction. Copies cannot be, since a rank may copy a
model alone. So the copies of one layer are numbered in the order of their first calls, which are
collective.
"""

import itertools
import weakref
from typing import ClassVar

import torch
from torch.compiler import is_compiling
from torch.fx.experimental.sym_node import DynamicInt

from ._checks import require_size
from ._ops import _define
from .bootstrap import Bootstrap
from .group import Group

# A tag's low bits hold a copy's number, and are 0 for the layer that was constructed.
_COPY_BITS = 24
_LARGEST_TAG = 2 ** (33 + _COPY_BITS)


class _Numbering:
    """What has been given out on one group."""

    def __init__(self, group: Group) -> None:
        self._resets, self._bootstrap = group._resets, group._bootstrap
        self.layers = 0
        # By the tag of the constructed layer, and then by a copy's key.
        self.copies: dict[int, dict[int, int]] = {}

    def refresh(self, group: Group) -> None:
        if self._resets == group._resets:
            return
        # A broken step may have left ranks with different first calls behind them.
        self.copies.clear()
        # A rejoin brings a new bootstrap, and ranks that count from 0. The caller's own bootstrap
        # may be the same object as before, and then a rejoin looks like a reset.
        if self._bootstrap is not group._bootstrap or isinstance(group.process_group, Bootstrap):
            self.layers = 0
        self._resets, self._bootstrap = group._resets, group._bootstrap


_numberings: "weakref.WeakKeyDictionary[Group, _Numbering]" = weakref.WeakKeyDictionary()


class LayerTag:
    """One layer's tag. Its ints are `DynamicInt`s, so that layers share compiled graphs."""

    by_key: ClassVar[weakref.WeakValueDictionary[int, "LayerTag"]] = weakref.WeakValueDictionary()
    # torch.compile would specialise on 0 and 1.
    _keys = itertools.count(2)

    def __init__(self, group: Group, given: int | None) -> None:
        self._group = group
        self._numbering = numbering = _numberings.setdefault(group, _Numbering(group))
        numbering.refresh(group)
        # Odd and even keep counted and given numbers apart.
        if given is None:
            numbering.layers += 1
            self._place, number = numbering.layers, 2 * numbering.layers - 1
        else:
            self._place, number = 0, 2 * require_size("tag", given, 0) + 2
        self._tag = number << _COPY_BITS
        self._dynamic_tag = DynamicInt(self._tag)
        self._key: int | None = None
        self._empty = torch.empty(0, device=group.device)

    def __deepcopy__(self, memo: object) -> "LayerTag":
        twin = object.__new__(LayerTag)
        vars(twin).update(vars(self))
        twin._key = DynamicInt(next(self._keys))
        self.by_key[int(twin._key)] = twin
        return twin

    def for_call(self) -> int:
        """Call it first in a pass, so that a rank whose input is refused numbers copies alike."""
        if not is_compiling():
            return self._look_up()
        if self._key is None:
            return self._dynamic_tag
        tag: int = torch.ops.epflow.copy_tag(self._empty, self._key).shape[0]
        return tag

    def _look_up(self) -> int:
        numbering = self._numbering
        numbering.refresh(self._group)
        # A layer that is still in use after a rejoin is one that the replacements have counted.
        if numbering.layers < self._place:
            numbering.layers = self._place
        if self._key is None:
            return self._tag
        copies = numbering.copies.setdefault(self._tag, {})
        return self._tag + copies.setdefault(self._key, len(copies) + 1)


# A compiled graph learns an int at run time as the size of a tensor.
_define(
    "copy_tag(Tensor empty, SymInt key) -> Tensor",
    lambda empty, key: empty.new_empty(LayerTag.by_key[key]._look_up(), 0),
    lambda empty, key: empty.new_empty(
        torch.library.get_ctx().new_dynamic_size(min=2, max=_LARGEST_TAG), 0
    ),
)
