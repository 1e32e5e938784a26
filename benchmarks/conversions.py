"""Each recipe's size, and its drift under real vLLM on prose that it was not calibrated on.

Run: python -m benchmarks.conversions [MODEL [RECIPE]...]
"""

import sys
import tempfile
from pathlib import Path

from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.gate.drift import Trace, measure_drift
from dropgate.pipeline.model_eval import Bootable, on_bench
from dropgate.pipeline.stages import converting, fitting
from tests.support.real import SMALL, staged

RECIPES = ("nvfp4", "nvfp4-mixed@0", "nvfp4-gptq", "nvfp4@10", "nvfp4-mixed@5", "nvfp4-mixed")


def trace_of(launch: Launch, bench: Bench) -> Trace:
    trace = on_bench(bench, Bootable(launch)).trace()
    bench.stop()
    return trace


def main(model: str = SMALL, *recipes: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, Bench(Path(scratch)) as bench:
        source, first = trace_of(staged(model)[3], bench), None
        print("| Recipe | MiB | Of the first's | KL | Of the first's | Top-1 |")
        for recipe in recipes or RECIPES:
            job, inspection, workload, as_it_is = staged(model, quantize=recipe)
            fitted = fitting.fit(inspection, job.settings).value
            launch = converting.convert(job, inspection, fitted, as_it_is, workload, bench).value
            size = sum(path.stat().st_size for path in launch.checkpoint.folder.glob("*.safetensors"))
            drift = measure_drift(source, trace_of(launch, bench))
            first = first or (size, drift.kl)
            cells = f"{size / 2**20:.1f} | {size / first[0]:.3f} | {drift.kl:.3f} | {drift.kl / first[1]:.2f}"
            print(f"| `{recipe}` | {cells} | {drift.top1_agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
