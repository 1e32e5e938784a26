"""Tensors that have a shape and a type, but no memory and no values."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

META = torch.device("meta")
EXPERT = re.compile(r"(.*\.experts\.)(\d+)(\..*)")
TYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F4": "float4_e2m1fn_x2"}
TYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
TYPES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
TYPES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)}


class NoGpu(TorchFunctionMode):  # type: ignore[misc]
    """Whatever is put on the GPU by name goes to the meta device."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].to(META)
        if function is torch.Tensor.to:
            args = [META if _names_gpu(each) else each for each in args]
        if _names_gpu(options.get("device")) or isinstance(options.get("device"), int):
            options["device"] = META
        options.pop("pin_memory", None)
        return function(*args, **options)


class NoValues(TorchDispatchMode):  # type: ignore[misc]
    """Where code looks at values, it is told that all are 1, and `guessed` is set."""

    guessed = False

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = operator.overloadpacket.__name__, kwargs or {}
        if not any(getattr(each, "is_meta", False) for each in args):
            return operator(*args, **options)
        if operator.namespace != "aten" and not operator._schema.returns:
            return None  # A kernel that only fills what it was given.
        answer = _guess(name, operator, args, options)
        self.guessed |= answer is not None
        return operator(*args, **options) if answer is None else answer


@contextmanager
def without_values() -> Iterator[NoValues]:
    """A complaint that follows a guess may be about that guess, so it is raised again as ours."""
    values = NoValues()
    try:
        with values:
            yield values
    except Exception as error:
        if values.guessed:
            raise NotImplementedError(f"it looks at values, which are not there: {error}") from None
        raise


def _guess(name: str, operator: Any, args: Any, options: Any) -> Any:
    if name in ("equal", "allclose"):
        return True
    if name in ("all", "any") and len(args) == 1:
        return torch.tensor(name == "all", device="cpu")
    if name == "_local_scalar_dense":
        return False if args[0].dtype is torch.bool else operator(torch.ones_like(args[0], device="cpu"))
    if name == "_to_copy" and str(options.get("device")) == "cpu" and args[0].numel() < 2**24:
        return operator(torch.ones_like(args[0], device="cpu"), **options)
    return (args[0].new_empty(1),) * 3 if name == "_unique2" else None


def _names_gpu(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def held_bytes(*modules: Any) -> int:
    """Of parameters, buffers and tensors that are plain attributes. Views of one storage count once."""
    kept = (
        value for each in modules for place in (each._parameters, each._buffers, vars(each)) for value in place.values()
    )
    storages = (value.untyped_storage() for value in kept if isinstance(value, torch.Tensor) and value.is_meta)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def from_headers(folder: Path) -> Iterator[tuple[str, Any]]:
    """Of a layer's experts that are alike, only the first and the last: vLLM searches all of them for each one."""
    entries: dict[str, Any] = {}
    for path in sorted(folder.rglob("*.safetensors")):
        entries |= json.loads(path.read_bytes()[8:])
    alike = defaultdict(list)
    for name, entry in entries.items():
        if expert := EXPERT.fullmatch(name):
            alike[expert[1], expert[3], entry["dtype"], *entry["shape"]].append((int(expert[2]), name))
    left_out = {name for experts in alike.values() for _, name in sorted(experts)[1:-1]}
    for name, entry in entries.items():
        if name not in left_out:
            yield name, torch.empty(entry["shape"], dtype=getattr(torch, TYPES[entry["dtype"]]), device=META)
