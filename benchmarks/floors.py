"""The whole smoke suite on working and on broken models, which is where its floors come from.

Run: python -m benchmarks.floors
"""

import os
import tempfile
from pathlib import Path

from dropgate.engine.server.bench import Bench
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.runner.loop import Tally
from dropgate.evaluation.runner.session import answer
from dropgate.gate.suite import Gate
from dropgate.gate.wording import show_score
from tests.support.real import SMALL, add_noise, copy_of, staged


def measure(label: str, model: object, scratch: Path) -> None:
    _, inspection, workload, launch = staged(model, suite="smoke")
    tally = Tally(workload, Gate(workload.rules), {})
    with Bench(scratch) as bench:
        bench.boot(launch)
        answer(bench, launch, inspection.rendering, tally, ResponseCache(label))
    print(f"| {label} |", " | ".join(show_score(task, task.score) for task in tally.gate.results()), "|", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["DROPGATE_HOME"] = str(scratch / "home")
        print("| Model | Retrieval | Instructions | Arithmetic | Bits per byte |")
        for strength in (0.1, 0.3, 1.0):
            damaged = add_noise(copy_of(SMALL, scratch / f"noise-{strength}"), strength)
            measure(f"135M-Instruct, noise {strength:g} in every MLP", damaged, scratch)
        for model in ("HuggingFaceTB/SmolLM2-135M", SMALL, "HuggingFaceTB/SmolLM2-360M-Instruct"):
            measure(model.partition("/")[2], model, scratch)


if __name__ == "__main__":
    main()
