"""Are the tensors those that the config describes? Shapes are judged only for families that `fit` models."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from dropgate.checkpoint.headers import Tensor
from dropgate.findings import Finding, block, some, warn
from dropgate.fit.architecture import Architecture
from dropgate.fit.inventory import DRAFT, EMBEDDING, HEAD, LAYER, TOWER
from dropgate.fit.layers import Attention, Experts, Layer, Shapes

AGAIN = "Export the checkpoint again, or restore the config.json that belongs to it."
WEIGHT = re.compile(r"\.(weight|qweight|weight_packed)$")
SCALES = ("weight_scale", "weight_scale_inv", "scales", "scale", "qscale_weight", "SCB")
SIBLINGS = (("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj"))


@dataclass(frozen=True)
class ModelTensors:
    model: Architecture
    all_tensors: Mapping[str, Tensor]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The language model's."""
        return {name: t for name, t in self.all_tensors.items() if not (TOWER.search(name) or DRAFT.search(name))}

    @cached_property
    def layers(self) -> dict[int, dict[str, Tensor]]:
        """Each layer's weights by module, such as `mlp.up_proj`."""
        found: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            if (layer := LAYER.search(name)) and WEIGHT.search(name):
                found[int(layer[1][:9])][WEIGHT.sub("", name[layer.end() :])] = tensor
        return dict(found)

    def outside_layers(self, pattern: re.Pattern[str]) -> dict[str, Tensor]:
        return {
            n: t for n, t in self.tensors.items() if pattern.search(n) and not LAYER.search(n) and "_layer." not in n
        }


def layer_count(facts: ModelTensors) -> Iterator[Finding]:
    model, present = facts.model, facts.layers
    count = len(model.layers)
    drafts = model.config.text.number("num_nextn_predict_layers", "num_mtp_modules", default=0)
    missing = [str(index) for index, layer in enumerate(model.layers) if layer and index not in present]
    extra = [str(index) for index in sorted(present) if index >= count + drafts]
    if present and missing:
        yield block("layer-count", f"The config has {count} layers, and no tensors for layer {some(missing)}.", AGAIN)
    elif extra and model.modelled:
        yield block("layer-count", f"The config has {count} layers, but there are tensors for {some(extra)}.", AGAIN)


def layers_alike(facts: ModelTensors) -> Iterator[Finding]:
    """Layers that the config describes alike must hold the same modules, whatever the family calls them."""
    peers: dict[Layer, list[int]] = defaultdict(list)
    for index, layer in enumerate(facts.model.layers if facts.model.modelled else ()):
        if index in facts.layers:
            peers[layer].append(index)
    missing, extra = [], []
    for layer, indices in peers.items():
        counts = Counter(module for index in indices for module in facts.layers[index] if "indexer" not in module)
        usual = {module for module, count in counts.items() if 2 * count >= len(indices)}
        unusual, wanted = counts.keys() - usual, usual | _implied(layer, usual)
        for index in indices:
            missing += [f"layers.{index}.{module}" for module in sorted(wanted - facts.layers[index].keys())]
            extra += [f"layers.{index}.{module}" for module in sorted(unusual & facts.layers[index].keys())]
    if facts.model.modelled and facts.layers:
        missing += [] if facts.outside_layers(EMBEDDING) else ["the embedding"]
        missing += [] if facts.outside_layers(re.compile("norm")) else ["the final norm"]
    if missing:
        yield block("missing-tensors", f"No weights for {some(missing)}.", AGAIN)
    if extra:
        yield warn(
            "extra-tensors", f"Tensors that other layers of their kind lack: {some(extra)}.", "vLLM may refuse them."
        )


def _implied(layer: Layer, modules: set[str]) -> set[str]:
    """What must be there besides, even if every layer lacks it."""
    implied = set()
    plain = any(isinstance(part, Attention) and not (part.keys_are_values or part.shares_cache) for part in layer)
    if plain and "self_attn.o_proj" in modules and "self_attn.qkv_proj" not in modules:
        implied |= {f"self_attn.{name}" for name in SIBLINGS[0]}
    if plain and modules & {"self_attn.q_proj", "self_attn.qkv_proj"} and "self_attn.dense" not in modules:
        implied.add("self_attn.o_proj")
    for module in modules:
        parent, _, name = module.rpartition(".")
        if name == "gate_proj" and "attn" not in parent:
            implied |= {f"{parent}.{sibling}" for sibling in SIBLINGS[1]}
        if match := re.fullmatch(r"(.*\.experts\.)0(\..*)", module):
            count = next((part.count for part in layer if isinstance(part, Experts)), 0)
            implied |= {f"{match[1]}{number}{match[2]}" for number in range(min(count, 2**14))}
    return implied


def scales_present(facts: ModelTensors) -> Iterator[Finding]:
    packed = [
        name.rpartition(".")[0]
        for name, tensor in facts.tensors.items()
        if name.endswith((".qweight", ".weight_packed")) or (name.endswith(".weight") and tensor.dtype == "F8_E4M3")
    ]
    scaled = {module for module in packed if any(f"{module}.{scale}" in facts.tensors for scale in SCALES)}
    declared = facts.model.config.quantization.get("quant_method") in ("fp8", "compressed-tensors", "awq", "gptq")
    if (scaled or declared) and (bare := [module for module in packed if module not in scaled]):
        yield block("missing-tensors", f"Quantised weights have no scales: {some(bare)}.", AGAIN)


def shapes(facts: ModelTensors) -> Iterator[Finding]:
    wrong = []
    for index, layer in enumerate(facts.model.layers if facts.model.modelled else ()):
        expected = _expected_shapes(layer, facts.model.hidden)
        for module, tensor in facts.layers.get(index, {}).items():
            shape = expected.get(re.sub(r"experts\.\d+\.", "expert.", module))
            if shape and tensor.dtype[0] in "FB" and tensor.shape != shape:
                wrong.append(f"layers.{index}.{module} is {list(tensor.shape)}, not {list(shape)}")
    for name, tensor in facts.outside_layers(re.compile(r"(embed_tokens|lm_head|model\.norm)\.weight$")).items():
        if facts.model.modelled and tensor.dtype[0] in "FB" and tensor.shape[-1:] != (facts.model.hidden,):
            wrong.append(f"{name} is {list(tensor.shape)}, and the hidden size {facts.model.hidden}")
    if wrong:
        yield block("misshapen-tensors", f"The tensors contradict the config: {some(wrong, 2)}.", AGAIN)


def _expected_shapes(layer: Layer, hidden: int) -> Shapes:
    expected: Shapes = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    for part in layer:
        for module, shape in part.shapes(hidden).items():
            if module.startswith("mlp.experts."):
                expected[module.replace("experts", "expert")] = shape[1:]
            elif "indexer" not in module:
                expected[module] = shape
    for fused, parts in (("self_attn.qkv_proj", SIBLINGS[0][:3]), ("mlp.gate_up_proj", SIBLINGS[1][:2])):
        pieces = [expected.get(f"{fused.partition('.')[0]}.{name}") for name in parts]
        if all(pieces):
            expected[fused] = (sum(piece[0] for piece in pieces if piece), hidden)
    return expected


def vocabulary(facts: ModelTensors) -> Iterator[Finding]:
    size = facts.model.vocabulary
    for name, tensor in facts.outside_layers(re.compile(r"(embed_tokens|tok_embeddings|wte|lm_head)\.weight$")).items():
        if len(tensor.shape) == 2 and tensor.shape[0] != size and tensor.dtype[0] in "FB":
            message = f"{name} has {tensor.shape[0]:,} rows, and the config's vocab_size is {size:,}."
            yield block(
                "vocabulary-mismatch", message, f'If the tensors are right, set "vocab_size": {tensor.shape[0]}.'
            )
            return


def output_head(facts: ModelTensors) -> Iterator[Finding]:
    config = facts.model.config
    flags = {section.get("tie_word_embeddings") for section in (config.raw, config.text.written)} - {None}
    has_head = any(HEAD.search(name) for name in facts.tensors)
    if len(flags) > 1:
        message = "The config and its text_config disagree on tie_word_embeddings; which counts depends on the engine."
        yield warn("tie-flags-disagree", message, f"Set both to {str(not has_head).lower()}.")
    elif not config.tied and not has_head and (facts.model.modelled or flags) and facts.outside_layers(EMBEDDING):
        yield block(
            "missing-head",
            "The config does not tie the output head to the embedding, and there is no head: it would stay random.",
            'If the model was trained tied, set "tie_word_embeddings": true.',
        )


CHECKS: tuple[Callable[[ModelTensors], Iterator[Finding]], ...] = (
    layer_count,
    layers_alike,
    scales_present,
    shapes,
    vocabulary,
    output_head,
)


def check_tensors(model: Architecture, tensors: Mapping[str, Tensor]) -> list[Finding]:
    facts = ModelTensors(model, tensors)
    return [finding for check in CHECKS for finding in check(facts)]
