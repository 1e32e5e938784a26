"""What a checkpoint's config says of its quantisation, read as vLLM's loaders read it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

import regex

from dropgate.checkpoint.config import BadConfigError, Json, ModelConfig
from dropgate.config.schemes import GROUP, MODELOPT_FORMATS, NVFP4

Form = Literal["plain", "fp8", "fp4", "int8", "packed integers", "qweight"]
MODELOPT_FILE = "hf_quant_config.json"
MIXED = "MIXED_PRECISION"
ALL_COLUMNS = 2**40
PATTERN_LIMIT_S = 1
FUSED = ((r"[qkv]_proj$", "qkv"), (r"(gate|up)_proj$|w[13]$", "gate_up"), (r"(q_a_proj|kv_a_proj_with_mqa)$", "qkv_a"))
"""vLLM runs each of these groups as one matrix, with one scheme and one global scale."""


@dataclass(frozen=True)
class Storage:
    """How one layer is to be stored."""

    form: Form
    parts: tuple[str, ...]
    """The tensors that must stand beside its weight."""
    block: tuple[int, int] | None = None
    """The rows and columns of weights that share a scale, where that fixes the shape of the first of `parts`."""


@dataclass(frozen=True)
class Declaration:
    file: str
    written: Json

    @classmethod
    def of(cls, config: ModelConfig, documents: Mapping[str, Json]) -> "Declaration":
        if config.quantization or MODELOPT_FILE not in documents:
            return cls("config.json", config.quantization)
        return cls(MODELOPT_FILE, documents[MODELOPT_FILE])

    @cached_property
    def settings(self) -> Json:
        inner = self.written.get("quantization")
        return {**self.written, **inner} if isinstance(inner, dict) else self.written

    @property
    def algorithm(self) -> str:
        """ModelOpt's."""
        return str(self.settings.get("quant_algo") or "").upper()

    @property
    def method(self) -> str:
        """Empty when vLLM would load it as unquantised."""
        named = str(self.settings.get("quant_method") or "").lower().replace("compressed_tensors", "compressed-tensors")
        return "modelopt" if named.startswith("modelopt") or (self.algorithm and not named) else named

    @cached_property
    def groups(self) -> list[Json]:
        return [group for group in (self.settings.get("config_groups") or {}).values() if group.get("weights")]

    @property
    def quantises_weights(self) -> bool:
        return bool(self.groups) if self.method == "compressed-tensors" else bool(self.method)

    @property
    def has_cache_scales(self) -> bool:
        scheme = self.settings.get("kv_cache_scheme")
        return bool(
            self.settings.get("kv_cache_quant_algo")
            or (scheme and not (isinstance(scheme, dict) and scheme.get("dynamic")))
        )

    @cached_property
    def ignore_key(self) -> str:
        keys = {"compressed-tensors": ("ignore",), "modelopt": ("exclude_modules", "ignore")}
        known = keys.get(self.method, ("ignored_layers", "modules_to_not_convert"))
        return next((key for key in known if self.settings.get(key)), known[-1])

    @cached_property
    def _ignored(self) -> "_Patterns":
        return _Patterns(self.settings.get(self.ignore_key) or ())

    @cached_property
    def _targets(self) -> list["_Patterns"]:
        return [_Patterns(group.get("targets") or ()) for group in self.groups]

    @cached_property
    def ignores(self) -> Callable[[str], bool]:
        return functools.cache(self._ignores)

    def _ignores(self, name: str) -> bool:
        if self.method == "compressed-tensors":
            return self._ignored.match(name)
        if self.method == "modelopt":
            return self._ignored.inside(name) or self._ignored.glob(name)
        return self._ignored.inside(name) if self.method == "awq" else name in self._ignored.exact

    def may_ignore(self, name: str) -> bool:
        """Under the readings of other releases and models too."""
        return self.ignores(name) or (self.method == "fp8" and self._ignored.inside(name))

    @property
    def is_read(self) -> bool:
        """Whether `scheme_of` knows this method. Those that mix in another's settings are a family's own."""
        if self.method == "modelopt":
            return self.algorithm in (*MODELOPT_FORMATS, MIXED)
        mixed = self.algorithm or self.settings.keys() & {"store_dtype", "expert_dtype"}
        return self.method in ("compressed-tensors", "fp8", "awq", "gptq") and not mixed

    @property
    def finds_plain_layers(self) -> bool:
        """vLLM sees from the tensors' types which layers were left alone."""
        return self.method == "gptq" or (self.method == "awq" and not self._ignored.exact)

    def scheme_of(self, names: Sequence[str]) -> Storage | None:
        """Of a linear layer that is not ignored, by all the names that it goes by. None if no group targets it."""
        if self.method == "compressed-tensors":
            pairs = list(zip(self.groups, self._targets, strict=True))
            named = [group for group, targets in pairs if any(map(targets.match, names))]
            by_class = [group for group, targets in pairs if any("linear" in each.lower() for each in targets.classes)]
            return next((_compressed(group, self.settings) for group in (*named, *by_class)), None)
        if self.method == "modelopt":
            layers = self.settings.get("quantized_layers") or {}
            own = next((str(layers[name].get("quant_algo")).upper() for name in names if name in layers), "")
            algorithm = own if self.algorithm == MIXED else self.algorithm
            if MODELOPT_FORMATS.get(algorithm) is NVFP4:
                rounds_inputs = not self.groups or any(group.get("input_activations") for group in self.groups)
                inputs = ["input_scale"] * (algorithm == "NVFP4" and rounds_inputs)
                return Storage("fp4", ("weight_scale", "weight_scale_2", *inputs), (1, GROUP))
            return Storage("fp8", ("weight_scale",)) if algorithm in MODELOPT_FORMATS else None
        if self.method == "fp8":
            block, static = self.settings.get("weight_block_size"), self.settings.get("activation_scheme") == "static"
            parts = ("weight_scale_inv" if block else "weight_scale", *["input_scale"] * static)
            return Storage("fp8", parts, (int(block[0]), int(block[1])) if block else None)
        return Storage("qweight", ("scales", *["qzeros"] * (self.method == "awq")))


def _compressed(group: Json, settings: Json) -> Storage:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    size, floats = weights.get("group_size"), weights.get("type") == "float"
    packed = "pack" in str(group.get("format") or settings.get("format"))
    form: Form = ("fp4" if weights["num_bits"] == 4 else "fp8") if floats else "packed integers" if packed else "int8"
    parts = ["weight_scale", *["weight_zero_point"] * (not floats and weights.get("symmetric") is False)]
    if form == "fp4" and size == GROUP:
        parts += ["weight_global_scale", *["input_global_scale"] * bool(inputs)]
    elif inputs and not inputs.get("dynamic"):
        parts.append("input_scale")
    block = weights.get("block_structure") or ((1, size) if floats and (size or 0) > 0 else None)
    block = (1, ALL_COLUMNS) if weights.get("strategy") == "channel" else block
    return Storage(form, tuple(parts), (int(block[0]), int(block[1])) if isinstance(block, list | tuple) else None)


class _Patterns:
    def __init__(self, patterns: Iterable[object]) -> None:
        self.exact = set(map(str, patterns))
        self.classes = [each for each in self.exact if each.isalnum()]
        self._expressions = [each[3:] for each in self.exact if each.startswith("re:")]
        self._globs = [each for each in self.exact if "*" in each]

    def match(self, name: str) -> bool:
        try:
            return name in self.exact or any(
                _compiled(e).match(name, timeout=PATTERN_LIMIT_S) for e in self._expressions
            )
        except (regex.error, TimeoutError) as error:
            raise BadConfigError(f"a pattern of its quantisation cannot be used ({error})") from None

    def inside(self, name: str) -> bool:
        return any(each in name for each in self.exact)

    def glob(self, name: str) -> bool:
        return any(fnmatchcase(name, each) for each in self._globs)


_compiled = functools.lru_cache(4096)(regex.compile)
