"""Runs in the converter's environment, for `conversion_time.py`: NVFP4 by the calls that llm-compressor's examples
make, or a random model with many experts to try it on."""

import json
import sys
from pathlib import Path

import transformers
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.utils import load_context


def make(like: str, folder: str) -> None:
    sizes = {"hidden_size": 512, "moe_intermediate_size": 192, "num_experts": 128, "num_experts_per_tok": 8}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=2, num_attention_heads=8, vocab_size=49152)
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(like).save_pretrained(folder)


def convert(source: str, output: str, job_file: str) -> None:
    job, tokenizer = json.loads(Path(job_file).read_text()), transformers.AutoTokenizer.from_pretrained(source)
    with load_context():
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    texts = [tokenizer.apply_chat_template(messages, tokenize=False) for messages in job["conversations"]]
    oneshot(
        model=model,
        dataset=Dataset.from_dict(dict(tokenizer(texts, add_special_tokens=False))),
        recipe=QuantizationModifier(targets="Linear", scheme="NVFP4", ignore=job["ignore"]),
        max_seq_length=job["max_tokens"],
        num_calibration_samples=len(texts),
    )
    model.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    {"make": make, "convert": convert}[sys.argv[1]](*sys.argv[2:])
