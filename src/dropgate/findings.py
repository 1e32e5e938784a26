"""What checks and stages report, and the verdict that follows from it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, TypeVar

from pydantic import field_validator

from dropgate.credentials import redact
from dropgate.runtime.values import Frozen

T = TypeVar("T")


class Severity(StrEnum):
    BLOCK = "block"
    HOLD = "hold"
    WARN = "warn"
    NOTE = "note"


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    ERROR = "error"

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "fail": 1, "inconclusive": 3, "error": 4}[self.value]


def as_plain_text(text: object) -> str:
    """Strangers' text stays text: no escape sequences or changes of direction."""
    unsafe = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], redact(str(text)))


class Finding(Frozen):
    code: str
    severity: Severity
    message: str
    fix: str = ""
    evidence: str = ""
    waived: str = ""
    """The slot's reason, when it waives this code."""
    halts: bool = False
    """A hold past which the run cannot go. Other holds let it gather results for the person who decides."""

    @field_validator("message", "fix", "evidence")
    @classmethod
    def _safe_to_store(cls, text: str) -> str:
        return redact(text).encode("utf-8", "replace").decode()[:4000]

    @property
    def ends_run(self) -> bool:
        return self.severity is Severity.BLOCK or (self.severity is Severity.HOLD and self.halts)


def block(code: str, message: str, fix: str = "", evidence: str = "") -> Finding:
    return Finding(code=code, severity=Severity.BLOCK, message=message, fix=fix, evidence=evidence)


def hold(code: str, message: str, fix: str = "", evidence: str = "", *, halts: bool = False) -> Finding:
    return Finding(code=code, severity=Severity.HOLD, message=message, fix=fix, evidence=evidence, halts=halts)


def warn(code: str, message: str, fix: str = "", evidence: str = "") -> Finding:
    return Finding(code=code, severity=Severity.WARN, message=message, fix=fix, evidence=evidence)


def note(code: str, message: str, fix: str = "", evidence: str = "") -> Finding:
    return Finding(code=code, severity=Severity.NOTE, message=message, fix=fix, evidence=evidence)


def apply_waivers(findings: Iterable[Finding], waivers: Mapping[str, str]) -> tuple[Finding, ...]:
    return tuple(
        finding.model_copy(update={"severity": Severity.NOTE, "waived": waivers[finding.code]})
        if finding.code in waivers
        else finding
        for finding in findings
    )


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: list(Severity).index(finding.severity))


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    severities = {finding.severity for finding in findings}
    if Severity.BLOCK in severities:
        return Verdict.FAIL
    return Verdict.INCONCLUSIVE if Severity.HOLD in severities else Verdict.PASS


def some(names: Iterable[str], most: int = 3) -> str:
    """`a, b, c and 4 more`, for messages."""
    listed = list(names)
    shown = ", ".join(listed[:most])
    return f"{shown} and {len(listed) - most:,} more" if len(listed) > most else shown


class Part(Frozen):
    """Some fields of a run's outcome. A part changes only those that it was given; `outcome/parts.py` has them all."""


@dataclass(frozen=True)
class Staged(Generic[T]):
    """A value for the next stage, a line for people, and what the stage has found and learnt."""

    value: T
    summary: str
    findings: tuple[Finding, ...] = ()
    parts: tuple[Part, ...] = ()


def given_fields(*parts: Part) -> dict[str, Any]:
    return {name: getattr(part, name) for part in parts for name in part.model_fields_set}
