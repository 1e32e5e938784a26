"""One pass over a file in constant memory: its SHA-256, each tensor's largest magnitude, and its scales' values."""

import hashlib
import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from pydantic import Field

from dropgate.checkpoint.headers import BITS, Tensor
from dropgate.runtime.progress import Advance
from dropgate.runtime.values import MIB, Frozen

CHUNK_BYTES = 4 * MIB
NON_FINITE_FROM = {"F64": 0x7FF << 52, "F32": 0x7F80_0000, "BF16": 0x7F80, "F16": 0x7C00}
NON_FINITE_FROM |= {"F8_E4M3": 0x7F, "F8_E5M2": 0x7C, "F8_E8M0": 0xFF}
HUGE_FROM = {"F32": 0x4E80_0000, "BF16": 0x4E80}
"""2^30: far past any trained weight, and what a flipped exponent bit gives."""
VOCABULARY_TENSORS = ("lm_head.weight", "embed_tokens.weight")
SCALE = re.compile(r"(weight|input)_(global_)?scale(_2|_inv)?$|[._]scales$")
CACHE_SCALE = re.compile(r"\.(k|v|kv)_scale$")
GLOBAL_SCALE = re.compile(r"_global_scale$|\.weight_scale_2$")
NORMAL_FROM = {"F32": 0x0080_0000, "BF16": 0x0080}
"""Narrower types reach their denormals in healthy checkpoints."""


class ScaleCounts(Frozen):
    """Of one tensor's values."""

    negative: int = 0
    zero: int = 0
    denormal: int = 0
    dead_experts: int = 0
    """Of stacked experts, those whose scales are all zero."""


class FileScan(Frozen):
    sha256: str
    non_finite: tuple[str, ...] = ()
    all_zero: tuple[str, ...] = ()
    huge: tuple[str, ...] = ()
    checksums: dict[str, int]
    """CRC-32 of the embedding and the output head, to tell whether they are the same."""
    odd_scales: dict[str, ScaleCounts] = Field(default_factory=dict)
    global_scales: dict[str, float] = Field(default_factory=dict)


class _Scales:
    """Is shown each chunk of each scale."""

    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._alive: dict[str, set[int]] = defaultdict(set)
        self.globals: dict[str, float] = {}

    def see(self, name: str, tensor: Tensor, chunk: memoryview, offset: int) -> None:
        width = BITS[tensor.dtype] // 8
        bits = np.frombuffer(chunk, f"<u{width}", len(chunk) // width)
        sign, normal = 1 << (8 * width - 1), NORMAL_FROM.get(tensor.dtype, 1)
        if GLOBAL_SCALE.search(name) and tensor.elements == len(bits) == 1 and tensor.dtype in NORMAL_FROM:
            value = float((bits.astype("<u4") << (32 - 8 * width)).view("<f4")[0])
            self.globals |= {name: value} if math.isfinite(value) else {}
        if not len(bits):
            return
        size = bits & (sign - 1) if bits.max() >= sign else bits
        if size is not bits or bits.min() < normal:
            zero = len(bits) - np.count_nonzero(size)
            counts = {"negative": np.count_nonzero(bits > sign), "zero": zero}
            self._counts[name].update(counts | {"denormal": np.count_nonzero(size < normal) - zero})
        if len(tensor.shape) > 2:
            each, first = tensor.elements // tensor.shape[0], offset // width
            experts = range(first // each, (first + len(bits) - 1) // each + 1)
            self._alive[name] |= {n for n in experts if size[max(n * each - first, 0) : (n + 1) * each - first].any()}

    def odd(self, tensors: Mapping[str, Tensor]) -> dict[str, ScaleCounts]:
        dead = {name: tensors[name].shape[0] - len(alive) for name, alive in self._alive.items()}
        return {name: ScaleCounts(**counts, dead_experts=dead.get(name, 0)) for name, counts in self._counts.items()}


def scan_file(path: Path, tensors: Mapping[str, Tensor], advance: Advance) -> FileScan:
    """`tensors` are in file order. A second thread hashes one buffer while this one fills and examines the other."""
    digest = hashlib.sha256()
    buffers = [memoryview(bytearray(CHUNK_BYTES)) for _ in range(2)]
    hashing: list[Future[None] | None] = [None, None]
    peaks: dict[str, int] = {}
    checksums: dict[str, int] = {}
    scales = _Scales()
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
            is_scale = dtype in NON_FINITE_FROM.keys() - {"F8_E8M0"} and (
                SCALE.search(name) or CACHE_SCALE.search(name)
            )
            while file.tell() < end and (chunk := read(end - file.tell())):
                if is_scale:
                    scales.see(name, tensor, chunk, file.tell() - len(chunk) - tensor.start)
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
        odd_scales=scales.odd(tensors),
        global_scales=scales.globals,
    )


def _value_type(name: str, tensor: Tensor) -> str:
    """MXFP4 keeps its E8M0 scales in plain bytes."""
    return "F8_E8M0" if tensor.dtype == "U8" and name.endswith(("_scales", ".weight_scale")) else tensor.dtype


def _largest_magnitude(chunk: memoryview, dtype: str) -> int:
    """As a bit pattern. Floats order like their bits, so two integer maxima find it with no copy."""
    width = BITS[dtype] // 8
    count = len(chunk) // width
    unsigned = int(np.frombuffer(chunk, f"<u{width}", count).max(initial=0))
    sign = 1 << (BITS[dtype] - 1)
    if unsigned < sign or dtype == "F8_E8M0":
        return unsigned
    return max(unsigned - sign, int(np.frombuffer(chunk, f"<i{width}", count).max(initial=0)))
