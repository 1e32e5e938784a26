"""The plan against the figures in real vLLM logs.

Run: python -m benchmarks.fit_error [folder with cases.jsonl, by default ../shared/fit]
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from dropgate.config.catalogue import Catalogue, GpuSpec
from dropgate.config.flags import Flags
from dropgate.engine.install.environment import release_of
from dropgate.fit.plan import Plan, make_plan
from dropgate.fit.releases import Release
from dropgate.fit.setup import Model, Setup

CASES = Path(__file__).parents[2] / "shared" / "fit"
FIGURES = ("weights_gib", "available_kv_gib", "max_concurrency")
Case = dict[str, Any]


def load_cases(folder: Path = CASES) -> list[Case]:
    cases = [json.loads(line) for line in (folder / "cases.jsonl").read_text().splitlines()]
    return [case | {"config": json.loads((folder / case["config"]).read_text())} for case in cases]


def setup_of(case: Case) -> Setup:
    """What the log does not say is left at vLLM's default."""
    gpu = Catalogue.shipped().match(case.get("gpu") or "")
    spec = (
        Catalogue.shipped().gpus[gpu]
        if gpu
        else GpuSpec(memory_gib=case.get("gpu_total_gib") or 80, compute_capability=12)
    )
    config, quantization = case["config"], case.get("quantization")
    if quantization == "gptq_marlin":  # These cases have the unquantised sibling's config.
        config = config | {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}
    flags = Flags.of(
        **case["flags"],
        **{name: case.get(name) for name in ("max_model_len", "gpu_memory_utilization", "kv_cache_dtype")},
        tensor_parallel_size=case.get("tp"),
        pipeline_parallel_size=case.get("pp"),
        quantization="fp8" if "fp8" in case["model"].lower() or quantization == "fp8" else None,
    )
    release = Release(release_of(case.get("vllm_version") or "0.19"))
    return Setup(Model.read({"config.json": config}, {}, flags), gpu or "other", spec, release, flags)


def errors_percent(case: Case, plan: Plan) -> dict[str, float]:
    """For the figures that the case says enough to predict: KV memory needs the GPU and the release."""
    known_gpu = case.get("gpu_total_gib") or Catalogue.shipped().match(case.get("gpu") or "")
    whole = known_gpu and case.get("vllm_version")
    wanted = FIGURES if whole else FIGURES[:1]
    if "KV only" in (case.get("note") or ""):
        return {}
    first = plan.stages[0].model_dump() | {"max_concurrency": plan.max_concurrency}
    return {name: 100 * (first[name] / case["logged"][name] - 1) for name in wanted if case["logged"].get(name)}


def measure(cases: list[Case]) -> dict[str, dict[str, float]]:
    return {case["id"]: errors_percent(case, make_plan(setup_of(case))) for case in cases}


def main() -> None:
    results = measure(load_cases(Path(sys.argv[1]) if sys.argv[1:] else CASES))
    print(f"{'case':42}", *(f"{name:>17}" for name in FIGURES))
    for name, errors in results.items():
        if errors:
            print(f"{name:42}", *(f"{errors[figure]:+16.1f}%" if figure in errors else " " * 17 for figure in FIGURES))
    for figure in FIGURES:
        sizes = [abs(errors[figure]) for errors in results.values() if figure in errors]
        mean, median = statistics.mean(sizes), statistics.median(sizes)
        print(f"{figure}: {len(sizes)} cases, mean error {mean:.2f}%, median {median:.2f}%, worst {max(sizes):.1f}%")


if __name__ == "__main__":
    main()
