"""A model's tensors worked out from its config, for when there are no headers to read."""

from dropgate.checkpoint.config import ModelConfig, rope_type
from dropgate.checkpoint.headers import Tensor
from dropgate.fit.architecture import Architecture
from dropgate.fit.families import FAMILIES, Family
from dropgate.fit.layers import Attention, LatentAttention, Shapes


def tensors_from_config(model: Architecture) -> dict[str, Tensor]:
    """Unquantised, with experts stacked. Biases are left out: they weigh less than 0.1%."""
    config, hidden = model.config, model.hidden
    shapes: Shapes = {"model.embed_tokens": (model.vocabulary, hidden), "model.norm": (hidden,)}
    if not config.tied:
        shapes["lm_head"] = (model.vocabulary, hidden)
    extra = config.text.number("hidden_size_per_layer_input", default=0) if config.family == "gemma4" else 0
    if extra:
        rows = config.text.number("vocab_size_per_layer_input", default=model.vocabulary)
        shapes["model.embed_tokens_per_layer"] = (rows, extra * len(model.layers))
        shapes["model.per_layer_model_projection"] = (extra * len(model.layers), hidden)
    for index, layer in enumerate(model.layers):
        own: Shapes = {"layernorm": (len(layer) * hidden,)}
        if extra:
            own |= {"per_layer_input_gate": (extra, hidden), "per_layer_projection": (hidden, extra)}
        for part in layer:
            own |= part.shapes(hidden)
            if isinstance(part, Attention) and part.keys_are_values:
                del own["self_attn.v_proj"]
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
    if tower := vision_elements(config, hidden):
        shapes["vision_tower"] = (tower,)
    return {f"{name}.weight": Tensor("BF16", shape) for name, shape in shapes.items()}


def vision_widths(config: ModelConfig) -> tuple[int, int]:
    """The vision tower's hidden size, and the summed width of its MLP's matrices."""
    if config.vision is None:
        return 0, 0
    width = config.vision.number("embed_dim", "hidden_size", default=1152)
    inner = config.vision.number("intermediate_size", default=4 * width)
    gated = config.model_type in ("qwen2_5_vl", "gemma4") or config.vision.get("model_type") == "pixtral"
    return width, (2 + gated) * inner


def vision_elements(config: ModelConfig, hidden: int) -> int:
    """A vision transformer and the projector behind it."""
    if config.vision is None:
        return 0
    width, mlp = vision_widths(config)
    blocks = config.vision.number("depth", "num_hidden_layers", default=27) * width * (4 * width + mlp)
    merged = width * config.vision.number("spatial_merge_size", default=1) ** 2
    projectors = 1 + len(config.vision.get("deepstack_visual_indexes") or ())
    return blocks + projectors * merged * (merged + hidden)


def rotary_elements(model: Architecture) -> int:
    """The cosine tables that vLLM builds for every position. They are in no checkpoint."""
    config = model.config
    family = FAMILIES.get(config.family, Family())
    if not family.rotary_share:
        return 0
    positions = config.text.number("max_position_embeddings", default=model.max_length)
    tables = {}
    attending: list[Attention | LatentAttention] = [*model.parts(Attention), *model.parts(LatentAttention)]
    for part in attending:
        local = (
            isinstance(part, Attention) and part.window is not None and config.family.startswith(("gemma3", "gemma4"))
        )
        shared = {} if local else config.ropes.get("", {})
        rope = config.ropes.get("sliding_attention" if local else "full_attention", shared)
        kind, factor = rope_type(rope), float(rope.get("factor") or 1)
        share = rope.get("partial_rotary_factor") or config.text.get("partial_rotary_factor") or family.rotary_share
        if isinstance(part, LatentAttention):
            size = part.rope_size
        else:
            size = config.text.number(
                "rotary_dim", default=int(part.head_size * (1 if kind == "proportional" else share))
            )
        original = rope.get("original_max_position_embeddings") or config.text.get("original_max_position_embeddings")
        rows = {
            "yarn": (original or positions) * factor,
            "linear": positions * factor,
            "dynamic": positions * factor,
            "longrope": positions + (original or 0),
        }.get(kind, positions)
        tables[local] = int(rows * size) * (4 if "mrope_section" in rope else 1)
    return sum(tables.values()) * (2 if config.family == "gpt_oss" else 1)  # Its table is in float32.
