"""Do a quantised checkpoint's config and tensors agree, whoever made it? `checkpoint/scales.py` judges the values."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from dropgate.checkpoint.config import ModelConfig
from dropgate.checkpoint.headers import Tensor
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.checkpoint.quantisation import FUSED, MIXED, Declaration, Form, Storage
from dropgate.checks.tensors import AGAIN
from dropgate.config.flags import Flags
from dropgate.engine.install.support import Support
from dropgate.findings import Finding, block, some, warn
from dropgate.fit.inventory import DRAFT, LAYER, TOWER

PROJECTION = re.compile(
    r"\.(?:(?:self_attn|mixer)\.(?:[qkvo]|qkv|q_b|kv_b|in|out|up|down)_proj"
    r"|linear_attn\.(?:in_proj_(?:qkvz|qkv|z)|out_proj)"
    r"|(?:mlp|feed_forward|shared_experts?|experts\.\d+)\.(?:(?:gate|up|down|gate_up)_proj|w[123]))$"
)
"""The layers that vLLM builds by the quantisation config in every family that `fit` knows."""
EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
MISTRAL_NAMES = {"weight_scale_inv": "weight_scale", "activation_scale": "input_scale"}
ALIASES = {"auto-round": "inc"}
FROM_CALIBRATION = "Quantise it again, with calibration data that reaches every layer and expert."
Parts = Mapping[str, Tensor]


@dataclass(frozen=True)
class QuantisedLayers:
    checkpoint: Checkpoint
    config: ModelConfig
    flags: Flags
    support: Support | None
    known: bool
    """The family's layers are known, so each can be checked against the config."""

    @cached_property
    def declared(self) -> Declaration:
        return Declaration.of(self.config, self.checkpoint.documents)

    @cached_property
    def modules(self) -> dict[str, Parts]:
        """The tensors of the language model's own layers, by module."""
        last, found = (
            self.config.text.number("num_hidden_layers", default=2**30),
            defaultdict[str, dict[str, Tensor]](dict),
        )
        for name, tensor in self.checkpoint.tensors.items():
            if (
                (layer := LAYER.search(name))
                and int(layer[1][:9]) < last
                and not (TOWER.search(name) or DRAFT.search(name))
            ):
                module, _, part = name.rpartition(".")
                found[module][part] = tensor
                if part in MISTRAL_NAMES and self.config.model_type.startswith(("mistral3", "ministral")):
                    found[module][MISTRAL_NAMES[part]] = tensor  # As its loader renames them.
        return dict(found)

    @cached_property
    def forms(self) -> dict[str, Form]:
        forms = {module: form for module, parts in self.modules.items() if (form := _form_of(parts))}
        for module, parts in self.modules.items():  # Stacked experts that are plain stand as their first.
            if module.endswith(".experts") and not any(
                "scale" in part or _is_stacked((part, t)) for part, t in parts.items()
            ):
                forms.setdefault(f"{module}.0.gate_proj", "plain")
        return forms

    @cached_property
    def quantised(self) -> list[str]:
        stacked = [
            m for m, parts in self.modules.items() if m not in self.forms and any(map(_is_stacked, parts.items()))
        ]
        return [module for module, form in self.forms.items() if form != "plain"] + stacked

    @cached_property
    def projections(self) -> dict[str, Form]:
        judged = (
            self.known and self.declared.is_read and self.quantised and not self.checkpoint.source.in_mistral_format
        )
        return {module: form for module, form in self.forms.items() if judged and PROJECTION.search(module)}

    def names_of(self, module: str) -> tuple[str, ...]:
        """Its own, then those that vLLM may know it by: under another wrapper, fused, or as one of the experts."""
        tail = module[module.find("layers.") :]
        wrappers = (
            ("language_model.model.", "model.language_model.", "model.")
            if self.config.text.written is not self.config.raw
            else ()
        )
        names = [module, *(wrapper + tail for wrapper in (*wrappers, *["model."] * module.startswith("backbone.")))]
        for name in list(names):
            parent, _, leaf = name.rpartition(".")
            names += [f"{parent}.{fused}_proj" for pattern, fused in FUSED if re.search(pattern, leaf)]
            if ".experts." in name:
                experts = name.partition(".experts.")[0] + ".experts"
                names += [experts, f"{experts}.0.gate_proj"]
        return tuple(dict.fromkeys(names))

    @cached_property
    def schemes(self) -> dict[str, Storage | None]:
        scheme_of = cache(lambda module: self.declared.scheme_of(self.names_of(module)))
        return {module: scheme_of(_first_expert(module)) for module in self.projections}


def _first_expert(module: str) -> str:
    """vLLM goes by that one's name for all."""
    return EXPERT.sub("0", module)


def _form_of(parts: Parts) -> Form | None:
    if "qweight" in parts:
        return "qweight"
    if (weight := parts.get("weight_packed") or parts.get("weight")) is None or len(weight.shape) != 2:
        return None
    if weight.dtype in ("F64", "F32", "F16", "BF16"):
        return "plain"
    forms: dict[str, Form] = {"U8": "fp4", "F4": "fp4", "I8": "int8"}
    return "fp8" if weight.dtype.startswith("F8") else forms.get(weight.dtype, "packed integers")


def _is_stacked(part: tuple[str, Tensor]) -> bool:
    return len(part[1].shape) > 2 and part[1].dtype.startswith(("F8", "U8", "I8", "I32"))


def method_known(facts: QuantisedLayers) -> Iterator[Finding]:
    declared, support = facts.declared, facts.support
    if not (declared.method and support and support.quantizations):
        return
    said, other = f"{declared.file} declares", "Triage another release of this model: BF16, FP8 or NVFP4."
    if declared.method == "modelopt":
        if support.modelopt_algorithms and declared.algorithm not in support.modelopt_algorithms:
            known = some(sorted(support.modelopt_algorithms), 10)
            named = declared.algorithm or "method, with no quant_algo"
            message = f"{said} ModelOpt's {named}; vLLM {support.version} loads {known}."
            yield block("quantisation-unsupported", message, other)
    elif ALIASES.get(declared.method, declared.method) not in support.quantizations:
        message = f"{said} the method {declared.method}, which vLLM {support.version} does not have."
        yield block("quantisation-unsupported", message, f"{other} If a plugin adds the method, waive this code.")
    elif declared.method in support.deprecated_quantizations and "--allow-deprecated-quantization" not in facts.flags:
        message = f"{said} the method {declared.method}, which vLLM {support.version} refuses as deprecated."
        yield block("quantisation-unsupported", message, "Pass --vllm-arg=--allow-deprecated-quantization.")


def declared_at_all(facts: QuantisedLayers) -> Iterator[Finding]:
    declared, files = facts.declared, facts.checkpoint.documents
    # Older AWQ and GPTQ tools, and Mistral, keep their settings elsewhere.
    elsewhere = "--quantization" in facts.flags and files.keys() & {"quantize_config.json", "quant_config.json"}
    if facts.checkpoint.source.in_mistral_format or elsewhere or not facts.modules:
        return
    scaled = [m for m in facts.quantised if any(re.search("scale|absmax|SCB", part) for part in facts.modules[m])]
    if scaled and not declared.quantises_weights and (facts.known or not declared.written):
        mlx = "biases" in facts.modules[scaled[0]]
        kind, fix = (
            ("in MLX's own form", "Triage the model that it was exported from.")
            if mlx
            else ("quantised", "Restore its quantization_config.")
        )
        message = f"Layers are {kind}, and {declared.file} names no method for them: {some(scaled, 2)}."
        yield block("quantisation-undeclared", message, fix)
    elif (
        not facts.quantised
        and declared.quantises_weights
        and (declared.is_read or declared.method in ("mxfp4", "modelopt"))
    ):
        message = f"{declared.file} declares {declared.algorithm or declared.method}, and no layer is quantised."
        yield block(
            "quantisation-mismatch", message, f"If the weights are meant to be plain, take that out of {declared.file}."
        )


def layers_as_declared(facts: QuantisedLayers) -> Iterator[Finding]:
    declared, plain, left_out, unlike = facts.declared, [], [], []

    @cache
    def listed(module: str) -> tuple[bool, bool]:
        """Surely, under a name that vLLM tests; and perhaps."""
        parent, _, leaf = module.rpartition(".")
        tested = [module, *(f"{parent}.{fused}_proj" for pattern, fused in FUSED if re.search(pattern, leaf))]
        if ".experts." in module:
            tested = (
                [module.partition(".experts.")[0] + ".experts"] if declared.method in ("awq", "modelopt") else [module]
            )
        return any(map(declared.ignores, tested)), any(map(declared.may_ignore, facts.names_of(module)))

    for module, form in facts.projections.items():
        scheme, (surely, perhaps) = facts.schemes[module], listed(_first_expert(module))
        if form == "plain":
            if scheme and not declared.finds_plain_layers and not perhaps:
                plain.append(module)
        elif surely or (scheme is None and declared.algorithm != MIXED):
            left_out.append(module)
        elif scheme and scheme.form != form and not perhaps:
            unlike.append(f"{module} is {form}, not {scheme.form}")
    where = f"{declared.ignore_key} in {declared.file}"
    if plain:
        message = f"vLLM expects these to be quantised, and they are stored plain: {some(plain)}."
        yield block("quantisation-mismatch", message, f"List them, by these names, under {where}.")
    if left_out:
        message = (
            f"These are quantised, and {declared.file} leaves them out, so vLLM builds them plain: {some(left_out)}."
        )
        yield block("quantisation-mismatch", message, f"Mend the targets, or take them out of {where}.")
    if unlike:
        yield block("quantisation-mismatch", f"The tensors contradict {declared.file}: {some(unlike, 2)}.", AGAIN)
    if not (plain or left_out or unlike):
        yield from _fused_alike(facts)


def _fused_alike(facts: QuantisedLayers) -> Iterator[Finding]:
    groups = defaultdict(set)
    for module, form in facts.projections.items():
        parent, _, leaf = module.rpartition(".")
        if ".experts." in module:
            groups[parent.rpartition(".")[0]].add(form)
        for fused in (fused for pattern, fused in FUSED if re.search(pattern, leaf)):
            groups[f"{parent}.{fused}"].add(form)
    if mixed := [name for name, forms in groups.items() if len(forms) > 1]:
        message = f"vLLM runs each of these as one layer, and its parts are stored in different forms: {some(mixed)}."
        yield block("quantisation-mismatch", message, "Quantise all of a fused layer, or none of it.")


def scales_there(facts: QuantisedLayers) -> Iterator[Finding]:
    missing, misshapen = [], []
    static = facts.declared.algorithm == "FP8" and any("input_scale" in facts.modules[m] for m in facts.quantised)
    for module, scheme in facts.schemes.items():
        if scheme and scheme.form == facts.forms[module]:
            parts = facts.modules[module]
            missing += [f"{module}.{part}" for part in (*scheme.parts, *["input_scale"] * static) if part not in parts]
            scale, wanted = parts.get(scheme.parts[0]), _scale_shape(scheme, parts, facts.declared)
            if scale and wanted and wanted not in (scale.shape, (*scale.shape, 1)):
                misshapen.append(f"{module}.{scheme.parts[0]} is {list(scale.shape)}, not {list(wanted)}")
    # In any family and format, what most of a layer's experts have, all must.
    peers = defaultdict(list)
    for module in facts.quantised:
        peers[EXPERT.sub("*", module)].append(module)
        blocks = [part for part in facts.modules[module] if part.endswith("_blocks")]
        missing += [
            f"{module}.{scales}" for part in blocks if (scales := f"{part[:-6]}scales") not in facts.modules[module]
        ]
    for experts in peers.values():
        counts = Counter(part for module in experts for part in facts.modules[module] if "scale" in part)
        missing += [
            f"{m}.{part}"
            for part, n in counts.items()
            if 2 * n >= len(experts)
            for m in experts
            if part not in facts.modules[m]
        ]
    if missing:
        fix = FROM_CALIBRATION if any(".input_" in name for name in missing) else AGAIN
        yield block("missing-tensors", f"Quantised weights lack {some(dict.fromkeys(missing))}.", fix)
    if misshapen:
        yield block("misshapen-tensors", f"Scales contradict {facts.declared.file}: {some(misshapen, 2)}.", AGAIN)


def _scale_shape(scheme: Storage, parts: Parts, declared: Declaration) -> tuple[int, int] | None:
    bits, group = declared.settings.get("bits"), declared.settings.get("group_size")
    if (
        scheme.form == "qweight"
        and bits
        and group
        and not declared.settings.get("dynamic")
        and len(shape := parts["qweight"].shape) == 2
    ):
        inputs, outputs = (
            (shape[0], shape[1] * 32 // bits) if declared.method == "awq" else (shape[0] * 32 // bits, shape[1])
        )
        return math.ceil(inputs / group) if group > 0 else 1, outputs
    if scheme.block is None:
        return None
    weight = parts.get("weight_packed") or parts["weight"]
    rows, columns = weight.shape[0], weight.shape[1] * (2 if weight.dtype == "U8" else 1)
    return math.ceil(rows / scheme.block[0]), math.ceil(columns / scheme.block[1])


def cache_scales_there(facts: QuantisedLayers) -> Iterator[Finding]:
    declared, missing, present = facts.declared, [], False
    for module in facts.modules if declared.has_cache_scales and facts.known else ():
        parent, _, leaf = module.rpartition(".")
        if leaf in ("k_proj", "v_proj"):
            scale = f"{leaf[0]}_scale"
            holders = (facts.modules.get(each, {}) for each in (module, parent, f"{parent}.attn"))
            if any(parts.keys() & {scale, "kv_scale", "output_scale"} for parts in holders):
                present = True
            elif not any(map(declared.may_ignore, (*facts.names_of(module), *facts.names_of(parent)))):
                missing.append(f"{parent}.{scale}")
    if missing:
        message = (
            f"{declared.file} declares a quantised KV cache, and there is no {some(missing, 2)}; vLLM would use 1."
        )
        if present or declared.method == "compressed-tensors":
            yield block("cache-scales-missing", message, FROM_CALIBRATION)
        else:
            yield warn("cache-scales-missing", message, "ModelOpt may mean that. The suite will tell.")


CHECKS: tuple[Callable[[QuantisedLayers], Iterator[Finding]], ...] = (
    layers_as_declared,
    scales_there,
    cache_scales_there,
)


def check_quantisation(facts: QuantisedLayers) -> list[Finding]:
    """When the method is wrong, every layer would only repeat that."""
    return [*method_known(facts)] or [*declared_at_all(facts)] or [found for check in CHECKS for found in check(facts)]
