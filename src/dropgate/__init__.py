"""dropgate: does a new checkpoint fit, does it work, and is it good?"""

from dropgate.errors import DropgateError, InfrastructureError, InputError, TransientError
from dropgate.findings import Finding, Severity, Verdict

__all__ = ["DropgateError", "Finding", "InfrastructureError", "InputError", "Severity", "TransientError", "Verdict"]
