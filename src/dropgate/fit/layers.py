"""The kinds of layer, each with its matrices and what it keeps for a request."""

from dataclasses import dataclass

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    chunked: bool = False
    """The window is a fixed chunk, as in Llama 4, and does not slide."""
    gated: bool = False
    keys_are_values: bool = False
    shares_cache: bool = False
    """It reads an earlier layer's cache."""

    def shapes(self, hidden: int) -> Shapes:
        query, key = self.heads * self.head_size, self.kv_heads * self.head_size
        # Where keys serve as values too, vLLM still loads them into both.
        return {
            "self_attn.q_proj": (query * (1 + self.gated), hidden),
            "self_attn.k_proj": (key, hidden),
            "self_attn.v_proj": (key, hidden),
            "self_attn.o_proj": (hidden, query),
        }

    def activation_width(self) -> int:
        return (self.heads * (2 + self.gated) + 2 * self.kv_heads) * self.head_size


@dataclass(frozen=True)
class LatentAttention:
    """MLA: one small vector a token, which every GPU keeps whole."""

    heads: int
    query_rank: int
    kv_rank: int
    plain_size: int
    rope_size: int
    value_size: int
    index_heads: int = 0
    index_size: int = 0

    def shapes(self, hidden: int) -> Shapes:
        query = self.heads * (self.plain_size + self.rope_size)
        shapes: Shapes = {
            "self_attn.kv_a_proj_with_mqa": (self.kv_rank + self.rope_size, hidden),
            "self_attn.kv_b_proj": (self.heads * (self.plain_size + self.value_size), self.kv_rank),
            "self_attn.o_proj": (hidden, self.heads * self.value_size),
            "self_attn.q_b_proj" if self.query_rank else "self_attn.q_proj": (query, self.query_rank or hidden),
        }
        if self.query_rank:
            shapes["self_attn.q_a_proj"] = (self.query_rank, hidden)
        if self.index_heads:
            shapes["self_attn.indexer.wq_b"] = (self.index_heads * self.index_size, self.query_rank)
            shapes["self_attn.indexer.wk"] = (self.index_size + self.index_heads, hidden)
        return shapes

    def activation_width(self) -> int:
        return self.heads * (self.plain_size + self.rope_size + self.value_size)


@dataclass(frozen=True)
class Recurrent:
    """Mamba 2 or gated delta-net: a state of fixed size a request, whatever its length."""

    heads: int
    head_size: int
    state_size: int
    groups: int
    conv_kernel: int

    def conv_width(self, gpus: int = 1) -> int:
        groups = self.groups if self.groups % gpus == 0 else gpus
        return (self.heads * self.head_size + 2 * groups * self.state_size) // gpus

    def shapes(self, hidden: int) -> Shapes:
        inner = self.heads * self.head_size
        return {
            "mixer.in_proj": (inner + self.conv_width() + self.heads, hidden),
            "mixer.conv1d": (self.conv_width(), 1, self.conv_kernel),
            "mixer.out_proj": (hidden, inner),
        }

    def activation_width(self) -> int:
        return 2 * self.heads * self.head_size + 2 * self.conv_width()


@dataclass(frozen=True)
class Mlp:
    width: int
    gated: bool = True
    name: str = "mlp"

    def shapes(self, hidden: int) -> Shapes:
        ups = ("gate_proj", "up_proj") if self.gated else ("up_proj",)
        return {f"{self.name}.{up}": (self.width, hidden) for up in ups} | {
            f"{self.name}.down_proj": (hidden, self.width)
        }

    def activation_width(self) -> int:
        return (2 + self.gated) * self.width


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    width: int
    gated: bool = True
    latent: int = 0
    """The experts work in a space of this size, and not in the hidden one."""

    def shapes(self, hidden: int) -> Shapes:
        each = Mlp(self.width, self.gated, "mlp.experts").shapes(self.latent or hidden)
        shapes: Shapes = {name: (self.count, *shape) for name, shape in each.items()}
        if self.latent:
            shapes |= {"mlp.fc1_latent_proj": (self.latent, hidden), "mlp.fc2_latent_proj": (hidden, self.latent)}
        return shapes | {"mlp.gate": (self.count, hidden)}

    def activation_width(self) -> int:
        return 0  # They work in a buffer that stays allocated, which is counted apart.


Part = Attention | LatentAttention | Recurrent | Mlp | Experts
Layer = tuple[Part, ...]
