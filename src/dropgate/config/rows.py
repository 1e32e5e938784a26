"""A team's own rows, from JSON or CSV as people really save them."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from dropgate.config.files import read_text
from dropgate.errors import InputError
from dropgate.findings import some
from dropgate.runtime.values import MIB

MAX_DATA_BYTES = 1024 * MIB
DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 20
SWALLOWED_LINES = 5
"""Fewer lines than this may look like rows by chance."""
MANY_LINES = 20
"""Of so many, half need look like rows."""
FORMS = "Write one object a line, or one array of objects."
STRING = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")
TWICE = object()
"""In the place of a cell whose name stands twice, with different values."""


class Row(NamedTuple):
    place: str
    """Such as `line 3`."""
    cells: dict[str, Any]
    """By their names in lower case."""


class Record(NamedTuple):
    """A row of CSV as it was written."""

    line: int
    cells: list[str]
    text: str


@dataclass(frozen=True)
class Table:
    path: Path
    rows: Sequence[Row]
    columns: Sequence[str]
    delimiter: str = ""
    """Empty for JSON."""

    def where(self, row: Row) -> str:
        return f"{self.path}, {row.place}"

    def cell(self, row: Row, name: str) -> Any:
        """None if it is blank."""
        if (value := row.cells.get(name)) is TWICE:
            raise InputError(f"{self.where(row)}: two columns are named {name}, and they differ.", "Rename one.")
        return None if isinstance(value, str) and not value.strip() else value


class Written(float):
    """A JSON number that keeps its spelling: the answer 1.50 is not 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def read_table(path: Path, *wanted: Sequence[str]) -> Table:
    """A CSV file's header is found by the `wanted` columns, each given by the names that it may go by."""
    text = read_text(path, limit_bytes=MAX_DATA_BYTES)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _from_csv(path, text, wanted)
    # pandas and Python write NaN for a cell that is empty.
    found = json_rows(path, text.split("\n"), parse_float=Written, parse_constant=lambda _: None)
    rows = [Row(place, _by_name(cells, cells.values())) for place, cells in found]
    return Table(path, rows, list({name: None for row in rows for name in row.cells}))


def no_column(table: Table, names: Sequence[str], fix: str) -> InputError:
    has = f"Its columns are: {some((repr(name[:40]) for name in table.columns), 12)}."
    if len(table.rows) == 1 and (lists := [n for n, v in table.rows[0].cells.items() if isinstance(v, list)]):
        fix += f" If the rows are under {lists[0]!r}: {FORMS}"
    return InputError(f"{table.path} has no column named {'/'.join(names)}. {has}", fix)


def decoded(cell: Any) -> Any:
    """A list or an object that a cell holds as JSON, or as pandas and NumPy print one. Any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy prints no commas, and Python would join the texts.
            value = ast.literal_eval(STRING.sub(lambda part: part[1] + "," * bool(part[2]), cell.strip()))
            return json.loads(json.dumps(value))
    return cell


def json_rows(path: Path, lines: Iterable[str], **options: Any) -> Iterator[Row]:
    """One object a line, or one array of objects. Names keep their case."""
    numbered, first = enumerate(lines, start=1), True
    for number, line in (each for each in numbered if each[1].strip()):
        whole = first and (line.lstrip().startswith("[") or line.strip() == "{")
        text = "\n".join([line.rstrip("\n"), *(rest.rstrip("\n") for _, rest in numbered)]) if whole else line
        try:
            value, first = json.loads(text, **options), False
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "it is nested too deeply")
            at = number + (getattr(error, "lineno", 1) - 1) * whole
            raise InputError(f"{path}, line {at}: not JSON ({problem}).", FORMS) from None
        is_array = whole and isinstance(value, list)
        for index, row in enumerate(value if is_array else [value], start=1):
            place = f"item {index}" if is_array else f"line {number}"
            if not isinstance(row, dict):
                raise InputError(f"{path}, {place}: not a JSON object.", FORMS)
            yield Row(place, row)


def _by_name(names: Iterable[str], cells: Iterable[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for spelt, cell in zip(names, cells, strict=False):
        name = spelt.strip().casefold()
        if found.get(name) in (None, ""):
            found[name] = cell
        elif cell not in (None, "", found[name]):
            found[name] = TWICE
    return found


def _from_csv(path: Path, text: str, wanted: Sequence[Sequence[str]]) -> Table:
    """The header is the early line that names the most wanted columns, by whichever delimiter. Lines above it are a
    title."""
    csv.field_size_limit(16 * MIB)
    lines = text.split("\n", HEADER_WITHIN_ROWS)

    def header(above: int, delimiter: str) -> list[str]:
        return next(csv.reader([lines[above][:MIB]], delimiter=delimiter, skipinitialspace=True), [])

    def merit(choice: tuple[int, str]) -> tuple[int, int, int]:
        names = _by_name(cells := header(*choice), cells)
        found = sum(any(name in names for name in alternatives) for alternatives in wanted)
        return found, -choice[0], len(cells)

    above, delimiter = max(((n, d) for n in range(len(lines[:HEADER_WITHIN_ROWS])) for d in DELIMITERS), key=merit)
    names = header(above, delimiter)
    columns = list(_by_name(names, names))
    if not merit((above, delimiter))[0]:
        return Table(path, (), columns, delimiter)
    records = list(_records(path, "\n".join(lines[above + 1 :]), delimiter, names, above + 1))
    for record, count in _swallowing(records, delimiter, lines[above], len(names)):
        raise InputError(
            f"{path}, line {record.line}: a quote opens here, and takes in {count:,} lines that look like rows.",
            'If they are rows, remove that quote and the one that closes it, or write them as in "a 5"" nail". '
            "If they are one cell, save the file as JSONL.",
        )
    blanks = [""] * len(names)
    rows = [Row(f"line {each.line}", _by_name(names, each.cells + blanks)) for each in records]
    return Table(path, rows, columns, delimiter)


def _records(path: Path, body: str, delimiter: str, header: list[str], above: int) -> Iterator[Record]:
    lines, start = io.StringIO(body).readlines(), 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                message = f"{path}, line {above + start + 1}: {len(cells)} cells, and the header has {len(header)}."
                raise InputError(message, f"Put quotes around text that holds {delimiter!r}.")
            if "".join(cells).strip() and cells != header:
                yield Record(above + start + 1, cells, "".join(lines[start : reader.line_num]).rstrip("\n"))
            start = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {above + start + 1}: {error}.", "Check the quotes of that row.") from None


def _swallowing(records: Sequence[Record], delimiter: str, header: str, width: int) -> Iterator[tuple[Record, int]]:
    """Two stray quotes make valid CSV, with one cell of all that stands between them. Its lines give it away: without
    the quotes, each would be a row like the file's others. Each such record comes with the number of its lines."""
    if not (spanning := [each for each in records if "\n" in each.text]):
        return
    single = [each for each in records if "\n" not in each.text]
    # In prose a space follows a comma, and in most files none follows a delimiter.
    outside = (re.sub(r'"[^"]*"', "x", text) for text in (header, *(each.text for each in records)))
    spaced = delimiter == "\t" or any(f"{delimiter} " in text for text in outside)
    between = re.compile(re.escape(delimiter) + "(?! )" * (not spaced))
    fewest = min(width, *(len(each.cells) for each in records))
    shapes = {_shape(each.cells[-1]) for each in single}
    for record in spanning:
        for index, cell in enumerate(record.cells):
            if len(rows := _as_rows(record.cells[:index], cell, record.cells[index + 1 :], between)) < 2:
                continue
            least = fewest if len(rows) < SWALLOWED_LINES else 2
            alike = [least <= len(row) <= max(width, len(record.cells)) and _could_be_cells(row) for row in rows]
            if width == 1:
                stray = len(spanning) == 1 and len(rows) >= SWALLOWED_LINES
            elif len(rows) >= MANY_LINES:
                stray = alike[0] and sum(alike) > len(rows) / 2
            elif len(rows) == 2:  # In the first column, the second line is a row whatever the cell holds.
                stray = all(alike) and (index > 0 or _shape(rows[0][-1]) in shapes)
            else:
                asks = [row[0].endswith("?") for row in rows]
                ends_in_its_question = index == 0 and asks[-1] and sum(asks) == 1
                stray = alike[0] and alike[-1] and sum(alike) > 0.8 * len(rows) and not ends_in_its_question
            if stray:
                yield record, len(rows)


def _as_rows(before: list[str], cell: str, after: list[str], between: re.Pattern[str]) -> list[list[str]]:
    """What a record would be without the quotes around that cell."""
    if "\n" not in cell:
        return []
    if cell.count("\n") + 1 < SWALLOWED_LINES:
        cell = re.sub(r"(?<!\w)[1-9]\d{0,2}(?:,\d{3})+(?!\d)", "9", cell)
    first, *middle, last = cell.split("\n")
    rows = [between.split(line) for line in middle if line.strip()]
    return [before + between.split(first), *rows, between.split(last) + after]


def _could_be_cells(cells: Sequence[str]) -> bool:
    """A comma within brackets is code's."""
    opened = (sum(map(cell.count, "([{")) > sum(map(cell.count, ")]}")) for cell in cells[:-1])
    return sum(bool(cell.strip()) for cell in cells) > 1 and not any(opened)


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d]+( [^\W\d]+)*", "a", cell.strip()))
