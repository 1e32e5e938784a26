"""Sorts a checkpoint's tensors into lots by what vLLM does with them: skip, cast, quantise, split or copy."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

from dropgate.checkpoint.headers import Tensor
from dropgate.fit.architecture import Architecture
from dropgate.fit.layers import Attention
from dropgate.fit.precision import NEVER_QUANTISED

Role = Literal["embedding", "head", "tower", "copied", "kv", "qkv", "experts", "split"]

LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
TOWER = re.compile(r"vision|visual|audio|projector|image_|vit_|^mlp1\.")
DRAFT = re.compile(r"(^|\.)(mtp|mtp_layers|nextn)[._]")
EMBEDDING = re.compile(r"embed_tokens|embeddings?\.|wte\.")
HEAD = re.compile(r"lm_head|^output\.|output_layer|embed_out")
_UNUSED = re.compile(r"rotary_emb\.|attn\.(masked_)?bias$")
_COPIED = re.compile(r"norm|\.gate\.|router|_a_proj|indexer|latent_proj|expert_gate|per_layer_(input_gate|projection)")
_FLOATS = ("F64", "F32", "F16", "BF16")


class Lot(NamedTuple):
    module: str
    layer: int | None
    role: Role
    linear: bool
    """An unquantised matrix, which quantisation may shrink."""
    elements: int
    """Of floating-point numbers that take the served type."""
    fixed_bytes: int


def take_inventory(model: Architecture, tensors: Mapping[str, Tensor]) -> tuple[Lot, ...]:
    elements: Counter[tuple[str, int | None, Role, bool]] = Counter()
    fixed: Counter[tuple[str, int | None, Role, bool]] = Counter()
    has_embedding = any(EMBEDDING.search(name) for name in tensors)
    for name, tensor in tensors.items():
        role = _role(name, tensor)
        numbered = None if role == "tower" else LAYER.search(name)
        layer = int(numbered[1][:9]) if numbered else None
        is_draft = DRAFT.search(name) or (layer is not None and layer >= len(model.layers))
        if is_draft or _UNUSED.search(name) or (role == "head" and model.config.tied and has_embedding):
            continue
        module = re.sub(r"\.experts\.\d+\.", ".experts.", name).removesuffix(".weight")
        cast = tensor.dtype in _FLOATS and "scale" not in name
        matrix = cast and len(tensor.shape) >= 2 and "bias" not in name and (layer is not None or role == "head")
        key = (module, layer, role, matrix and not NEVER_QUANTISED.search(module))
        copies = 2 if layer is not None and ".k_proj." in name and _keys_are_values(model, layer) else 1
        elements[key] += copies * tensor.elements * cast
        fixed[key] += copies * tensor.size_bytes * (not cast)
    return tuple(Lot(*key, elements[key], fixed[key]) for key in elements)


def _keys_are_values(model: Architecture, layer: int) -> bool:
    return any(isinstance(part, Attention) and part.keys_are_values for part in model.layers[layer])


def _role(name: str, tensor: Tensor) -> Role:
    if TOWER.search(name):
        return "tower"
    if HEAD.search(name):
        return "head"
    if EMBEDDING.search(name):
        return "embedding"
    if ".experts." in name:
        return "experts"
    if len(tensor.shape) < 2 or _COPIED.search(name):
        return "copied"
    if re.search(r"\.[kv]_proj\.|\.w[kv]\.", name):
        return "kv"
    return "qkv" if re.search(r"attn\.qkv_proj|query_key_value|wqkv", name) else "split"
