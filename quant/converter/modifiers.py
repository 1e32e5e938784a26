"""Recipes that work on the running model, such as GPTQ: llm-compressor's `oneshot`."""

import yaml
from compressed_tensors.quantization.utils import is_module_quantized
from datasets import Dataset
from llmcompressor import oneshot

from converter.job import Job
from converter.names import layers_of
from converter.output import write


def convert(job: Job) -> None:
    samples, layers = job.samples, layers_of(job)
    oneshot(
        model=job.model,
        processor=job.tokenizer,
        recipe=yaml.safe_dump(job.recipe, sort_keys=False),
        dataset=Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * len(ids) for ids in samples]}),
        num_calibration_samples=len(samples),
        shuffle_calibration_samples=False,
        max_seq_length=job.max_tokens,
        moe_calibrate_all_experts=True,
        **job.options,
    )
    if job.only_quantises:
        quantised = {name: layer for name, layer in layers.items() if is_module_quantized(layer)}
        write(job, lambda names: {name: quantised[name] for name in names if name in quantised})
    else:
        job.model.save_pretrained(job.output, save_compressed=True)
