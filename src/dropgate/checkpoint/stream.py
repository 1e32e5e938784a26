"""One pass over a file in constant memory: its SHA-256, and the largest magnitude in each tensor."""

import hashlib
import zlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dropgate.checkpoint.headers import BITS, Tensor
from dropgate.progress import Advance
from dropgate.values import MIB, Frozen

CHUNK_BYTES = 4 * MIB
NON_FINITE_FROM = {"F64": 0x7FF << 52, "F32": 0x7F80_0000, "BF16": 0x7F80, "F16": 0x7C00}
NON_FINITE_FROM |= {"F8_E4M3": 0x7F, "F8_E5M2": 0x7C, "F8_E8M0": 0xFF}
HUGE_FROM = {"F32": 0x4E80_0000, "BF16": 0x4E80}
"""2^30: far past any trained weight, and what a flipped exponent bit gives."""
VOCABULARY_TENSORS = ("lm_head.weight", "embed_tokens.weight")


class FileScan(Frozen):
    sha256: str
    non_finite: tuple[str, ...] = ()
    all_zero: tuple[str, ...] = ()
    huge: tuple[str, ...] = ()
    checksums: dict[str, int]
    """CRC-32 of the embedding and the output head, to tell whether they are the same."""


def scan_file(path: Path, tensors: Mapping[str, Tensor], advance: Advance) -> FileScan:
    """`tensors` are in file order. A second thread hashes one buffer while this one fills and examines the other."""
    digest = hashlib.sha256()
    buffers = [memoryview(bytearray(CHUNK_BYTES)) for _ in range(2)]
    hashing: list[Future[None] | None] = [None, None]
    peaks: dict[str, int] = {}
    checksums: dict[str, int] = {}
    turn = 0
    with path.open("rb") as file, ThreadPoolExecutor(1) as hasher:

        def read(most: int) -> memoryview:
            nonlocal turn
            turn ^= 1
            if pending := hashing[turn]:
                pending.result()
            chunk = buffers[turn][: file.readinto(buffers[turn][: min(most, CHUNK_BYTES)])]
            hashing[turn] = hasher.submit(digest.update, chunk)
            advance(len(chunk))
            return chunk

        for name, tensor in tensors.items():
            while file.tell() < tensor.start and read(tensor.start - file.tell()):
                pass
            dtype = _value_type(name, tensor)
            end = tensor.start + tensor.size_bytes
            while file.tell() < end and (chunk := read(end - file.tell())):
                if dtype in NON_FINITE_FROM:
                    peaks[name] = max(peaks.get(name, 0), _largest_magnitude(chunk, dtype))
                if name.endswith(VOCABULARY_TENSORS):
                    checksums[name] = zlib.crc32(chunk, checksums.get(name, 0))
        while read(CHUNK_BYTES):
            pass
    types = {name: _value_type(name, tensors[name]) for name in peaks}
    non_finite = {name: None for name, peak in peaks.items() if peak >= NON_FINITE_FROM[types[name]]}
    return FileScan(
        sha256=digest.hexdigest(),
        non_finite=tuple(non_finite),
        all_zero=tuple(name for name, peak in peaks.items() if peak == 0),
        huge=tuple(n for n, peak in peaks.items() if peak >= HUGE_FROM.get(types[n], 2**64) and n not in non_finite),
        checksums=checksums,
    )


def _value_type(name: str, tensor: Tensor) -> str:
    """MXFP4 keeps its E8M0 scales in plain bytes."""
    return "F8_E8M0" if tensor.dtype == "U8" and name.endswith("_scales") else tensor.dtype


def _largest_magnitude(chunk: memoryview, dtype: str) -> int:
    """As a bit pattern. Floats order like their bits, so two integer maxima find it with no copy."""
    width = BITS[dtype] // 8
    count = len(chunk) // width
    unsigned = int(np.frombuffer(chunk, f"<u{width}", count).max(initial=0))
    sign = 1 << (BITS[dtype] - 1)
    if unsigned < sign or dtype == "F8_E8M0":
        return unsigned
    return max(unsigned - sign, int(np.frombuffer(chunk, f"<i{width}", count).max(initial=0)))
