"""A healthy drop on real vLLM, against `vllm serve` with the same flags and `lm_eval` at its best concurrency.

Both sides have the incumbent's results already. The script's GPU is held from the start of vLLM to its end.

Run: python -m benchmarks.healthy_drop [items, by default 4000]. It takes about 25 minutes on two cores.
"""

import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dropgate.checkpoint.metadata import read_folder
from dropgate.checkpoint.scan import scan
from dropgate.engine.client.api import SERVED_NAME
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from tests.support.command import ROOT, run
from tests.support.real import SMALL, add_noise, copy_of, staged

CONCURRENCIES = (32, 64, 128)
TUNING_ITEMS = 256
NOISE = 0.005


class Cost(NamedTuple):
    gpu_s: float
    wall_s: float


def lm_eval(bench: Bench, task: Path, concurrency: int, *options: object) -> float:
    settings = f"model={SERVED_NAME},base_url={bench.endpoint.url}/v1/chat/completions,num_concurrent={concurrency}"
    arguments = ["--model", "local-chat-completions", "--model_args", f"{settings},timeout=3000", "--tasks", task]
    began, env = time.monotonic(), {"OPENAI_API_KEY": bench.endpoint.key}
    result = run("-m", "lm_eval", *arguments, "--apply_chat_template", *options, program=sys.executable, env=env)
    if result.returncode:
        raise SystemExit(result.stderr[-2000:])
    return time.monotonic() - began


def by_hand(folder: Path, like: Launch, task: Path, concurrency: int) -> Cost:
    checkpoint = read_folder(folder)
    launch = replace(like, checkpoint=checkpoint, candidate=like.candidate.of_files(scan(checkpoint).value, ()))
    began = time.monotonic()
    with Bench(task.parent, leases=False) as bench:  # So vLLM starts by its own command.
        if refusal := bench.boot(launch):
            raise SystemExit(refusal.message)
        lm_eval(bench, task, concurrency)
    return Cost(seconds := time.monotonic() - began, seconds)


def with_dropgate(folder: Path, *options: str) -> Cost:
    began = time.monotonic()
    outcome = json.loads(run("triage", folder, "--json", *options).stdout)
    (task,) = outcome["tasks"]
    flips = f"{task['lost']} lost, {task['gained']} won"
    print(f"{folder.name}: {outcome['verdict']} after {task['items_used']} items, {flips}", flush=True)
    return Cost(outcome["card_held_s"], time.monotonic() - began)


def prepare(scratch: Path, items: int) -> Path:
    (scratch / "tasks").mkdir()
    task = scratch / "tasks" / "many.yaml"
    task.write_text(
        f"task: many\ninclude: {ROOT}/evals/tasks/smoke_retrieval.yaml\ndataset_kwargs: {{items: {items}, seed: 1}}"
    )
    (scratch / "suite.yaml").write_text("include: [tasks]\ntasks: [{name: many, floor: 25%}]")
    (scratch / "site.yaml").write_text("slots: {default: {suite: suite.yaml}}")
    os.environ["DROPGATE_HOME"] = str(scratch)
    return task


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        task = prepare(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 4000)
        with_dropgate(copy_of(SMALL, Path(scratch, "incumbent")))
        with Bench(task.parent) as bench:
            bench.boot(like := staged(SMALL)[3])
            tuning = {n: round(lm_eval(bench, task, n, "--limit", TUNING_ITEMS)) for n in CONCURRENCIES}
        print(f"lm_eval on {TUNING_ITEMS} items, seconds by concurrency: {tuning}", flush=True)
        print("| Script | dropgate: GPU | Times less | dropgate: wall | Times faster |")
        folder = add_noise(copy_of(SMALL, Path(scratch, "candidate")), NOISE, nearest=True)
        gpu_s, wall_s = with_dropgate(folder, "--no-promote")  # First, so that nothing of the files is remembered.
        hand_s = by_hand(folder, like, task, min(tuning, key=tuning.__getitem__)).wall_s
        print(f"| {hand_s:.0f} s | {gpu_s:.0f} s | {hand_s / gpu_s:.2f} | {wall_s:.0f} s | {hand_s / wall_s:.2f} |")


if __name__ == "__main__":
    main()
