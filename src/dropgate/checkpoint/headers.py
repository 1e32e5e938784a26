"""Safetensors headers: every tensor's name, type and shape, for a few kilobytes of reading."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dropgate.runtime.values import KIB

MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit.
FIRST_READ_BYTES = 64 * KIB
LFS_POINTER = b"version https://git-lfs"
BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 16),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "I8", "U8", "BOOL"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
Problem = Literal["pointer", "cut", "malformed"]


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int = 0
    """Offset in its file."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.elements * BITS[self.dtype] // 8


@dataclass(frozen=True)
class Shard:
    name: str
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    problem: Problem | None = None
    detail: str = ""


def read_shard(name: str, size_bytes: int, read: Callable[[int, int], bytes]) -> Shard:
    """`read(start, length)` is asked only for bytes inside the file."""
    if size_bytes < 8:
        return Shard(name, problem="cut", detail=f"it has {size_bytes} bytes")
    head = read(0, min(size_bytes, FIRST_READ_BYTES))
    if head.startswith(LFS_POINTER):
        return Shard(name, problem="pointer")
    data_start = 8 + int.from_bytes(head[:8], "little")
    if data_start > MAX_HEADER_BYTES:
        return Shard(name, problem="malformed", detail=f"it starts with {head[:16]!r}")
    if data_start > size_bytes:
        return Shard(name, problem="cut", detail=f"it ends inside its header, at {size_bytes:,} bytes")
    if data_start > len(head):
        head += read(len(head), data_start - len(head))
    try:
        tensors, end = _parse(head[8:data_start], data_start)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return Shard(name, problem="malformed", detail=f"{type(error).__name__}: {str(error)[:200]}")
    if end != size_bytes:
        detail = f"its header describes {end:,} bytes and the file has {size_bytes:,}"
        return Shard(name, tensors, "cut" if end > size_bytes else "malformed", detail)
    return Shard(name, tensors)


def _parse(header: bytes, data_start: int) -> tuple[dict[str, Tensor], int]:
    entries = json.loads(header)
    entries.pop("__metadata__", None)
    tensors, position = {}, 0
    for name, entry in sorted(entries.items(), key=lambda pair: tuple(pair[1]["data_offsets"])):
        tensor = Tensor(entry["dtype"], tuple(entry["shape"]), data_start + position)
        if len(tensor.shape) > 16 or not all(type(side) is int and 0 <= side < 2**63 for side in tensor.shape):
            raise ValueError(f"{name} has the shape {entry['shape']}")
        if entry["data_offsets"] != [position, position + tensor.size_bytes]:
            raise ValueError(f"the offsets of {name} do not match its shape and its neighbours")
        tensors[name] = tensor
        position += tensor.size_bytes
    return tensors, data_start + position
