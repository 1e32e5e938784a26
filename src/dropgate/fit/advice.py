"""When a model does not fit: why, and the smallest changes that would make it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from pydantic import Field

from dropgate.config.schemes import FP8, NVFP4
from dropgate.fit.plan import Plan, make_plan
from dropgate.fit.setup import Setup
from dropgate.fit.weights import unmeasured
from dropgate.runtime.values import Frozen

USEFUL_LENGTH = 2048
MORE_GPUS = (2, 4, 8, 16)


class Change(Frozen):
    flags: str
    max_model_len: int
    max_concurrency: float
    gpus: int = Field(default=1, exclude=True)


def shortfall(plan: Plan) -> str:
    if plan.available_kv_gib <= 0:
        budget = plan.available_kv_gib + plan.weights_gib + plan.activation_gib + plan.runtime_gib + plan.graphs_gib
        return (
            f"The weights take {plan.weights_gib:.1f} GiB a GPU and vLLM's own work "
            f"{budget - plan.available_kv_gib - plan.weights_gib:.1f} GiB; {plan.where} gives it {budget:.1f} GiB."
        )
    return (
        f"Needs {plan.needed_kv_gib:.1f} GiB of KV cache for one {plan.max_model_len:,}-token request; "
        f"{plan.where} has {plan.available_kv_gib:.1f} GiB left."
    )


def advice(changes: list[Change]) -> str:
    return f"Fits with {', or '.join(change.flags for change in changes[:4])}." if changes else ""


def round_length(length: int) -> int:
    return length // 1000 * 1000 if length >= 4000 else length // 256 * 256


def smallest_changes(setup: Setup) -> list[Change]:
    """Mildest first. A set of changes is left out when a part of it is enough."""
    found: list[tuple[set[str], Change]] = []
    for steps, changed in _variants(setup):
        plan, others = make_plan(changed), set(steps)
        if plan.answer != "fits":
            length = round_length(min(plan.safe_max_model_len, setup.length))
            plan = make_plan(changed.with_flags(max_model_len=length)) if length >= USEFUL_LENGTH else plan
            steps = [*steps, f"--max-model-len {length}"]
        if plan.answer == "fits" and not any(
            plan.max_model_len <= known.max_model_len and taken <= set(steps) for taken, known in found
        ):
            change = Change(
                flags=" ".join(steps),
                max_model_len=plan.max_model_len,
                max_concurrency=plan.max_concurrency,
                gpus=plan.cards,
            )
            found.append((others, change))
            if plan.max_model_len == setup.length and len(steps) == 1 and changed.cards > setup.cards:
                break
    return [change for _, change in found][:8]


def spread(setup: Setup, gpus: int) -> Setup:
    """Over that many gpus: tensor parallelism as far as the model and one machine allow, then a pipeline."""
    for tensor in (count for count in (8, 4, 2, 1) if gpus % count == 0):
        spread_out = setup.with_flags(tensor_parallel_size=tensor, pipeline_parallel_size=gpus // tensor)
        if not any(finding.code == "impossible-layout" for finding in make_plan(spread_out).findings):
            break
    return spread_out


def smaller_precisions(setup: Setup) -> tuple[str, ...]:
    if setup.model.stored or setup.convert:
        return ()
    return (NVFP4.name,) if setup.precision else (FP8.name, NVFP4.name)


def layout_flags(setup: Setup) -> str:
    sizes = {"tensor": setup.tensor_parallel, "pipeline": setup.pipeline_parallel}
    return " ".join(f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1)


def _variants(setup: Setup) -> Iterator[tuple[list[str], Setup]]:
    on_gpu = not setup.spec.is_cpu
    counts = [setup.cards, *(count for count in MORE_GPUS if count > setup.cards and on_gpu)]
    precisions = [None, *(smaller_precisions(setup) if on_gpu else ())]
    caches = [False, *([True] if setup.cache_width > 1 and on_gpu else [])]
    for gpus, precision, fp8_cache in product(counts, precisions, caches):
        changed, steps = setup, []
        if gpus > setup.cards:
            changed = spread(replace(unmeasured(setup), nvlink=None), gpus)
            steps.append(layout_flags(changed))
        if precision:
            changed = replace(unmeasured(changed), convert=precision)
            steps.append("--quantization fp8" if precision == FP8.name else "NVFP4 weights")
        if fp8_cache:
            changed = unmeasured(changed).with_flags(kv_cache_dtype="fp8")
            steps.append("--kv-cache-dtype fp8")
        yield steps, changed
