"""A tiny config of each family, with the features that bear on memory switched on."""

BASE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MLA = {"kv_lora_rank": 512, "q_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
ROUTED = {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, **EXPERTS}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 2}


def _config(architecture, model_type, **sizes):
    return {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type, **BASE, **sizes}


CONFIGS = {
    "llama": _config("Llama", "llama"),
    "mistral": _config("Mistral", "mistral", sliding_window=512),
    "mixtral": _config("Mixtral", "mixtral", num_local_experts=4, num_experts_per_tok=2),
    "llama4": _config(
        "Llama4",
        "llama4_text",
        attention_chunk_size=512,
        num_local_experts=4,
        intermediate_size_mlp=512,
        interleave_moe_layer_step=2,
    ),
    "qwen2": _config("Qwen2", "qwen2", tie_word_embeddings=True, sliding_window=512, use_sliding_window=False),
    "qwen3_moe": _config("Qwen3Moe", "qwen3_moe", num_experts=4, **EXPERTS),
    "qwen3_next": _config(
        "Qwen3Next", "qwen3_next", num_experts=4, shared_expert_intermediate_size=128, **EXPERTS, **DELTA
    ),
    "gemma2": _config("Gemma2", "gemma2", sliding_window=512, attn_logit_softcapping=None),
    "gemma3": _config("Gemma3", "gemma3_text", num_hidden_layers=14, sliding_window=512),
    "gemma4": _config(
        "Gemma4",
        "gemma4_text",
        num_hidden_layers=6,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"] * 2,
        global_head_dim=128,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        hidden_size_per_layer_input=0,
    ),
    "phi3": _config("Phi3", "phi3", sliding_window=2047),
    "glm4_moe": _config("Glm4Moe", "glm4_moe", **ROUTED),
    "deepseek_v3": _config(
        "DeepseekV3",
        "deepseek_v3",
        num_attention_heads=16,
        num_key_value_heads=16,
        first_k_dense_replace=1,
        **MLA,
        **ROUTED,
    ),
    "gpt_oss": _config(
        "GptOss",
        "gpt_oss",
        num_local_experts=4,
        num_experts_per_tok=2,
        swiglu_limit=7.0,
        max_position_embeddings=131072,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
        },
        sliding_window=128,
    ),
    "nemotron": _config("Nemotron", "nemotron"),
    "nemotron_h": _config("NemotronH", "nemotron_h", num_hidden_layers=8, hybrid_override_pattern="M-M*M-M-", **MAMBA),
}
