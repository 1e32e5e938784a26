"""Answers that are numbers, as pandas and spreadsheets write them. The whole column decides what a comma means."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal

from dropgate.errors import InputError

NUMERAL = re.compile(r"(-?)[$€£]? ?([\d.,][\d.,' \xa0\u202f]{0,60}?)([eE][-+]?\d{1,2})?\s?(?:(%)|[$€£])?")
FORMS = {
    point: re.compile(rf"([1-9]\d{{0,2}}(?:[{group}' \xa0\u202f]\d{{3}})+|\d+|(?=\.))(?:[{point}](\d+))?")
    for point, group in (".,", ",.")
}
"""By their decimal mark."""
NO_ANSWER = re.compile(r"#(N/A|NAME\?|(VALUE|REF|NUM|NULL|DIV/0|SPILL)!)|#{5,}|nan|<NA>|NaT")
ROUNDED = re.compile(r"\d[.,]\d{5}E\+\d\d")
FLOAT_DIGITS = 15


def decimal_mark(answers: Iterable[tuple[str, str]], delimiter: str) -> str:
    """Of answers, each with where it stands."""
    shown: dict[str, str] = {}
    unclear = None
    for where, answer in answers:
        if NO_ANSWER.fullmatch(answer):
            raise InputError(f"{where}: the answer is {answer}, a spreadsheet's or pandas' mark for no value.")
        if ROUNDED.fullmatch(answer):
            message = f"{where}: the answer {answer} looks like a long number that a spreadsheet has rounded."
            raise InputError(message, "Write it in full, in a column that is formatted as text.")
        readings = dict(_readings(answer))
        if len(readings) == 1:
            shown.setdefault(next(iter(readings)), answer)
        elif len(set(readings.values())) == 2 and (unclear is None or "," not in unclear[1]):
            unclear = where, answer
    # Spreadsheets part cells by semicolons where the comma is their decimal mark.
    if unclear and (len(shown) == 2 or (not shown and delimiter == ";" and "," in unclear[1])):
        values = " or ".join(_plain(value) for _, value in _readings(unclear[1]))
        mixed = f" The column has both {' and '.join(shown.values())}." if shown else ""
        fix = "Write numbers as 1234.5, with no mark for thousands."
        raise InputError(f"{unclear[0]}: the answer {unclear[1]} may mean {values}.{mixed}", fix)
    return "," if [*shown] == [","] else "."


def spellings(answer: str, mark: str, match: str) -> tuple[str, ...]:
    """The answers that it stands for under that match."""
    if match in ("contains", "exact") and re.fullmatch(r"\d{4}-\d\d-\d\d[ T]00:00:00", answer):
        return answer, answer[:10]
    readings = dict(_readings(answer))
    value = readings.get(mark, next(iter(readings.values()), None))
    if value is None or re.match(r"0\d", answer) or match not in ("number", "math", "contains", "exact"):
        return (answer,)
    plain = _plain(value, keep_zeros=match == "exact" and value != value.to_integral()) + "%" * answer.endswith("%")
    if match in ("number", "math"):
        return (plain,)
    return tuple(dict.fromkeys((answer, plain)))


def _readings(answer: str) -> Iterator[tuple[str, Decimal]]:
    if numeral := NUMERAL.fullmatch(answer):
        for mark, form in FORMS.items():
            if parts := form.fullmatch(numeral[2]):
                digits = re.sub(r"\D", "", parts[1]) + (f".{parts[2]}" if parts[2] else "")
                yield mark, Decimal(numeral[1] + digits + (numeral[3] or ""))


def _plain(value: Decimal, *, keep_zeros: bool = False) -> str:
    """A float's last digits are noise, as in 0.30000000000000004."""
    if value != value.to_integral() and FLOAT_DIGITS < len(value.as_tuple().digits) <= FLOAT_DIGITS + 2:
        value = Decimal(f"{float(value):.{FLOAT_DIGITS}g}")
    text = f"{value:f}"
    return text if keep_zeros or "." not in text else text.rstrip("0").removesuffix(".")
