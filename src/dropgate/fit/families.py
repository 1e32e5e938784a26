"""What a family's config.json does not say about its layers. A family that is not listed gets a marked estimate.

`python -m dropgate.fit.families` writes configs/model_defaults.json from transformers' config classes, whose import
would take longer than all of `dropgate fit`.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    gated: bool = True
    """The MLP has three matrices, not two."""
    full_every: int | None = None
    """With no `layer_types`: every Nth layer sees the whole context, and the others a window."""
    gated_attention: bool = False
    rotary_share: float = 1
    """Of a head's size, where the config does not say."""
    shared_expert: bool = False
    """It has one, of the experts' width, though no key says so."""


_PLAIN = (
    "llama", "mistral", "ministral", "ministral3", "mixtral", "smollm3", "qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl",
    "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "gemma", "gemma4", "phi3", "phimoe", "deepseek_v2", "deepseek_v3",
    "deepseek_v32", "kimi_k2", "glm4_moe_lite", "glm_moe_dsa", "minimax_m2",
    "granite", "granitemoe", "olmo2", "olmoe", "cohere", "internlm2", "seed_oss", "nemotron-nas",
)  # fmt: skip
FAMILIES = {
    **dict.fromkeys(_PLAIN, Family()),
    **dict.fromkeys(("glm", "glm4", "chatglm", "glm4_moe"), Family(rotary_share=0.5)),
    **dict.fromkeys(("phi", "nemotron"), Family(gated=False, rotary_share=0.5)),
    "nemotron_h": Family(gated=False, rotary_share=0),
    "starcoder2": Family(gated=False),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), Family(gated_attention=True, rotary_share=0.25)),
    "gemma2": Family(full_every=2),
    "gemma3": Family(full_every=6),
    "gpt_oss": Family(full_every=2),
    "llama4": Family(shared_expert=True),
}


def transformers_defaults() -> dict[str, dict[str, Any]]:
    from transformers import CONFIG_MAPPING

    found = {}
    for family in sorted(FAMILIES):
        if known := next((name for name in (f"{family}_text", family) if name in CONFIG_MAPPING), None):
            found[family] = {
                field.name: field.default
                for field in dataclasses.fields(CONFIG_MAPPING[known])
                if (type(field.default) is int or field.name in _OTHER_KEYS)
                and field.default is not None
                and not field.name.endswith(("token_id", "feed_forward", "pretraining_tp"))
            }
    return found


_OTHER_KEYS = ("tie_word_embeddings", "use_sliding_window")

if __name__ == "__main__":
    rows = [f' "{family}": {json.dumps(values)}' for family, values in transformers_defaults().items()]
    print('{"format": 1, "defaults": {\n' + ",\n".join(rows) + "\n}}")
