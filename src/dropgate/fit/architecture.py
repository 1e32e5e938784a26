"""From a config to the model's layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from dropgate.checkpoint.config import BadConfigError, ModelConfig, Sizes, reading_config, rope_type
from dropgate.fit.families import FAMILIES, Family
from dropgate.fit.layers import Attention, Experts, LatentAttention, Layer, Mlp, Part, Recurrent

P = TypeVar("P", bound=Part)
MAX_LAYERS = 4096
LAYER_COUNT = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
EXPERT_COUNT = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")


@dataclass(frozen=True)
class Architecture:
    config: ModelConfig
    modelled: bool
    """False for an unknown family, whose every layer is taken to keep the whole context."""
    hidden: int
    vocabulary: int
    layers: tuple[Layer, ...]
    max_length: int
    default_length: int

    def parts(self, kind: type[P]) -> list[P]:
        return [part for layer in self.layers for part in layer if isinstance(part, kind)]


def describe(config: ModelConfig) -> Architecture:
    sizes, family = config.text, FAMILIES.get(config.family)
    with reading_config():
        pattern = _block_pattern(sizes) if config.family == "nemotron_h" else None
        count = len(pattern) if pattern else sizes.positive(*LAYER_COUNT)
        if count > MAX_LAYERS:
            raise BadConfigError(f"it has {count:,} layers, past the limit of {MAX_LAYERS:,}")
        reader = _Reader(config, family, count)
        layers = tuple(reader.block(pattern[index]) if pattern else reader.layer(index) for index in range(count))
        vocabulary = sizes.positive("vocab_size", "padded_vocab_size")
        return Architecture(config, family is not None, reader.hidden, vocabulary, layers, *_lengths(config))


def _lengths(config: ModelConfig) -> tuple[int, int]:
    """The most that vLLM allows, and what it takes when not told."""
    declared = [config.text.positive(key) for key in LENGTH_KEYS if config.text.get(key) is not None]
    most = min(declared, default=2048)
    kinds = {rope_type(rope): rope for rope in config.ropes.values()}
    if config.family != "gemma3":
        most = int(
            most * max((float(kinds[k].get("factor") or 1) for k in ("linear", "dynamic") if k in kinds), default=1)
        )
    if yarn := kinds.get("yarn"):
        original = yarn.get("original_max_position_embeddings") or 0
        most = max(most, int(original * float(yarn.get("factor") or 1)))
    short = config.text.number("original_max_position_embeddings", default=most)
    return most, short if kinds.keys() & {"longrope", "su"} else most


def _block_pattern(sizes: Sizes) -> str:
    letters = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
    return str(sizes.get("hybrid_override_pattern") or "".join(letters[k] for k in sizes.get("layers_block_type")))


class _Reader:
    def __init__(self, config: ModelConfig, family: Family | None, count: int) -> None:
        self._name, self._sizes, self._count = config.family, config.text, count
        self._known = family is not None
        self._family = family or Family()
        self.hidden = self._sizes.positive("hidden_size", "n_embd", "d_model")

    def layer(self, index: int) -> Layer:
        if blocks := self._sizes.get("block_configs") if self._name == "nemotron-nas" else None:
            return tuple(self._searched_block(Sizes(blocks[index]["attention"], {}), blocks[index]["ffn"]))
        return (self._mixer(index), *self._feed_forward(index))

    def block(self, letter: str) -> Layer:
        """Nemotron-H: a layer is a mixer or a feed-forward, never both."""
        sizes = self._sizes
        if letter == "M":
            keys = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel")
            return (Recurrent(*map(sizes.positive, keys)),)
        if letter == "*":
            return (self._attention(),)
        return (self._mlp(),) if letter == "-" else tuple(self._experts())

    def _searched_block(self, attention: Sizes, ffn: dict[str, float]) -> Iterator[Part]:
        """Llama-Nemotron: each layer has its own widths, and may lack either half."""
        if not (attention.get("no_op") or attention.get("replace_with_linear")):
            full = self._attention()
            yield Attention(full.heads, full.heads // attention.positive("n_heads_in_group"), full.head_size)
        if not (ffn.get("no_op") or ffn.get("replace_with_linear")):
            yield Mlp(-(-int(2 * ffn["ffn_mult"] * self.hidden / 3) // 256) * 256)

    def _kind(self, index: int) -> str:
        sizes = self._sizes
        if not self._known:
            return "full_attention"
        if kinds := sizes.get("layer_types"):
            return str(kinds[index])
        if self._family.gated_attention:
            return "linear_attention" if (index + 1) % sizes.positive("full_attention_interval", default=4) else "full"
        if self._name == "llama4":
            uses_rope = sizes.get("no_rope_layers") or [(i + 1) % 4 for i in range(self._count)]
            return "chunked_attention" if uses_rope[index] else "full"
        if self._family.full_every:
            every = sizes.positive("sliding_window_pattern", "_sliding_window_pattern", default=self._family.full_every)
            return "sliding_attention" if (index + 1) % every else "full"
        if self._name.startswith(("qwen", "smollm")):
            sliding = sizes.get("use_sliding_window") and index >= sizes.number("max_window_layers", default=0)
            return "sliding_attention" if sliding else "full"
        return "sliding_attention" if sizes.get("use_sliding_window") is not False else "full"

    def _mixer(self, index: int) -> Part:
        sizes, kind = self._sizes, self._kind(index)
        if kind == "linear_attention":
            names = ("num_value_heads", "value_head_dim", "key_head_dim", "num_key_heads", "conv_kernel_dim")
            return Recurrent(*(sizes.positive(f"linear_{name}") for name in names))
        if sizes.get("kv_lora_rank"):
            return LatentAttention(
                heads=sizes.positive("num_attention_heads"),
                query_rank=sizes.number("q_lora_rank", default=0),
                kv_rank=sizes.positive("kv_lora_rank"),
                plain_size=sizes.number("qk_nope_head_dim"),
                rope_size=sizes.number("qk_rope_head_dim"),
                value_size=sizes.number("v_head_dim"),
                index_heads=sizes.number("index_n_heads", default=0),
                index_size=sizes.number("index_head_dim", default=0),
            )
        return self._attention(kind, index)

    def _attention(self, kind: str = "full", index: int = 0) -> Attention:
        sizes = self._sizes
        heads = sizes.positive("num_attention_heads", "n_head", "n_heads")
        kv_heads = sizes.positive("num_key_value_heads", "num_kv_heads", "multi_query_group_num", default=heads)
        head_size = sizes.positive("head_dim", "attention_head_dim", "kv_channels", default=self.hidden // heads)
        window_key = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}.get(kind)
        merged = False
        if self._name == "gemma4" and window_key is None:
            head_size = sizes.positive("global_head_dim", default=512)
            merged = bool(sizes.get("attention_k_eq_v"))
            kv_heads = sizes.positive("num_global_key_value_heads", default=kv_heads) if merged else kv_heads
        return Attention(
            heads,
            kv_heads,
            head_size,
            window=(sizes.number(window_key, default=0) or None) if window_key else None,
            chunked=kind == "chunked_attention",
            gated=self._family.gated_attention,
            keys_are_values=merged,
            shares_cache=self._shares_cache(index),
        )

    def _shares_cache(self, index: int) -> bool:
        return self._known and index >= self._count - self._sizes.number("num_kv_shared_layers", default=0)

    def _mlp(self, index: int = 0) -> Mlp:
        keys = ("intermediate_size_mlp", "intermediate_size", "ffn_hidden_size", "n_inner")
        double = bool(self._sizes.get("use_double_wide_mlp")) and self._shares_cache(index)
        return Mlp(self._sizes.positive(*keys, default=4 * self.hidden) * (1 + double), self._family.gated)

    def _feed_forward(self, index: int) -> Layer:
        sizes = self._sizes
        if self._name == "gemma4":
            return (self._mlp(index), *(self._experts() if sizes.get("enable_moe_block") else ()))
        sparse = (
            sizes.number(*EXPERT_COUNT, default=0) > 0
            and index >= sizes.number("first_k_dense_replace", default=0)
            and index not in (sizes.get("mlp_only_layers") or ())
            and (index + 1) % sizes.positive("decoder_sparse_step", "interleave_moe_layer_step", default=1) == 0
        )
        return tuple(self._experts()) if sparse else (self._mlp(),)

    def _experts(self) -> Iterator[Part]:
        sizes, gated = self._sizes, self._family.gated
        width = sizes.positive("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
        active = sizes.positive("num_experts_per_tok", "experts_per_token", "top_k_experts", default=8)
        yield Experts(sizes.positive(*EXPERT_COUNT), active, width, gated, sizes.number("moe_latent_size", default=0))
        count = sizes.number("n_shared_experts", default=int(self._family.shared_expert))
        keys = ("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size")
        if shared := sizes.number(*keys, default=count * width):
            yield Mlp(shared, gated, "mlp.shared_expert")
