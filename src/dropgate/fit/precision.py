"""Quantisation: which matrices it touches, and how many bits they keep."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from dropgate.checkpoint.config import Json
from dropgate.config.schemes import FORMATS, FP8, INT, MX_GROUP, MXFP4, NVFP4, Format

NEVER_QUANTISED = re.compile(r"embed|wte|wpe|norm|conv1d|router|\.gate$|expert_gate$|vision|visual|audio|projector")


@dataclass(frozen=True)
class Precision:
    name: str
    kind: str
    bits: Callable[[str], float | None]
    """For a linear layer's name: the bits of a weight with its share of the scales, or None if it is left alone."""
    fp8_cache: bool = False
    modelled: bool = True

    @property
    def format(self) -> Format | None:
        return FORMATS.get(self.kind)


def on_load(name: str, ignored: Iterable[str] = ()) -> Precision:
    """`--quantization fp8`, or a conversion that is yet to be made."""
    return Precision(name, name, _unless(FORMATS[name].bits, ["lm_head", *ignored]))


def stored(block: Json) -> Precision | None:
    """From a checkpoint's quantization_config."""
    return _stored({**block, **block.get("quantization", {})}) if block else None


def _stored(block: Json) -> Precision:
    method = str(block.get("quant_method") or ("modelopt" if "quant_algo" in block else "")).lower()
    keys = ("ignore", "modules_to_not_convert", "ignored_layers", "exclude_modules", "llm_int8_skip_modules")
    ignored = [str(name) for key in keys for name in block.get(key) or ()]
    cache = bool(block.get("kv_cache_scheme") or block.get("kv_cache_quant_algo"))
    if groups := block.get("config_groups"):
        return _by_groups(list(groups.values()), ignored, cache)
    if not block.get("lm_head"):
        ignored.append("lm_head")
    algorithm = str(block.get("quant_algo", method)).lower()
    if method == MXFP4.name:
        return Precision(method, method, lambda name: MXFP4.bits if ".experts." in name else None)
    if named := next((each for each in (NVFP4, FP8) if each.name in algorithm), None):
        return Precision(named.name, named.name, _unless(named.bits, ignored), cache)
    if method in ("awq", "gptq", "auto-round"):
        bits, group = (
            int(block.get("bits") or block["w_bit"]),
            block.get("group_size") or block.get("q_group_size") or -1,
        )
        zero_point = bits if method == "awq" or not block.get("sym", True) else 0
        return Precision(f"{method} {bits}-bit", INT.name, _unless(bits + max((16 + zero_point) / group, 0), ignored))
    return Precision(method or "unknown", "unknown", lambda _: None, modelled=False)


def _by_groups(groups: list[Any], ignored: list[str], cache: bool) -> Precision:
    """compressed-tensors and ModelOpt: each group of layers has its own scheme."""
    schemes = [
        (group["weights"], _matcher(group.get("targets") or ["Linear"])) for group in groups if group.get("weights")
    ]
    is_ignored = _matcher(ignored)

    def kind(weights: Json) -> str:
        if weights.get("type") != "float":
            return INT.name
        return (
            "mx" if weights.get("group_size") == MX_GROUP else "nv" if weights["num_bits"] == 4 else ""
        ) + f"fp{weights['num_bits']}"

    def bits(name: str) -> float | None:
        weights = None if is_ignored(name) else next((weights for weights, targets in schemes if targets(name)), None)
        if weights is None:
            return None
        scale = 16 + (0 if weights.get("symmetric", True) else weights["num_bits"]) if kind(weights) == INT.name else 8
        return float(
            weights["num_bits"] + (scale / weights["group_size"] if (weights.get("group_size") or 0) > 0 else 0)
        )

    if not schemes:
        return Precision("fp8 cache only", FP8.name, lambda _: None, cache)
    names = dict.fromkeys(f"int{w['num_bits']}" if kind(w) == INT.name else kind(w) for w, _ in schemes)
    return Precision("+".join(names), kind(min(schemes, key=lambda scheme: scheme[0]["num_bits"])[0]), bits, cache)


def _unless(bits: float | None, ignored: Iterable[str]) -> Callable[[str], float | None]:
    is_ignored = _matcher(ignored)
    return lambda name: None if is_ignored(name) else bits


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Names come as regular expressions, globs, prefixes or last parts, under any wrapper model's prefix."""
    exact, loose = set(), []
    for pattern in patterns:
        # A stranger's regular expression could run for ever, so it is read as the glob that it nearly always is.
        if pattern.startswith("re:"):
            loose += [_local(glob) for glob in _globs(pattern[3:])]
        elif "*" in pattern:
            loose += [_local(pattern), _local(pattern) + ".*"]
        else:
            exact.add(_local(pattern))

    def matches(name: str) -> bool:
        parts = _local(name).split(".")
        pieces = (".".join(parts[start:end]) for start in range(len(parts)) for end in range(start + 1, len(parts) + 1))
        return "Linear" in exact or not exact.isdisjoint(pieces) or any(fnmatchcase(".".join(parts), g) for g in loose)

    return matches


def _globs(expression: str) -> list[str]:
    if (choice := re.search(r"\((?:\?:)?([^()]*)\)", expression)) and expression.count("|") <= 8:
        head, tail = expression[: choice.start()], expression[choice.end() :]
        return [glob for option in choice[1].split("|") for glob in _globs(head + option + tail)]
    glob = re.sub(r"\.[*+]|\\d[*+]?", "*", expression.removeprefix("^")).replace("\\.", ".").replace("[.]", ".")
    return [glob[:-1] if glob.endswith("$") else glob + "*"]


def _local(name: str) -> str:
    name = re.sub(r"^(model\.|language_model\.|backbone\.)+", "", name)
    name = (
        name.replace("block_sparse_moe", "mlp")
        .replace("feed_forward", "mlp")
        .replace("shared_experts", "shared_expert")
    )
    return name.replace("linear_attn", "mixer").replace("in_proj_qkv", "in_proj")
