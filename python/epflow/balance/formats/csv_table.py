"""Reads a table of loads as people and spreadsheets save it: a row a layer, a column an expert.

Whatever is not plain from the file is either reported in a note or refused with its cause.
"""

import csv
import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...errors import ArgumentError
from ..planner import MAX_EXPERTS, Floats
from .files import MAX_LAYERS, layer_number, quote

MAX_LINES = 100_000
MAX_LINE_LENGTH = 1 << 18
_SPARE_CELLS = 64  # rows and columns beyond the table's own: titles, labels, totals

_GAPS = " '\u00a0\u202f\u2019"  # mark thousands under either convention
_DIGITS = re.compile("[0-9]+")
_TOTAL = re.compile(r"(grand )?(totals?|sum)", re.IGNORECASE)
_EXPERT_COLUMN = re.compile("experts?([ _]?(id|idx|index))?")
# What a spreadsheet saves for a formula that failed. Other languages have their own words, in
# capitals and nearly always with a mark, and a column that is too narrow gives a run of #.
_KNOWN_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)|Err:[0-9]{3}")
_LIKE_AN_ERROR = re.compile(
    r"#{3,}|#(NV|YOK|HIÁNYZIK)|#(?=.*[/!?_])[¡¿]?[^\W\d]([^\W\d]|[./]|/0)*[!?]?"
)
_LAYER_LABEL = re.compile(r"[^\W\d][^0-9]*([0-9]+)[^0-9]*")


class _Convention:
    """A way of writing numbers."""

    def __init__(self, decimal: str, thousands: str) -> None:
        whole = rf"[1-9][0-9]{{0,2}}(?:[{thousands}{_GAPS}][0-9]{{3}})+|[0-9]+"
        digits = rf"(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[-+]?[0-9]+)?"
        self.fits = re.compile(rf"[-+]?(?:{digits}|nan|inf(?:inity)?)", re.I | re.A).fullmatch
        self._plain = str.maketrans(decimal, ".", thousands + _GAPS)

    def read(self, cell: str) -> float:
        return float(cell.translate(self._plain))


_POINT, _COMMA = _Convention(".", ","), _Convention(",", ".")


@dataclass
class _Row:
    line: int
    cells: list[str]


def parse_csv(text: str, notes: list[str]) -> tuple[list[int], Floats]:
    """Gives the layers' numbers and their loads, and adds to `notes` what it had to infer."""
    rows, delimiter = _split(text)
    header, rows = _find_table(rows, notes)
    layer_column, columns = _name_columns(header, len(rows[0].cells), notes)
    if columns is None:
        layer_column = 0 if _starts_with_layers(rows, notes) else None
        columns = list(range(layer_column is not None, len(rows[0].cells)))
    if len(columns) < 2:
        raise ArgumentError(
            f"it has {'one column' if columns else 'no column'} of loads; "
            "the table needs one row a layer and one column an expert"
        )
    layers = list(range(len(rows))) if layer_column is None else _read_layers(rows, layer_column)
    return layers, _read_numbers(rows, columns, delimiter)


def _is_number(cell: str) -> bool:
    return bool(_POINT.fits(cell) or _COMMA.fits(cell))


def _is_error(cell: str) -> bool:
    like_one = _LIKE_AN_ERROR.fullmatch(cell) and cell == cell.upper()
    return bool(like_one or _KNOWN_ERROR.fullmatch(cell))


def _is_value(cell: str) -> bool:
    """A number, or what stands where one should be."""
    return _is_number(cell) or _is_error(cell)


def _is_comment(cells: list[str], width: int | None) -> bool:
    """`width` is that of the table's rows, if any of them shows it."""
    first, rest = cells[0], cells[1:]
    if not first.startswith("#"):
        return False
    values, fits = sum(map(_is_value, rest)), width in (None, len(cells))
    if _KNOWN_ERROR.fullmatch(first):
        return bool(rest) and not values and not fits
    return not (_is_error(first) and fits and 2 * values > len(rest))


def _pattern(cell: str) -> str:
    """The same for names that differ only in their numbers."""
    return _DIGITS.sub("0", cell)


def _choose_delimiter(lines: list[str]) -> str:
    """Each line votes with the numbers that it splits into, so a title counts for little."""
    votes: Counter[str] = Counter({",": 0})
    for line in lines[:_SPARE_CELLS]:
        plain = re.sub('"[^"]*"', "0", line).strip()
        if mark := next((mark for mark in "\t;|, " if mark in plain), None):
            votes[mark] += sum(_is_number(cell.strip()) for cell in plain.split(mark))
    return votes.most_common(1)[0][0]


def _split(text: str) -> tuple[list[_Row], str]:
    """Drops blank rows, and the empty columns around the table."""
    lines = re.split("\r\n|\r|\n", text, maxsplit=MAX_LINES)
    if len(lines) > MAX_LINES:
        raise ArgumentError(f"too large: the limit is {MAX_LINES:,} lines")
    if max(map(len, lines)) > MAX_LINE_LENGTH:
        raise ArgumentError(f"too large: the limit is {MAX_LINE_LENGTH:,} characters a line")
    delimiter = _choose_delimiter([line for line in lines if _DIGITS.search(line)])
    if delimiter == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    line = 1  # where the next row starts
    try:
        for raw in reader:
            if line < reader.line_num == len(lines) and text.count('"') % 2:
                raise ArgumentError(f"line {line} opens a quote that never closes")
            cells = [cell.strip() for cell in raw] if "".join(raw).strip() else []
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(_Row(line, cells))
            line = reader.line_num + 1
            if len(rows) > MAX_LAYERS + _SPARE_CELLS or len(cells) > MAX_EXPERTS + _SPARE_CELLS:
                raise ArgumentError(
                    f"too large: the limits are {MAX_LAYERS} layers and {MAX_EXPERTS} experts, "
                    "with one row a layer and one column an expert"
                )
    except csv.Error as error:
        raise ArgumentError(f"line {line}: {error}; is a quote left open?") from None
    margin = min((next(at for at, cell in enumerate(row.cells) if cell) for row in rows), default=0)
    return [_Row(row.line, row.cells[margin:]) for row in rows], delimiter


def _counts_experts(cells: list[str]) -> bool:
    """Whether the row is a header of bare expert numbers, as pandas writes."""
    corner = cells[0]
    numbers = cells if _DIGITS.search(corner) else cells[1:]
    # Without a corner cell, a short run from 1 is as likely to be loads.
    starts = (0, 1) if len(numbers) < len(cells) or len(cells) >= 16 else (0,)
    return len(numbers) > 1 and any(
        numbers == [str(start + at) for at in range(len(numbers))] for start in starts
    )


def _holds_loads(cells: list[str], width: int) -> bool:
    """Errs towards yes, so that a damaged first row is refused and not skipped as a title."""
    is_comment = _is_comment(cells, width)
    numbers = sum(map(_is_number if is_comment else _is_value, cells))
    if _KNOWN_ERROR.fullmatch(cells[0]) and not is_comment:
        return True
    if _is_number(cells[0]):
        return len(cells) == width or 2 * numbers > len(cells)
    return numbers > 1 + len(cells) // 2 or (len(cells) == width and 2 * numbers >= width)


def _find_table(rows: list[_Row], notes: list[str]) -> tuple[list[str] | None, list[_Row]]:
    """Gives the header, if there is one, and the rows of loads."""
    widths = Counter(len(row.cells) for row in reversed(rows) if not row.cells[0].startswith("#"))
    usual = max(widths, key=widths.__getitem__, default=None)
    comments = [row for row in rows[1:] if _is_comment(row.cells, usual)]
    rows = [row for row in rows if not _is_comment(row.cells, usual) or row is rows[0]]
    if len(rows) > 1 and _TOTAL.fullmatch(rows[-1].cells[0]):
        notes.append(f"line {rows.pop().line}, the totals, is left out")
    width = len(rows[-1].cells) if rows else 0
    if len(rows) > 2:
        width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    first = next((at for at, row in enumerate(rows) if _holds_loads(row.cells, width)), None)
    if first is None:
        example = f"; line {rows[-1].line} ends with {quote(rows[-1].cells[-1])}" if rows else ""
        raise ArgumentError(f"no row of numbers found{example}")
    label = _pattern(rows[first].cells[0])
    while first and "0" in label and _pattern(rows[first - 1].cells[0]) == label:
        first -= 1  # a layer's row, however few of its cells are numbers
    header = rows[first - 1].cells if first and len(rows[first - 1].cells) > width // 2 else None
    named = header is not None and len(header) == width
    rows = rows[first:]
    bare = _is_number(rows[0].cells[0])
    if not named and _counts_experts(rows[0].cells) and (len(rows) > 1 or not bare):
        if bare:
            notes.append(f"line {rows[0].line} counts the experts, so it is read as a header")
        header = rows.pop(0).cells
    if not rows:
        raise ArgumentError("it has a header and no loads")
    for row in comments:
        if len(row.cells) >= width > 1 and all(map(_is_number, row.cells[1:])):
            notes.append(f"line {row.line} starts with #, so it is a comment and not a layer")
    for row in rows:
        if len(row.cells) != width:
            raise ArgumentError(
                f"line {row.line} has {len(row.cells)} cells, where other rows have {width}; "
                f"it starts with {quote(row.cells[0])}"
            )
    return header, rows


def _name_columns(
    header: list[str] | None, width: int, notes: list[str]
) -> tuple[int | None, list[int] | None]:
    """Gives the layer column and the experts' columns, or no columns if the header cannot tell."""
    if header is None:
        return None, None
    names = [name.lstrip("# ").lower() for name in header]
    patterns = [_pattern(name) for name in names]
    pattern, uses = Counter(reversed(patterns)).most_common(1)[0]
    numbered = "0" in pattern and (uses > 1 or width <= 2)
    if len(names) == width and sum(bool(_EXPERT_COLUMN.fullmatch(name)) for name in names) == 1:
        raise ArgumentError(
            "its rows are experts; the table needs one row a layer and one column an expert"
        )
    if numbered and len(names) == width - 1 == uses:  # R leaves out the corner cell
        names, patterns = ["", *names], ["", *patterns]
    if len(names) != width:
        if numbered:
            raise ArgumentError(f"the header has {len(names)} cells, but the rows have {width}")
        return None, None  # a title
    if not numbered:
        if names[0] and "layer" not in names[0]:
            return None, None
        return 0, [at for at in range(1, width) if not _TOTAL.fullmatch(names[at])]
    if "layer" in pattern:
        raise ArgumentError("its columns are layers; transpose it to one row a layer")

    others = [at for at in range(width) if patterns[at] != pattern]
    first = 0 if 0 in others and not _TOTAL.fullmatch(names[0]) else None
    layer_column = next((at for at in others if "layer" in names[at]), first)
    for at in others:
        if _TOTAL.fullmatch(names[at]):
            notes.append(f"column {at + 1}, the totals, is left out")
        elif at != layer_column and (at > 0 or names[at] not in ("", "index", "unnamed: 0")):
            raise ArgumentError(
                f"column {at + 1}, {quote(names[at])}, is neither an expert nor the layer"
            )
    experts = [at for at in range(width) if patterns[at] == pattern]
    return layer_column, _in_expert_order(experts, names)


def _in_expert_order(columns: list[int], names: list[str]) -> list[int]:
    """Sorted as text, expert_10 stands before expert_2."""
    numbers = {at: int(_DIGITS.findall(names[at])[-1][:9]) for at in columns}
    ordered = sorted(columns, key=numbers.__getitem__)
    for expected, at in enumerate(ordered, min(numbers[ordered[0]], 1)):
        if numbers[at] != expected:
            problem = "repeats an expert" if numbers[at] < expected else f"skips expert {expected}"
            raise ArgumentError(f"the header {problem}, at column {at + 1}, {quote(names[at])}")
    return ordered


def _totals_agree(rows: list[_Row], first_column: int) -> bool:
    """Every layer of a real recording has seen the same tokens."""
    table = [row.cells[first_column:] for row in rows]
    if len(table) < 2 or not all(_POINT.fits(cell) for cells in table for cell in cells):
        return False
    return len({sum(map(_POINT.read, cells)) for cells in table}) == 1


def _starts_with_layers(rows: list[_Row], notes: list[str]) -> bool:
    """Decides from the values alone, for a table without a telling header."""
    cells, width = [row.cells[0] for row in rows], len(rows[0].cells)
    if not any(map(_is_number, cells)):
        return True
    if width < 2 or not all(_POINT.fits(cell) for cell in cells):
        return False
    values = [_POINT.read(cell) for cell in cells]
    if not all(value.is_integer() and 0 <= value < MAX_LAYERS for value in values):
        return False
    steps = {after - before for before, after in pairwise(sorted(values))}
    # Models have an even number of experts, so a layer column makes the width odd.
    odd, rising = width % 2 == 1, values == sorted(values)
    if 0 in steps or _totals_agree(rows, 0):
        return False
    counts_up = steps == {1} and (odd or (rising and (len(rows) > 2 or values[0] == 0)))
    if counts_up or (odd and values[0] == 0) or (rising and _totals_agree(rows, 1)):
        notes.append("the first column is read as layer numbers; a header row would settle it")
        return True
    if rising and len(rows) > (1 if odd else 5):
        raise ArgumentError(
            "cannot tell whether the first column holds layer numbers or loads; add a header row, "
            "such as layer,expert_0,expert_1,..."
        )
    return False


def _read_layers(rows: list[_Row], column: int) -> list[int]:
    lines: dict[int, int] = {}
    for row in rows:
        cell = row.cells[column]
        if not _is_error(cell) and (label := _LAYER_LABEL.fullmatch(cell)):
            cell = label[1]
        elif _is_number(cell):  # such as 3.0, 3,00 or 3.0e+00
            cell = f"{(_POINT if _POINT.fits(cell) else _COMMA).read(cell):.9g}"
        try:
            layer = layer_number(cell)
        except ArgumentError as error:
            raise ArgumentError(f"line {row.line}, column {column + 1}: {error}") from None
        if layer in lines:
            raise ArgumentError(f"lines {lines[layer]} and {row.line} are both layer {layer}")
        lines[layer] = row.line
    return list(lines)


def _read_numbers(rows: list[_Row], columns: list[int], delimiter: str) -> Floats:
    cells = [row.cells[at] for row in rows for at in columns]

    def place(index: int) -> str:
        row, column = divmod(index, len(columns))
        return f"line {rows[row].line}, column {columns[column] + 1}"

    def first_misfit(convention: _Convention) -> int:
        return next((at for at, cell in enumerate(cells) if not convention.fits(cell)), len(cells))

    misfits = {convention: first_misfit(convention) for convention in (_POINT, _COMMA)}
    fitting = [convention for convention, at in misfits.items() if at == len(cells)]
    if not fitting:
        at = max(misfits.values())
        if _is_number(cells[at]):
            problem = f"{quote(cells[at])} has another decimal mark than the cells before it"
        else:
            problem = f"{quote(cells[at])} is not a number" if cells[at] else "the cell is empty"
        raise ArgumentError(f"{place(at)}: {problem}")

    convention = fitting[0]
    marked = [at for at, cell in enumerate(cells) if "." in cell or "," in cell]
    if len(fitting) == 2 and marked and delimiter != ",":
        # Every mark has three digits after it. If all loads have one, the readings differ only in
        # scale; if a load of four digits has none, marks do not stand for thousands.
        bare = [cell for cell in cells if cell.isdigit() and cell != "0"]
        convention = _COMMA if "," in cells[marked[0]] else _POINT
        if bare and max(map(len, bare)) < 4:
            raise ArgumentError(
                f"{place(marked[0])}: cannot tell whether {quote(cells[marked[0]])} has a decimal "
                "mark or a thousands separator; save the numbers without separators"
            )

    values = [convention.read(cell) for cell in cells]
    for at, value in enumerate(values):
        if not 0 <= value < math.inf:
            raise ArgumentError(
                f"{place(at)}: the load is {value:g}; loads must be finite and not negative"
            )
    return np.array(values).reshape(len(rows), len(columns))
