"""Time and memory at the usual size and at ten times that. Each case runs in a process of its own.

A host's speed wanders, so the usual size is the mean of five runs before the large one and five after it.

Run: python -m benchmarks.scale
"""

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dropgate.checkpoint.scan import scan
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.items import write_items
from dropgate.evaluation.requests import Reply
from dropgate.evaluation.results import item_results
from dropgate.evaluation.runner.loop import Tally
from dropgate.evaluation.suite import load_suite
from dropgate.gate.suite import Gate
from dropgate.gate.task import Score
from dropgate.outcome.standing import ENDED
from dropgate.pipeline.request import TriageRequest, plan_job
from dropgate.pipeline.stages.fitting import fit
from dropgate.pipeline.stages.inspection import inspect, resolve
from dropgate.registry.runs.presentation import state_tags
from dropgate.registry.store import Registry
from dropgate.runtime.processes import collect_rarely
from tests.support.records import delivered, passed
from tests.support.tiny import tiny_moe, write_hollow

Work = Callable[[], object]


def items(folder: Path, count: int) -> Work:
    """Loading a suite, storing each reply, scoring, the gate and the results file."""
    (folder / "items.csv").write_text("prompt,answer\n" + "".join(f"What follows {n}?,{n + 1}\n" for n in range(count)))
    (folder / "suite.yaml").write_text("tasks: [{name: own, file: items.csv}]")

    def work() -> None:
        workload = build_workload(load_suite(folder / "suite.yaml"), chat=True, context_tokens=4096)
        baseline = {"own": [Score(float(n % 50 == 0)) for n in range(count)]}
        tally = Tally(workload, Gate(workload.rules, baseline, stop_on="fail"), {})
        with ResponseCache("scale").writer() as writer:
            for request in list(tally.missing()):
                reply = Reply(text=str(int(request.prompt.split()[-1][:-1]) + 1))
                writer.keep([(request.key, reply)])
                tally.add(request, reply)
        write_items(folder / "items.jsonl", item_results(tally, baseline))
        if tally.gate.results()[0].items_used != count:
            raise SystemExit("the gate stopped early")

    return work


def tensors(folder: Path, count: int) -> Work:
    """Inspect, fit and scan."""
    model, experts = tiny_moe(folder / "model"), count // 6
    shapes = {name: value.shape for name, value in model.tensors().items() if ".mlp." not in name}
    for layer in (f"model.layers.{number}.mlp" for number in (0, 1)):
        shapes[f"{layer}.gate.weight"] = (experts, 64)
        for name, shape in (("gate", (16, 64)), ("up", (16, 64)), ("down", (64, 16))):
            shapes |= {f"{layer}.experts.{n}.{name}_proj.weight": shape for n in range(experts)}
    model.edit("config.json", num_experts=experts, moe_intermediate_size=16)

    def work() -> None:
        write_hollow(model.folder / "model.safetensors", {name: ("F16", shape) for name, shape in shapes.items()})
        job = plan_job(TriageRequest(model=str(model)))
        inspection = inspect(resolve(job.model_ref).value, job.settings).value
        fit(inspection, job.settings)
        scan(inspection.checkpoint)

    return work


def runs(folder: Path, count: int) -> Work:
    """What `status` and a triage ask of MLflow, after this many runs have ended."""
    registry = Registry()
    tags = registry.connection.client.get_run(delivered(passed("chat", "a/b")).run_id).data.tags | state_tags(ENDED)
    for number in range(count):
        registry.connection.client.create_run(registry.runs._experiment, tags=tags | {"evidence": str(number)})
    return lambda: (registry.runs.recent(10), registry.runs.recent(5, evidence="7"), delivered(passed("chat", "a/b")))


def memory_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(case: Callable[[Path, int], Work], count: int) -> tuple[float, float]:
    """CPU seconds, and how far resident memory rose."""
    collect_rarely()  # As the command does.
    for size in (60, count):  # The first is so that imports are in neither figure.
        with tempfile.TemporaryDirectory() as scratch:
            os.environ.update(DROPGATE_HOME=scratch, DROPGATE_CACHE=scratch)
            work = case(Path(scratch), size)
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            resident_mib, began = memory_mib("VmRSS"), time.process_time()
            work()
            figures = time.process_time() - began, max(memory_mib("VmHWM") - resident_mib, 1)
    return figures


def main() -> None:
    print("| Case | Sizes | CPU seconds | Ratio | MiB added | Ratio |")
    for case, usual in ((items, 12_000), (tensors, 10_000), (runs, 500)):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            figures = [pool.apply(measure, (case, count)) for count in (*[usual] * 5, 10 * usual, *[usual] * 5)]
        large, small = figures.pop(5), np.mean(figures, axis=0)
        cells = [f"{a:.2f}, {b:.2f} | {b / a:.1f}" for a, b in zip(small, large, strict=True)]
        print(f"| {case.__name__} | {usual:,}, {10 * usual:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
