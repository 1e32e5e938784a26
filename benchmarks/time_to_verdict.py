"""Wall time to a verdict: dropgate against `vllm serve` with the same flags, then `lm_eval` at its best concurrency.

Run: python -m benchmarks.time_to_verdict [items, by default 1000]. It takes about half an hour on two cores.
"""

import json
import os
import re
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dropgate.engine.bench import Bench
from dropgate.engine.client import SERVED_NAME
from tests.support.command import ROOT, run, start
from tests.support.real import SMALL, add_noise, copy_of, staged

CONCURRENCIES = (32, 64, 128)
TUNING_ITEMS = 256


@contextmanager
def watching_engine() -> Iterator[list[tuple[float, bool]]]:
    """Each second: the time, and whether the engine has requests running. Both sides bear its small cost."""
    samples: list[tuple[float, bool]] = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            with suppress(OSError, psutil.Error, StopIteration, TypeError):
                words = next(c.cmdline() for c in psutil.Process().children(True) if SERVED_NAME in c.cmdline())
                url = f"http://127.0.0.1:{words[words.index('--port') + 1]}/metrics"
                text = urllib.request.urlopen(url, timeout=5).read().decode()
                samples.append(
                    (time.monotonic(), float(re.search(r"\nvllm:num_requests_running\S* (\S+)", text)[1]) > 0)
                )

    threading.Thread(target=watch, daemon=True).start()
    yield samples
    done.set()


def lm_eval(bench: Bench, task: Path, concurrency: int, *options: object) -> tuple[float, float]:
    """Its wall time, and the part of that from its first request to its last."""
    settings = f"model={SERVED_NAME},base_url={bench.endpoint.url}/v1/chat/completions,num_concurrent={concurrency}"
    arguments = ["--model", "local-chat-completions", "--model_args", f"{settings},timeout=3000", "--tasks", task]
    began = time.monotonic()
    with watching_engine() as samples:
        env = {"OPENAI_API_KEY": bench.endpoint.key}
        result = run("-m", "lm_eval", *arguments, "--apply_chat_template", *options, program=sys.executable, env=env)
    if result.returncode:
        raise SystemExit(result.stderr[-2000:])
    busy = [when for when, running in samples if running]
    return time.monotonic() - began, busy[-1] - busy[0] + 1


def by_hand(model: object, task: Path, concurrency: int) -> dict[str, float]:
    launch = staged(model)[3]
    began = time.monotonic()
    with Bench(task.parent) as bench:
        bench.boot(launch)
        evaluation_s, requests_s = lm_eval(bench, task, concurrency)
        return {"wall": time.monotonic() - began, "evaluate": evaluation_s, "requests": requests_s}


def with_dropgate(model: object, verdict: str) -> dict[str, float]:
    began, ended = time.monotonic(), {}
    with watching_engine() as samples, start("triage", model, "--json") as process:
        for line in process.stderr:
            ended[line.split()[1]] = time.monotonic()
        outcome = json.load(process.stdout)
    figures = {"wall": time.monotonic() - began} | {stage["name"]: stage["seconds"] for stage in outcome["stages"]}
    if outcome["verdict"] != verdict:
        raise SystemExit(f"expected {verdict}: {outcome['reason']}")
    during = [running for when, running in samples if ended.get("probe", 0) < when < ended.get("evaluate", 0)]
    return figures | {
        "busy": sum(during) / max(len(during), 1),
        "items": sum(t["items_used"] for t in outcome["tasks"]),
    }


def prepare(scratch: Path, items: int) -> tuple[Path, Path, Path]:
    (scratch / "tasks").mkdir()
    task = scratch / "tasks" / "many.yaml"
    task.write_text(
        f"task: many\ninclude: {ROOT}/evals/tasks/smoke_retrieval.yaml\ndataset_kwargs: {{items: {items}, seed: 1}}"
    )
    (scratch / "suite.yaml").write_text("include: [tasks]\ntasks: [{name: many, floor: 25%}]")
    (scratch / "site.yaml").write_text("slots: {default: {suite: suite.yaml}}")
    os.environ["DROPGATE_HOME"] = str(scratch)
    dead = copy_of(SMALL, scratch / "dead")
    config = dead / "tokenizer_config.json"
    config.write_text(config.read_text().replace("in messages %}", "in messages[-1:] %}"))
    return task, add_noise(copy_of(SMALL, scratch / "degraded"), 0.3), dead


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        task, degraded, dead = prepare(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 1000)
        run("triage", dead, "--vllm-arg=--chat-template={{ 1 }}")  # Creates the databases.
        with Bench(task.parent) as bench:
            bench.boot(staged(SMALL)[3])
            tuning = {n: lm_eval(bench, task, n, "--limit", TUNING_ITEMS)[0] for n in CONCURRENCIES}
        best = min(tuning, key=tuning.__getitem__)
        print(
            f"lm_eval on {TUNING_ITEMS} items, seconds by concurrency:",
            {n: round(s) for n, s in tuning.items()},
            flush=True,
        )

        def report(case: str, theirs: dict[str, float], ours: dict[str, float]) -> None:
            times = f"by hand {theirs['wall']:.0f} s, dropgate {ours['wall']:.1f} s"
            print(f"{case}: {times}, ratio {theirs['wall'] / ours['wall']:.2f}, {ours['items']} items", flush=True)

        theirs, ours = by_hand(SMALL, task, best), with_dropgate(SMALL, "pass")
        report("healthy", theirs, ours)
        added = 1 - (ours["boot"] + ours["evaluate"]) / ours["wall"]
        print(f"  evaluation: lm_eval {theirs['evaluate']:.0f} s ({theirs['requests']:.0f} s in requests),", end=" ")
        print(
            f"dropgate {ours['evaluate']:.0f} s; engine busy {ours['busy']:.0%}; all else {added:.1%} of the wall time"
        )
        report("unchanged repeat", theirs, with_dropgate(SMALL, "pass"))
        # dropgate goes first on these, so that it finds nothing of them remembered.
        for case, model in (("badly degraded", degraded), ("dead on arrival", dead)):
            ours = with_dropgate(model, "fail")
            report(case, by_hand(model, task, best), ours)


if __name__ == "__main__":
    main()
