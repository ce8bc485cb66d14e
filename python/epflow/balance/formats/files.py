"""What the readers share: limits, and containers of tables."""

import json
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError

MAX_TEXT_BYTES = 64 << 20
MAX_BINARY_BYTES = 2 << 30
MAX_LAYERS = 1024
_MOST_EXPANSION = 16
_FREE_EXPANSION = 1 << 20

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"
PICKLE_MAGIC = b"\x80"


def quote(value: object) -> str:
    """A piece of a file, made short and safe for a message."""
    if isinstance(value, str):
        return repr(value[:40] + "..." * (len(value) > 40))
    if value is None or (isinstance(value, int | float) and not abs(value) > 1e30):
        return repr(value)
    return f"a {type(value).__name__}"


def display_name(path: Path | str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in str(path))


@contextmanager
def blame(path: Path | str) -> Iterator[None]:
    """Puts the file's name before any complaint about its contents."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{display_name(path)}: {error}") from None


def require_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ArgumentError(f"too large: the limit for {what} is {limit >> 20:,} MiB")


def require_in_proportion(expanded: int, stored: int, what: str) -> None:
    """Keeps the time and memory that a file costs in proportion to its size."""
    if expanded > _FREE_EXPANSION + _MOST_EXPANSION * stored:
        raise ArgumentError(
            f"too large: {what} expands to {expanded // max(stored, 1):,} times what is stored; "
            f"the limit is {_MOST_EXPANSION} times"
        )


def read_magic(path: Path) -> bytes:
    """A file's first bytes. A pipe can be read only once, so it counts as text."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        return b""
    require_size(status.st_size, MAX_BINARY_BYTES, "any file")
    with path.open("rb") as file:
        return file.read(16)


def read_text(path: Path) -> str:
    """Decodes UTF-8 or UTF-16, with or without the former's mark, and 8-bit code pages."""
    require_size(path.stat().st_size, MAX_TEXT_BYTES, "a text file")
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    require_size(len(data), MAX_TEXT_BYTES, "a text file")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("latin-1")  # digits are the same in every code page
    if "\0" in text:
        raise ArgumentError("it is neither text nor a binary format that epflow reads")
    if not text.strip():
        raise ArgumentError("the file is empty")
    return text


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ArgumentError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise ArgumentError("its JSON is nested too deeply") from None


def read_npy(path: Path) -> Any:
    """Maps the file, so that a header that overstates its size allocates nothing."""
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # a damaged header fails inside Python's own parser, in many ways
        raise ArgumentError(f"not an NPY array of numbers: {display_name(str(error))}") from None


def as_array(value: object, name: str) -> NDArray[Any]:
    """Takes an array of real numbers, or up to three levels of lists of them."""
    if not isinstance(value, np.ndarray):
        value = _from_lists(value, name)
    if value.dtype.kind not in "iuf":
        raise ArgumentError(f"{name} has dtype {value.dtype}; it must hold real numbers")
    if value.size == 0:
        raise ArgumentError(f"{name} is empty")
    return value


def _from_lists(value: object, name: str) -> NDArray[np.float64]:
    shape: list[int] = []
    level: list[Any] = [value]
    while level and isinstance(level[0], list) and len(shape) < 3:
        length = len(level[0])
        for at, row in enumerate(level):
            if not isinstance(row, list) or len(row) != length:
                found = f"has {len(row)} entries" if isinstance(row, list) else f"is {quote(row)}"
                raise ArgumentError(f"{name}{_index(at, shape)} {found}; the first has {length}")
        # Pickles and YAML can repeat a list at no cost, so the file's size is no bound.
        require_size(2 * len(level) * length, MAX_TEXT_BYTES, "a table of lists")
        require_in_proportion(len(level) * length, len(set(map(id, level))) * length, name)
        shape.append(length)
        level = [entry for row in level for entry in row]
    for at, entry in enumerate(level):
        if type(entry) not in (int, float):
            raise ArgumentError(f"{name}{_index(at, shape)} is {quote(entry)}, not a number")
    try:
        return np.array(level, np.float64).reshape(shape)
    except OverflowError:
        raise ArgumentError(f"{name} holds a number too large for 64 bits") from None


def _index(at: int, shape: list[int]) -> str:
    return "".join(f"[{index}]" for index in np.unravel_index(at, shape))


def layer_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ArgumentError(f"{quote(text)} is not a layer number")
    if int(text) >= MAX_LAYERS:
        raise ArgumentError(f"layer {int(text)} is past the limit of {MAX_LAYERS} layers")
    return int(text)
