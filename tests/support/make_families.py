"""Runs in the converter's environment: tiny random models of the real transformers classes, stored as their publishers
store them. Beside each, what it predicts for a text, with and without its experts."""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

TEXT = [(7 * n * n + 11 * n) % 350 + 10 for n in range(96)]
BASE = {
    **{"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 384, "head_dim": 64},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False},
}
# Gate and up together are as wide as the model, so that a stack read along the wrong axis has the right shape.
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2, "norm_topk_prob": True}
ROUTED = {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
ROUTED["topk_method"] = "noaux_tc"
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
PICTURES = {"image_size": 56, "patch_size": 14}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
DELTA = {f"linear_{name}": 128 for name in ("key_head_dim", "value_head_dim")}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
MLA = {"kv_lora_rank": 512, "q_lora_rank": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
FAMILIES = {
    "dense": ("Qwen3ForCausalLM", BASE),
    "qwen3_moe": ("Qwen3MoeForCausalLM", BASE | EXPERTS | {"num_experts": 4}),
    "mixtral": ("MixtralForCausalLM", BASE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "llama4": (
        "Llama4ForConditionalGeneration",
        {
            "text_config": BASE | {"intermediate_size": 128, "intermediate_size_mlp": 256, "num_local_experts": 4},
            "vision_config": TOWER
            | PICTURES
            | {
                "intermediate_size": 256,
                "vision_output_dim": 64,
                "projector_input_dim": 64,
                "projector_output_dim": 64,
            },
            "image_token_index": 4,
        },
    ),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        {
            "text_config": BASE | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 384, "rope_parameters": MROPE},
            "vision_config": TOWER
            | {"depth": 1, "num_heads": 1, "out_hidden_size": 256, "deepstack_visual_indexes": [0]},
        },
    ),
    "hybrid": ("Qwen3NextForCausalLM", BASE | EXPERTS | DELTA | {"num_experts": 4}),
    "mla": (
        "DeepseekV3ForCausalLM",
        BASE | EXPERTS | ROUTED | MLA | {"num_attention_heads": 16, "num_key_value_heads": 16},
    ),
    "glm_mtp": ("Glm4MoeForCausalLM", BASE | EXPERTS | ROUTED | {"num_nextn_predict_layers": 1}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": BASE | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512},
            "vision_config": TOWER | PICTURES,
            "mm_tokens_per_image": 4,
            "image_token_index": 4,
        },
    ),
}
PROCESSORS = {
    "llama4": {"image_processor_type": "Llama4ImageProcessor", "processor_class": "Llama4Processor"},
    "gemma3": {"image_processor_type": "Gemma3ImageProcessor", "processor_class": "Gemma3Processor"},
    "qwen3_vl_moe": {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor"},
}
PROCESSORS["qwen3_vl_moe"]["video_processor_type"] = "Qwen3VLVideoProcessor"


def predictions(model):
    return model(input_ids=torch.tensor([TEXT])).logits[0, :-1].float().log_softmax(-1).tolist()


def build(name, folder):
    architecture, settings = FAMILIES[name]
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings)).eval()
    for called, values in model.named_parameters():
        if values.ndim > 1 and "conv" not in called:
            # Experts are made to count, and routers to be sure of themselves.
            strength = (
                1.4 if ".experts." in called else 4 if called.endswith((".gate.weight", "router.weight")) else 0.6
            )
            values.normal_(0, 1 if "embed_tokens" in called and name != "gemma3" else strength / 16)
        values.copy_(values.bfloat16())
    seen = {"text": TEXT, "whole": predictions(model)}
    model.bfloat16().save_pretrained(folder)
    for called, values in model.float().named_parameters():
        if "down_proj" in called and (".experts." in called or name in ("dense", "gemma3")):
            values.zero_()
    (folder.parent / f"{name}.json").write_text(json.dumps(seen | {"without": predictions(model)}))
    if name == "glm_mtp":
        add_draft_layer(folder)
    if name == "qwen3_vl_moe":  # Its releases, and so vLLM, have them inputs by outputs.
        tensors = load_file(folder / "model.safetensors")
        tensors |= {name: values.mT.contiguous() for name, values in tensors.items() if ".experts." in name}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if name in PROCESSORS:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[name]))


def add_draft_layer(folder):
    """transformers has no module for it, so it is written as GLM-4.5 has it: one more layer, with parts of its own."""
    tensors = load_file(folder / "model.safetensors")
    draft = {name.removeprefix("model.layers.1."): -values for name, values in tensors.items() if "layers.1." in name}
    draft |= {f"{norm}.weight": torch.ones(256) for norm in ("enorm", "hnorm", "shared_head.norm")}
    draft |= {f"{part}.weight": torch.randn(384, 256) for part in ("embed_tokens", "shared_head.head")}
    draft["eh_proj.weight"] = torch.randn(256, 512)
    tensors |= {f"model.layers.2.{name}": values.bfloat16() for name, values in draft.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def release_in_fp8(source, folder):
    """With a scale to each block of 128 by 128, as DeepSeek, Qwen and GLM publish theirs."""
    shutil.copytree(source, folder)
    shutil.copy(f"{source}.json", f"{folder}.json")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name and "eh_proj" not in name and "visual" not in name]:
        blocks = tensors[name].float().unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
        # Scales differ severalfold, so that one taken from the wrong block shows.
        scales = blocks.abs().amax((-1, -3), keepdim=True) / 448
        scales *= torch.randint(1, 5, scales.shape)
        tensors[name] = (blocks / scales).reshape(tensors[name].shape).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales.squeeze((-1, -3))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    block = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": block}))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    root = Path(sys.argv[1])
    for name in FAMILIES:
        build(name, root / name)
    for name in ("glm_mtp", "qwen3_vl_moe"):
        release_in_fp8(root / name, root / f"{name}_fp8")
