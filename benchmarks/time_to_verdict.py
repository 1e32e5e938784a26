"""A week of ten drops: dropgate against `vllm serve` with the same flags, then `lm_eval` at its best concurrency.

Both sides have the incumbent's results already. The script's GPU is held from the start of vLLM to its end.

Run: python -m benchmarks.time_to_verdict [items, by default 1000]. It takes 30 to 60 minutes on two cores.
"""

import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dropgate.checkpoint.metadata import read_folder
from dropgate.checkpoint.scan import scan
from dropgate.engine.client.api import SERVED_NAME
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from tests.support.command import ROOT, run
from tests.support.real import SMALL, add_noise, copy_of, staged

CONCURRENCIES = (32, 64, 128)
TUNING_ITEMS = 256


class Drop(NamedTuple):
    kind: str
    folder: Path
    verdicts: tuple[str, ...]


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


def by_hand(drop: Drop, like: Launch, task: Path, concurrency: int) -> Cost:
    checkpoint = read_folder(drop.folder)
    launch = replace(like, checkpoint=checkpoint, candidate=like.candidate.of_files(scan(checkpoint).value, ()))
    began = time.monotonic()
    with Bench(task.parent, leases=False) as bench:  # So vLLM starts by its own command.
        if refusal := bench.boot(launch):
            raise SystemExit(refusal.message)
        lm_eval(bench, task, concurrency)
    return Cost(seconds := time.monotonic() - began, seconds)


def with_dropgate(drop: Drop) -> tuple[Cost, str]:
    began = time.monotonic()
    outcome = json.loads(run("triage", drop.folder, "--json").stdout)
    cost = Cost(outcome["card_held_s"], time.monotonic() - began)
    if outcome["verdict"] not in drop.verdicts:
        print(f"UNEXPECTED: {drop.folder.name} got {outcome['verdict']}: {outcome['reason']}", flush=True)
    stages = ", ".join(f"{each['name']} {each['seconds']:.0f}" for each in outcome["stages"] if each["seconds"] >= 1)
    return cost, f"{outcome['verdict']} after {sum(task['items_used'] for task in outcome['tasks'])} items; {stages}"


def the_week(scratch: Path) -> list[Drop]:
    def noisy(strength: float) -> Path:
        return add_noise(copy_of(SMALL, scratch / f"noise-{strength}"), strength)

    def edited(name: str, file: str, old: str, new: str) -> Path:
        path = copy_of(SMALL, scratch / name) / file
        path.write_text(path.read_text().replace(old, new))
        return path.parent

    dead = [
        edited("forgetful", "tokenizer_config.json", "in messages %}", "in messages[-1:] %}"),
        edited("no-cue", "tokenizer_config.json", "if add_generation_prompt", "if false"),
        add_noise(copy_of(SMALL, scratch / "nan"), np.nan, only="layers.7.mlp.down_proj"),
    ]
    healthy = [Drop("Healthy", noisy(strength), ("pass",)) for strength in (0.005, 0.01)]
    return [
        *(Drop("Dead on arrival", folder, ("fail",)) for folder in dead),
        *(Drop("Badly degraded", noisy(strength), ("fail",)) for strength in (0.3, 0.4, 0.6)),
        Drop("Slightly worse", noisy(0.15), ("fail", "inconclusive")),
        *healthy,
        healthy[-1]._replace(kind="Unchanged repeat"),
    ]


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
    with tempfile.TemporaryDirectory() as folder:
        task, drops = prepare(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 1000), the_week(Path(folder))
        with_dropgate(Drop("Incumbent", copy_of(SMALL, Path(folder, "incumbent")), ("pass",)))
        with Bench(task.parent) as bench:
            bench.boot(like := staged(SMALL)[3])
            tuning = {n: round(lm_eval(bench, task, n, "--limit", TUNING_ITEMS)) for n in CONCURRENCIES}
        print(f"lm_eval on {TUNING_ITEMS} items, seconds by concurrency: {tuning}", flush=True)
        best, scripted, costs = min(tuning, key=tuning.__getitem__), {}, []
        for drop in drops:
            ours, told = with_dropgate(drop)  # First, so that it finds nothing of the files remembered.
            theirs = scripted[drop.folder] = scripted.get(drop.folder) or by_hand(drop, like, task, best)
            times = f"by hand {theirs.wall_s:.0f} s, dropgate {ours.wall_s:.1f} s (GPU {ours.gpu_s:.0f} s)"
            print(f"{drop.folder.name}: {times}, {told}", flush=True)
            costs += [(kind, *theirs, *ours) for kind in (drop.kind, "The week")]
    print("| Drops | By hand | dropgate: GPU | Times less | dropgate: wall | Times faster |")
    for kind in (*dict.fromkeys(drop.kind for drop in drops), "The week"):
        _, hand_s, gpu_s, wall_s = np.sum([each[1:] for each in costs if each[0] == kind], axis=0)
        less = f"{hand_s / gpu_s:.2f}" if gpu_s else ""
        print(f"| {kind} | {hand_s:.0f} s | {gpu_s:.0f} s | {less} | {wall_s:.0f} s | {hand_s / wall_s:.2f} |")


if __name__ == "__main__":
    main()
