"""The sizes of well-known models, as their configs give them."""


def _llama(hidden, inner, layers, heads):
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    return {
        "model_type": "llama",
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
    } | sizes


LLAMA_8B, LLAMA_70B, LLAMA_405B = (
    _llama(4096, 14336, 32, 32),
    _llama(8192, 28672, 80, 64),
    _llama(16384, 53248, 126, 128),
)
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "max_position_embeddings": 163840,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
"""Every other size is the default of its config class."""
GEMMA_3_27B = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        **{"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "sliding_window": 1024},
        **{"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128},
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27},
}
LLAMA_4_SCOUT = {
    "model_type": "llama4",
    "text_config": {"model_type": "llama4_text", "max_position_embeddings": 10485760},
    "vision_config": {"hidden_size": 1408, "intermediate_size": 5632, "num_hidden_layers": 34},
}
TWO_SEARCHED_LAYERS = _llama(8192, None, 2, 64) | {
    "model_type": "nemotron-nas",
    "block_configs": [
        {"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 2.625}},
        {"attention": {"no_op": True}, "ffn": {"ffn_mult": 2.625}},
    ],
}
"""In the style of Llama-Nemotron: 2.101 billion in embeddings, 0.151 in one attention and 0.352 in each MLP."""
