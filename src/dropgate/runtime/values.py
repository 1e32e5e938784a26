"""The base of every value that is stored or crosses a stage, and how such values get a stable identity."""

import hashlib
import json

from pydantic import BaseModel, ConfigDict

KIB, MIB, GIB = 2**10, 2**20, 2**30


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())


def fingerprint(*parts: object) -> str:
    """SHA-256 of JSON-like values, whatever the order of their keys. Stored keys rest on it: keep it stable."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
