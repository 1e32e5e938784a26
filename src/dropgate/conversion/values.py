"""Holds a sample of a conversion's weights, unpacked as vLLM reads them, to the source's. It shares no arithmetic with
the converter."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.config.schemes import BLOCK, FP8, GROUP, NVFP4
from dropgate.conversion.layout import Layout
from dropgate.conversion.matrices import Matrix, Plain

Values = NDArray[np.float32]
Rows = NDArray[np.intp]
ROWS, LAYERS = 64, 3
"""Of each kind of layer: the first, the middle and the last."""
LIMITS = {NVFP4.name: (0.15, 0.04), FP8.name: (0.04, 0.015), "plain": (0.008, 0.008)}
"""The error's size, and the change of overall scale, as shares of the weights'. Rounding leaves an error of 0.095 in
NVFP4 and 0.027 in FP8; a matrix read along the wrong axis, or from another expert, has 1.4."""
CORRECTED = 3
"""GPTQ moves weights further, to make up for each other's errors."""
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1", "U8": "u1"}


def _minifloats(exponent_bits: int, fraction_bits: int) -> Values:
    """The value of every code."""
    exponent, fraction = np.divmod(np.arange(1 << exponent_bits + fraction_bits), 1 << fraction_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = ((exponent > 0) + fraction / (1 << fraction_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E2M1, E4M3 = _minifloats(2, 1), _minifloats(4, 3)


def strays(layout: Layout, output: Checkpoint) -> Iterator[str]:
    """Each sampled layer that is further from the source than its format explains."""
    plain, slack = layout.plain, 1 if layout.recipe.only_rounds else CORRECTED
    flat = {name: tensor for name, tensor in plain.others.items() if len(tensor.shape) == 1 and tensor.dtype in STORAGE}
    pairs = [(name, "plain", _read(plain.checkpoint, name), _read(output, name)) for name in _sample(flat, output)]
    for module in _sample(plain.matrices, output):
        matrix = plain.matrices[module]
        rows = np.unique(np.linspace(0, matrix.shape[0] - 1, ROWS).astype(np.intp))
        form, made = _unpacked(output, module, rows)
        pairs.append((module, form, _of_source(plain, matrix, rows), made))
    for name, form, *sides in pairs:
        error, gain = _apart(*sides)
        most_error, most_gain = (limit * (1 if form == "plain" else slack) for limit in LIMITS[form])
        if error > most_error or abs(gain) > most_gain:
            yield f"{name} (off by {error:.0%}, and {gain:+.0%} in scale)"


def _apart(wanted: Values, made: Values) -> tuple[float, float]:
    ours, theirs = (np.nan_to_num(each, posinf=0, neginf=0).astype(np.float64) for each in (made, wanted))
    size = float(np.square(theirs).sum()) or 1e-200
    return (float(np.square(ours - theirs).sum()) / size) ** 0.5, float(((ours - theirs) * theirs).sum()) / size


def _sample(names: Iterable[str], output: Checkpoint) -> list[str]:
    kinds = defaultdict(list)
    for name in sorted(names):
        weight = output.tensors.get(f"{name}.weight")
        kinds[re.sub(r"\.\d+\.", ".", name), weight and weight.dtype].append(name)
    return [each[n] for each in kinds.values() for n in np.unique(np.linspace(0, len(each) - 1, LAYERS).astype(int))]


def _of_source(plain: Plain, matrix: Matrix, rows: Rows) -> Values:
    source, rows, columns = plain.checkpoint, rows + matrix.first_row, np.arange(matrix.shape[1])
    at = np.ix_(columns, rows) if matrix.transposed else np.ix_(rows, columns)
    within = () if matrix.expert is None else (matrix.expert,)
    values = _read(source, matrix.tensor, (*within, *at))
    if scale := plain.scales.get(matrix.tensor):
        values = values * _spread(_read(source, scale, within), plain.block, *at)
    return values.T if matrix.transposed else values


def _unpacked(output: Checkpoint, module: str, rows: Rows) -> tuple[str, Values]:
    if f"{module}.weight_packed" in output.tensors:
        packed = _read(output, f"{module}.weight_packed", (rows,)).astype(np.uint8)
        values = E2M1[np.stack([packed & 15, packed >> 4], axis=-1)].reshape(len(rows), -1)
        scales = _read(output, f"{module}.weight_scale", (rows,)) / _read(output, f"{module}.weight_global_scale")
        return NVFP4.name, values * scales.repeat(GROUP, axis=1)
    values, weight = _read(output, f"{module}.weight", (rows,)), output.tensors[f"{module}.weight"]
    if weight.dtype != "F8_E4M3":
        return "plain", values
    scales = _read(output, f"{module}.weight_scale")
    block = None if len(scales) == weight.shape[0] else [BLOCK, BLOCK]
    return FP8.name, values * _spread(scales, block, *np.ix_(rows, np.arange(weight.shape[1])))


def _spread(scales: Values, block: list[int] | None, rows: Rows, columns: Rows) -> Values:
    if block:
        return scales[rows // block[0], columns // block[1]]
    return scales.reshape(-1)[rows % scales.size]


def _read(checkpoint: Checkpoint, name: str, at: tuple[int | Rows, ...] = ()) -> Values:
    shard = next(shard for shard in checkpoint.shards if name in shard.tensors)
    tensor = shard.tensors[name]
    whole = np.memmap(checkpoint.folder / shard.name, STORAGE[tensor.dtype], "r", tensor.start, (tensor.elements,))
    stored = np.asarray(whole.reshape(tensor.shape)[at])
    if tensor.dtype == "BF16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return E4M3[stored] if tensor.dtype == "F8_E4M3" else stored.astype(np.float32)
