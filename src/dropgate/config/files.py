"""Reads a file that a person wrote into a typed model, or says which line is wrong and why."""

import codecs
import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, TypeVar

import yaml
from pydantic import BaseModel, Field, ValidationError, model_validator

from dropgate.errors import InputError
from dropgate.runtime.values import MIB, Frozen

MAX_CONFIG_BYTES = MIB
MAX_NODES = 100_000
NOT_TEXT = {
    ("an Excel workbook", "Save the sheet as CSV UTF-8."): (".xlsx", ".xlsm", ".xlsb", ".xls"),
    ("a spreadsheet", "Export the sheet as CSV."): (".ods", ".numbers"),
    ("a binary table", "Export it as JSONL or CSV."): (".parquet", ".arrow", ".feather", ".pkl"),
    ("compressed", "Unpack it."): (".gz", ".zip", ".xz", ".zst", ".bz2"),
}
M = TypeVar("M", bound=BaseModel)
Location = tuple[str | int, ...]


def suggest(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(names[:30])}."


def _plain(key: object) -> str:
    return re.sub(r"[- ]", "_", str(key).strip().lower())


def added_key(default: Any) -> Any:
    """For a key that format 1 began without. Stored keys are hashes of whole sections, so it counts only when set."""
    return Field(default=default, exclude_if=lambda value: value == default)


class Section(Frozen):
    """A mapping in a file. Keys may come in any letter case. An empty section is fine; an empty value is a slip."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        names = list(cls.model_fields)
        cleaned: dict[str, Any] = {}
        for key, value in data.items():
            if _plain(key) not in names:
                raise _BadKeyError(str(key), f"unknown key {key!r}. {suggest(_plain(key), names)}")
            if _plain(key) in cleaned:
                raise _BadKeyError(str(key), f"{key!r} is given twice")
            default = cls.model_fields[_plain(key)].get_default(call_default_factory=True)
            if value is None and not isinstance(default, dict | tuple | BaseModel):
                raise _BadKeyError(str(key), f"{key!r} has no value; give one or remove the key")
            cleaned[_plain(key)] = 1 if (key, value) == ("format", "1") else value
        return {key: value for key, value in cleaned.items() if value is not None}


class _BadKeyError(ValueError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def read_text(path: Path, *, limit_bytes: int = MAX_CONFIG_BYTES) -> str:
    """UTF-8 or, with its byte-order mark, UTF-16; any line ending."""
    try:
        check_file(path, limit_bytes)
        with path.open("rb") as file:
            # A pipe has no size. In pieces: one read of the whole limit would allocate that much.
            data = b"".join(islice(iter(partial(file.read, MIB), b""), limit_bytes // MIB + 1))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit_bytes:
        raise _too_large(path, limit_bytes)
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text.", "Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def open_text(path: Path, *, limit_bytes: int | None = None) -> Iterator[TextIO]:
    """As `read_text`, for a file that is read a line at a time."""
    try:
        check_file(path, limit_bytes)
        with path.open("rb") as start:
            encoding = encoding_of(start.read(2))
        with path.open(encoding=encoding) as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text.", "Save the file as UTF-8.") from None


def check_file(path: Path, limit_bytes: int | None) -> None:
    """What can be refused with nothing read."""
    for (kind, fix), suffixes in NOT_TEXT.items():
        if path.suffix.lower() in suffixes:
            raise InputError(f"{path} is {kind}, which dropgate does not read.", fix)
    if limit_bytes and path.stat().st_size > limit_bytes:
        raise _too_large(path, limit_bytes)


def _too_large(path: Path, limit_bytes: int) -> InputError:
    return InputError(f"{path} is larger than the limit of {limit_bytes // MIB:,} MiB.")


def encoding_of(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_yaml(path: Path) -> Any:
    return _Document(path).data


def load_yaml(path: Path, model: type[M]) -> M:
    document = _Document(path)
    try:
        return model.model_validate(document.data, context={"folder": path.absolute().parent})
    except ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error")
        location = (*first["loc"], cause.key) if isinstance(cause, _BadKeyError) else first["loc"]
        problem = str(cause) if cause else first["msg"].lower()
        if not cause and isinstance(first["input"], str | int | float):
            problem += f", not {first['input']!r}"
        where = ".".join(map(str, first["loc"]))
        problem = f"{where}: {problem}" if where else problem
        end = "" if problem.endswith((".", "?")) else "."
        raise InputError(f"{path}, line {document.line_of(location)}: {problem}{end}") from None


class _Document:
    """YAML's values with their lines. Scalars follow YAML 1.2, so `22:00` and `no` stay text."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[tuple[str, ...], int] = {}
        self._nodes = 0
        try:
            if not (text := read_text(path)).strip():
                raise InputError(f"{path} is empty.", "Write it again, or remove it.")
            root = yaml.compose(text, Loader=yaml.SafeLoader)
            self.data = (self._build(root, ()) if root else None) or {}
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            fix = "Indent with spaces." if "'\\t'" in str(error.problem) else ""
            if pasted := re.search(r"(?m)(^ *|[:-])\xa0", text):
                at = text.count("\n", 0, pasted.end()) + 1
                fix = f"Line {at} has a no-break space, as pasted text often does. Type a plain one."
            raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}.", fix) from None
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None

    def line_of(self, location: Location) -> int:
        keys = tuple(map(_plain, location))
        return next((self._lines[keys[:end]] for end in range(len(keys), 0, -1) if keys[:end] in self._lines), 1)

    def _build(self, node: yaml.Node, at: tuple[str, ...]) -> Any:
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise InputError(f"{self._path} expands to more than {MAX_NODES:,} values.")
        self._lines.setdefault(at, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*at, str(index))) for index, item in enumerate(node.value)]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in own:
                raise InputError(f"{self._path}, line {line}: {name!r} is given twice.", "Keep one of them.")
            if name == "<<" and isinstance(value, yaml.MappingNode):
                merged = self._build(value, at)
            else:
                self._lines[(*at, _plain(name))] = line
                own[name] = self._build(value, (*at, _plain(name)))
        return merged | own


def _scalar(text: str) -> object:
    words: dict[str, object] = {"": None, "~": None, "null": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d*\.\d+([eE][-+]?\d+)?", text) else text
