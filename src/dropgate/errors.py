"""Every exception that dropgate raises. A bad model is not one of them: it is a finding."""

import re
from collections.abc import Mapping
from typing import Any, Self

from dropgate.credentials import redact


class DropgateError(Exception):
    """Carries a message that can be shown as it is, and the next step where there is one."""

    def __init__(self, message: str, fix: str = "") -> None:
        self.message, self.fix = redact(message), redact(fix)
        super().__init__(self.message, self.fix)

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip()


class InputError(DropgateError):
    """The command, a file or a name is wrong. No verdict is recorded."""


class ElsewhereError(InputError):
    """The work belongs on another host, or at a later hour. Where there are workers, it is queued there."""

    def __init__(
        self,
        message: str,
        fix: str = "",
        *,
        queue: str | None = None,
        not_before_s: float = 0,
        flow: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message, fix)
        self.queue, self.not_before_s, self.flow, self.parameters = queue, not_before_s, flow, parameters


class OverBudgetError(DropgateError):
    """The slot's hours of GPU are spent. The verdict is `inconclusive`, and the run can be resumed."""


class CancelledError(DropgateError):
    """A person stopped the run. The verdict is `error`, and nothing tries it again."""


class InfrastructureError(DropgateError):
    """Our side broke. The verdict is `error`, which says nothing about the model."""


class TransientError(InfrastructureError):
    """Our side broke in a way that another try may get past."""


class FilesChangedError(InfrastructureError):
    """A checkpoint's files are no longer those that its digest names."""


class BootRefusedError(InfrastructureError):
    """vLLM does not start for a model that a run needs besides its candidate, or for the candidate a second time."""


class EngineLostError(InfrastructureError):
    """The engine died or stopped answering."""


class EngineHungError(EngineLostError):
    """Its front end may still answer."""


class RequestError(InfrastructureError):
    """One request failed, while the server may answer others."""

    def about(self, item: str, fix: str) -> Self:
        """A copy, since requests that share a call share its error."""
        named = type(self).__new__(type(self), *self.args)
        vars(named).update(vars(self), message=f"{item}: {self.message.rstrip('.')}.", fix=f"{self.fix} {fix}".strip())
        return named


class TooLongError(RequestError):
    """It does not fit the context."""


class RequestRefusedError(RequestError):
    """The engine answered a request with an error."""

    def __init__(self, message: str, status: int, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after_s, self._said = status, retry_after_s, message

    @property
    def is_about_nan(self) -> bool:
        """vLLM cannot write a NaN as JSON, and says so."""
        return re.search(r"JSON compliant|\bnan\b", self._said, re.IGNORECASE) is not None

    @property
    def is_about_length(self) -> bool:
        return "maximum context length" in self._said
