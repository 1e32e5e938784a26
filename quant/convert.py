"""Converts one checkpoint with llm-compressor. Runs in the converter's own environment: python convert.py JOB.json"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from datasets import Dataset
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.utils import load_context


def calibration_ids(job: dict[str, Any], tokenizer: Any) -> list[list[int]]:
    """As the engine would see them. A template writes its own BOS, so its text is encoded with no special tokens."""
    samples = []
    for messages in job["conversations"]:
        if job["chat"]:
            text = tokenizer.apply_chat_template(messages, tokenize=False, chat_template=job["chat_template"])
        else:
            text = "\n\n".join(message["content"] for message in messages)
        samples.append(tokenizer.encode(text, add_special_tokens=not job["chat"])[: job["max_tokens"]])
    return samples


def calibrate_and_convert(job: dict[str, Any]) -> None:
    trust = {"trust_remote_code": job["trust_remote_code"]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["source"], **trust)
    samples = calibration_ids(job, tokenizer)
    # The checkpoint's own class, so that a vision tower is kept.
    model_class = getattr(transformers, job["architecture"], transformers.AutoModelForCausalLM)
    # The model stays in host memory, or on disk past that, and goes to the card a layer at a time.
    with load_context(model_class):
        placement = {"device_map": "auto_offload", "offload_folder": job["offload"]}
        model = model_class.from_pretrained(job["source"], dtype="auto", use_safetensors=True, **placement, **trust)
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=yaml.safe_dump(job["recipe"]),
        dataset=Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * len(ids) for ids in samples]}),
        num_calibration_samples=len(samples),
        shuffle_calibration_samples=False,
        max_seq_length=job["max_tokens"],
        moe_calibrate_all_experts=True,
        **job["options"],
    )
    model.save_pretrained(job["output"], save_compressed=True)


def main(job: dict[str, Any]) -> None:
    torch.manual_seed(0)
    if job["conversations"]:
        calibrate_and_convert(job)
    else:
        device = "cuda:0" if torch.cuda.is_available() else "cpu"
        model_free_ptq(job["source"], job["output"], scheme=job["scheme"], ignore=job["ignore"], device=device)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
