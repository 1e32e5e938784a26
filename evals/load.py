"""Runs vLLM's own serving benchmark at each concurrency. In the engine's environment: python load.py JOB.json

It replaces only the benchmark's data set, whose own loaders want pandas or drop short prompts. It appends a line to the
job's results for each level.
"""

import argparse
import dataclasses
import json
import random
import secrets
import sys
from pathlib import Path
from typing import Any

from vllm.benchmarks import serve
from vllm.benchmarks.datasets import SampleRequest

LEAST_PILOT = 6


def requests_of(job: dict[str, Any], count: int) -> list[Any]:
    """Each has a cache salt of its own: a prompt that comes round again must not look free."""
    salted = "request_overrides" in {field.name for field in dataclasses.fields(SampleRequest)}
    return [
        SampleRequest(
            prompt=prompt,
            prompt_len=1,  # The server reports the real one.
            expected_output_len=job["max_tokens"],
            **({"request_overrides": {"cache_salt": secrets.token_hex(8)}} if salted else {}),
        )
        for prompt in random.SystemRandom().choices(job["prompts"], k=count)
    ]


def measure(job: dict[str, Any], concurrency: int, count: int) -> dict[str, Any]:
    parser = argparse.ArgumentParser()
    serve.add_cli_args(parser)
    serve.get_samples = lambda *_: requests_of(job, count)
    sizes = [f"--max-concurrency={concurrency}", f"--num-prompts={count}"]
    return dict(serve.main(parser.parse_args([*job["arguments"], *sizes])))


def main(job: dict[str, Any]) -> None:
    for concurrency in job["concurrency"]:
        # The benchmark takes a number of requests, not a time. A first wave warms the engine and sizes the rest.
        first = max(concurrency, LEAST_PILOT)
        pilot = measure(job, concurrency, first)
        waves = max(round(job["seconds_each"] / pilot["duration"]) - 1, 1)
        result = measure(job, concurrency, first * waves) if pilot["completed"] else pilot
        with Path(job["results"]).open("a") as results:
            results.write(json.dumps({k: v for k, v in result.items() if isinstance(v, int | float)}) + "\n")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
