"""Reads a file of torch.save as plain data and NumPy arrays, without torch.

Such a file is a zip archive of one pickle and the tensors' bytes. The pickle is never unpickled:
its instructions are walked here, where only those that build data mean anything, and nothing that
the file names is imported or called.
"""

import math
import pickletools
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError
from .files import MAX_BINARY_BYTES, MAX_TEXT_BYTES, quote, require_in_proportion, require_size

_TENSOR = "torch._utils _rebuild_tensor_v2"
_ORDERED_DICT = "collections OrderedDict"
_BFLOAT16 = "torch BFloat16Storage"
_STORAGE_DTYPES = {
    "torch DoubleStorage": "f8",
    "torch FloatStorage": "f4",
    "torch HalfStorage": "f2",
    _BFLOAT16: "u2",
    "torch LongStorage": "i8",
    "torch IntStorage": "i4",
    "torch ShortStorage": "i2",
    "torch CharStorage": "i1",
    "torch ByteStorage": "u1",
    "torch BoolStorage": "?",
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    OSError,
    OverflowError,
    RuntimeError,  # zipfile's word for encryption and features that it lacks
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class _Name:
    """A class or function that the pickle mentions."""

    text: str


def read_torch_file(path: Path) -> object:
    try:
        with zipfile.ZipFile(path) as archive:
            return _Reader(archive, path.stat().st_size).read()
    except ArgumentError:
        raise
    except _DAMAGE as error:
        raise ArgumentError(f"the .pt file is damaged: {quote(str(error))}") from None


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, file_bytes: int) -> None:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if not pickles:
            raise ArgumentError(
                "this zip archive is not from torch.save; save a spreadsheet as CSV, "
                "and an array with numpy.save"
            )
        for entry in archive.infolist():
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("unknown compression")
        size = sum(entry.file_size for entry in archive.infolist())
        require_size(size, MAX_BINARY_BYTES, "an unpacked .pt file")
        require_in_proportion(size, file_bytes, "its archive, which torch.save does not compress,")
        require_size(archive.getinfo(pickles[0]).file_size, MAX_TEXT_BYTES, "its pickle")
        self._archive = archive
        self._file_bytes = file_bytes
        self._folder = pickles[0].removesuffix("data.pkl")
        has_order = f"{self._folder}byteorder" in archive.namelist()
        self._order = ">" if has_order and self._member("byteorder") == b"big" else "<"
        self._storages: dict[str, NDArray[Any]] = {}
        self._tensor_bytes = 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def read(self) -> object:
        for instruction, argument, _ in pickletools.genops(self._member("data.pkl")):
            self._follow(instruction.name, argument)
        return self._stack.pop()

    def _member(self, name: str) -> bytes:
        entry = self._archive.getinfo(self._folder + name)
        with self._archive.open(entry) as file:
            return file.read(entry.file_size)  # so as to inflate no more than was declared

    def _take(self, count: int | None = None) -> list[Any]:
        """Pops `count` values, or all since the latest mark."""
        first = self._marks.pop() if count is None else len(self._stack) - count
        if first < 0:
            raise ValueError("too few values")
        values = self._stack[first:]
        del self._stack[first:]
        return values

    def _follow(self, name: str, argument: Any) -> None:
        stack = self._stack
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name == "TUPLE" or name in _SHORT_TUPLES:
            stack.append(tuple(self._take(_SHORT_TUPLES.get(name))))
        elif name in ("APPEND", "APPENDS"):
            values = self._take(1 if name == "APPEND" else None)
            list.extend(stack[-1], values)
        elif name in ("SETITEM", "SETITEMS"):
            values = self._take(2 if name == "SETITEM" else None)
            pairs = zip(values[::2], values[1::2], strict=True)
            # No reader looks under other keys, and hashing a nest of tuples can take for ever.
            dict.update(stack[-1], (pair for pair in pairs if isinstance(pair[0], str)))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(_known_name(argument or " ".join(self._take(2))))
        elif name == "BINPERSID":
            stack.append(self._storage(*stack.pop()))
        elif name == "REDUCE":
            stack.append(self._construct(*self._take(2)))
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ArgumentError(f"it holds more than tensors and plain data (pickle's {name})")

    def _storage(self, tag: Any, kind: Any, key: Any, *_device_and_size: Any) -> NDArray[Any]:
        if not (isinstance(tag, str) and isinstance(kind, _Name) and isinstance(key, str)):
            raise ValueError("bad storage")
        if key not in self._storages:
            dtype = self._order + _STORAGE_DTYPES[kind.text]
            values = np.frombuffer(self._member(f"data/{key}"), dtype)
            if kind.text == _BFLOAT16:
                values = (values.astype(np.uint32) << 16).view(np.float32)
            self._storages[key] = values
        return self._storages[key]

    def _construct(self, maker: Any, arguments: Any) -> object:
        if not (isinstance(maker, _Name) and isinstance(arguments, tuple)):
            raise ValueError("bad call")
        if maker.text == _ORDERED_DICT and not arguments:
            return {}
        if maker.text != _TENSOR:
            raise ValueError("bad call")
        storage, offset, shape, strides = arguments[:4]
        if not (isinstance(storage, np.ndarray) and len(shape) == len(strides) <= 32):
            raise ValueError("bad tensor")
        if any(type(n) is not int or not 0 <= n < 2**40 for n in (offset, *shape, *strides)):
            raise ValueError("bad tensor sizes")
        # Views can repeat their storage without end, so they count as well.
        self._tensor_bytes += math.prod(shape) * storage.itemsize
        require_size(self._tensor_bytes, MAX_BINARY_BYTES, "a .pt file's tensors")
        require_in_proportion(self._tensor_bytes, self._file_bytes, "a view of a small tensor")
        if 0 in shape:
            return np.empty(shape, storage.dtype)
        if offset + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) >= storage.size:
            raise ValueError("a tensor reaches past its storage")
        steps = [stride * storage.itemsize for stride in strides]
        return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, steps)


def _known_name(text: str) -> _Name:
    if text not in (_TENSOR, _ORDERED_DICT, *_STORAGE_DTYPES):
        raise ArgumentError(
            f"its pickle asks for {quote(text.replace(' ', '.'))}; only tensors and plain data "
            "are read, and pickled code is never run"
        )
    return _Name(text)
