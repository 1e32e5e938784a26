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
ROUNDED = re.compile(r"\d[.,]\d{5}E\+(1[1-9]|2[01])")
"""As a spreadsheet shows an identifier of 12 to 22 digits."""
FLOAT_DIGITS = 15


def decimal_mark(answers: Iterable[tuple[str, str]], delimiter: str, match: str) -> str:
    """Of answers, each with where it stands."""
    shown: dict[str, list[str]] = {}
    unclear: list[tuple[str, str]] = []
    for where, answer in (each for each in answers if not each[1].isdecimal()):
        if delimiter:
            _check_intact(answer, where)
        readings = dict(_readings(answer))
        if len(readings) == 1:
            shown.setdefault(next(iter(readings)), []).append(answer)
        elif len(set(readings.values())) == 2:
            unclear.append((where, answer))
    with_comma = [each for each in unclear if "," in each[1]]
    if delimiter == ";":  # Spreadsheets part cells so where the comma is their decimal mark.
        in_doubt = not shown
    else:  # 2,3 may be a list, unless the answers must be numbers, or there are fractions whichever way they are read.
        has_fractions = match in ("number", "math") or 0 < len(with_comma) < len(unclear)
        in_doubt = "," in shown and not has_fractions and len(shown[","]) < max(len(unclear), 2)
    if unclear and (in_doubt or len(shown) == 2):
        where, answer = (with_comma or unclear)[0]
        values = " or ".join(_plain(value) for _, value in _readings(answer))
        beside = f" The column has {'both ' * (len(shown) == 2)}{' and '.join(each[0] for each in shown.values())}."
        fix = "Write numbers as 1234.5, with no mark for thousands"
        fix += ", and part the cells by commas." if delimiter == ";" else ", and lists as 2, 3."
        raise InputError(f"{where}: the answer {answer} may mean {values}.{beside * bool(shown)}", fix)
    return "," if [*shown] == [","] else "."


def _check_intact(answer: str, where: str) -> None:
    meant = "If it is the answer, save the file as JSONL."
    if NO_ANSWER.fullmatch(answer):
        message = f"{where}: the answer is {answer}, a spreadsheet's or pandas' mark for no value."
        raise InputError(message, f"Fill in the cell. {meant}")
    if ROUNDED.fullmatch(answer):
        message = f"{where}: the answer {answer} looks like a long number that a spreadsheet has rounded."
        raise InputError(message, f"Write it in full, in a column that is formatted as text. {meant}")


def agree(answers: Iterable[tuple[str, ...]]) -> bool:
    """pandas writes 2.0 in a column that has a gap."""
    return len({tuple(re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", each) for each in one) for one in answers}) <= 1


def spellings(answer: str, mark: str, match: str) -> tuple[str, ...]:
    """The answers that it stands for under that match."""
    if answer.isascii() and answer.isdecimal():
        return (answer,)
    if match in ("contains", "exact") and re.fullmatch(r"\d{4}-\d\d-\d\d[ T]00:00:00", answer):
        return answer, answer[:10]
    readings = dict(_readings(answer))
    value = readings.get(mark, next(iter(readings.values()), None))
    if value is None or re.match(r"0\d", answer) or match not in ("number", "math", "contains", "exact"):
        return (answer,)
    # 3.10 may be a version, and $3.10 is an amount.
    as_text = match == "exact" or (match == "contains" and not re.search("[$€£%]", answer))
    plain = _plain(value, keep_zeros=as_text and value != value.to_integral()) + "%" * answer.endswith("%")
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
