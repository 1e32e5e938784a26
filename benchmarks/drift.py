"""What harmless and harmful changes do to the small model's distributions, as a rehearsal measures them.

Run: python -m benchmarks.drift
"""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from dropgate.config.flags import Flags
from dropgate.engine.server.bench import Bench
from dropgate.evaluation.drift.reference import by_part, replay
from dropgate.gate.drift import judge_drift, weigh
from dropgate.pipeline.settings import load_settings
from dropgate.pipeline.stages.stack import reference_of
from tests.support.real import SMALL, staged


def rope(base: int) -> dict[str, Flags]:
    return {
        "flags": Flags.of(hf_overrides=json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": base}}))
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Bench(Path(scratch)) as bench:
        os.environ["DROPGATE_HOME"] = scratch
        launch = staged(SMALL, vllm_args=["--max-model-len=1024"])[3]
        bench.boot(launch)
        old = bench.use(lambda client: reference_of(client, bench, thorough=True))
        print("| Change | KL: prefill | decode | full context | Top-1, prefill | Finding |")
        print("| Another batch size |", " | ".join(f"{kl:.4f}" for kl in old.noise.values()), "| | |", flush=True)
        changes = {
            "vLLM 0.31.0": {"flags": Flags(), "engine": load_settings().on_version("0.31.0").engine},
            "bfloat16": {"flags": Flags.of(dtype="bfloat16")},
            "Half the RoPE base": rope(50_000),
            "A tenth of the RoPE base": rope(10_000),
        }
        for label, change in changes.items():
            candidate = launch.candidate.model_copy(update=change | {"flags": launch.candidate.flags | change["flags"]})
            bench.boot(replace(launch, candidate=candidate))
            parts = weigh(by_part(old.samples, bench.use(lambda client: replay(client, old.samples))), old.noise, None)
            finding = next((each.severity for each in judge_drift(parts)), "none")
            cells = [*(f"{part.kl:.4f}" for part in parts), f"{parts[0].top1_agreement:.1%}", finding]
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
