"""A checkpoint small enough to build for every test: a real tokenizer, config and safetensors, random weights."""

import functools
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from dropgate.checkpoint.metadata import read_checkpoint, resolve
from dropgate.checkpoint.source import parse_model_ref

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "<|tool_end|>"]
VOCAB = 384
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": VOCAB,
    "max_position_embeddings": 2048,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
    "eos_token_id": 2,
}


@functools.cache
def tokenizer_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(Path(__file__).parents[2] / "evals" / "tasks" / "prose.txt")], trainer)
    return tokenizer.to_str()


def llama_shapes(config):
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    shapes["lm_head.weight"] = (vocab, hidden)
    each = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,), "mlp.down_proj": (hidden, inner)}
    each |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    each |= {f"self_attn.{name}_proj": (kv if name in "kv" else hidden, hidden) for name in "qkvo"}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in each.items()}
    return shapes


class Tiny:
    def __init__(self, folder, seed=0):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        rng = np.random.default_rng(seed)
        self.save({name: rng.normal(0, 0.1, shape).astype(np.float16) for name, shape in llama_shapes(CONFIG).items()})
        self.edit("config.json", **CONFIG)
        self.edit("generation_config.json", eos_token_id=2)
        self.write("tokenizer.json", tokenizer_json())
        tokens = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
        self.edit("tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=CHATML, **tokens)

    def __str__(self):
        return str(self.folder)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text, encoding="utf-8")

    def edit(self, name, /, **changes):
        """None removes a key."""
        path = self.folder / name
        document = (json.loads(path.read_bytes()) if path.exists() else {}) | changes
        self.write(name, json.dumps({key: value for key, value in document.items() if value is not None}))

    def remove(self, *names):
        for name in names:
            (self.folder / name).unlink()

    def save(self, tensors, name="model.safetensors"):
        save_file(tensors, self.folder / name)

    def tensors(self):
        return load_file(self.folder / "model.safetensors")

    def retensor(self, changes):
        """None removes a tensor."""
        self.save({name: value for name, value in (self.tensors() | changes).items() if value is not None})

    def shard(self):
        tensors = self.tensors()
        self.remove("model.safetensors")
        files = {name: "two.safetensors" if "layers.1" in name else "one.safetensors" for name in tensors}
        for file in set(files.values()):
            self.save({name: tensor for name, tensor in tensors.items() if files[name] == file}, file)
        self.edit("model.safetensors.index.json", weight_map=files)

    def read(self):
        return read_checkpoint(resolve(parse_model_ref(str(self))))


def tiny_moe(folder):
    model = Tiny(folder)
    sizes = {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 128, "head_dim": 32}
    model.edit("config.json", model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"], **sizes)
    dense, rng = model.tensors(), np.random.default_rng(1)
    added = {
        name.replace("mlp.", f"mlp.experts.{n}."): dense[name] * (n + 1) / 4
        for name in dense
        if "mlp" in name
        for n in range(4)
    }
    for layer in ("model.layers.0", "model.layers.1"):
        added[f"{layer}.mlp.gate.weight"] = rng.normal(0, 0.1, (4, 64)).astype(np.float16)
        added[f"{layer}.mlp.gate.weight"][3] = added[f"{layer}.mlp.gate.weight"][:3].mean(0)  # Never the best expert.
        added |= {f"{layer}.self_attn.{norm}.weight": np.ones(32, np.float16) for norm in ("q_norm", "k_norm")}
    model.retensor({name: None for name in dense if "mlp" in name} | added)
    return model


def write_hollow(path, tensors):
    """A safetensors file of any size that takes no disk: `tensors` maps names to a dtype and a shape."""
    header, position = {}, 0
    for name, (dtype, shape) in tensors.items():
        size = int(np.prod(shape)) * {"F32": 4, "I32": 4, "BF16": 2, "F16": 2}.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [position, position + size]}
        position += size
    encoded = json.dumps(header).encode()
    with Path(path).open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(8 + len(encoded) + position)


def hollow_llama_70b(folder):
    model = Tiny(folder)
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    model.edit("config.json", **sizes, torch_dtype="bfloat16")
    shapes = llama_shapes(CONFIG | sizes)
    write_hollow(model.folder / "model.safetensors", {name: ("BF16", shape) for name, shape in shapes.items()})
    return model
