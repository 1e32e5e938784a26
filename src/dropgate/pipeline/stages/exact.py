"""A plan with vLLM's own figures and refusals, from a dry boot."""

from collections.abc import Iterator
from dataclasses import replace

from dropgate.config.catalogue import Catalogue, GpuSpec
from dropgate.engine.diagnosis.root_cause import RootCause
from dropgate.engine.dry_boot import Answer, Question, dry_boot
from dropgate.engine.install.environment import Engine
from dropgate.errors import InputError
from dropgate.findings import Finding, block, hold, note, warn
from dropgate.fit.plan import Plan, make_plan
from dropgate.fit.setup import Setup

GENERATIONS = ("h100-sxm", "b200", "rtx-pro-6000")
"""The GPUs that are asked about when one cannot run a model."""


def exact_plan(setup: Setup, question: Question, engine: Engine) -> tuple[Setup, Plan, Answer]:
    """Where vLLM gives no figures, the estimate stands. The question's flags are the setup's."""
    question = replace(question, flags=setup.flags)
    (answer,) = dry_boot(engine, setup.gpu, setup.spec, question)
    return plan_from(setup, question, answer, engine)


def plan_from(setup: Setup, question: Question, answer: Answer, engine: Engine) -> tuple[Setup, Plan, Answer]:
    setup = replace(setup, measured=answer.measured)
    plan = make_plan(setup)
    findings = (*plan.findings, *_findings(answer, question, setup, plan, engine))
    said = {"attention_backend": answer.attention_backend, "kernels": answer.kernels, "findings": findings}
    refused = {"answer": "impossible", "fits": False} if any(finding.ends_run for finding in findings) else {}
    return setup, plan.model_copy(update=said | refused), answer


def _findings(answer: Answer, question: Question, setup: Setup, plan: Plan, engine: Engine) -> Iterator[Finding]:
    if name := answer.through_transformers:
        yield warn("transformers-backend", f"{engine} has no entry for {name}, and builds it with transformers' code.")
    if (refusal := _fair_refusal(answer, question)) is None:
        if trouble := answer.trouble:
            rest = (
                "The boot will judge its tensors." if answer.measured else "The estimate stands, and the boot decides."
            )
            yield note("dry-boot-incomplete", f"The dry boot for {setup.gpu} stopped short: {trouble.text}", rest)
    elif refusal.topic == "usage":
        raise InputError(f"vLLM refused its flags: {refusal.text}")
    elif refusal.fault == "card":
        message = f"{engine} cannot run it on {setup.gpu}: {refusal.text}"
        yield block("card-unsupported", message, _gpu_that_would(question, setup.spec, engine) or refusal.fix)
    elif refusal.fault == "model" and not question.planned:
        yield block("dry-boot-refused", f"{engine} cannot load it: {refusal.text}", refusal.fix)
    elif plan.answer != "impossible":  # Otherwise the estimate has said so too, and more plainly.
        what = "the planned conversion" if refusal.fault == "model" else "these settings"
        message = f"{engine} refuses {what} on {plan.where}: {refusal.text}"
        yield hold("dry-boot-refused", message, refusal.fix, halts=True)


def _fair_refusal(answer: Answer, question: Question) -> RootCause | None:
    """Not one for what was left out of the question, or for tensor names that were our own guess."""
    if (refusal := answer.refusal) is None or answer.failure is None:
        return None
    lacks_files = not question.has_tokenizer and refusal.fault == "model" and refusal.topic != "structure"
    return None if lacks_files or (question.planned and answer.failure.step == "weights") else refusal


def _gpu_that_would(question: Question, unable: GpuSpec, engine: Engine) -> str:
    for gpu in GENERATIONS:
        spec = Catalogue.shipped().gpus[gpu]
        if spec.compute_capability != unable.compute_capability and dry_boot(engine, gpu, spec, question)[0].measured:
            return f"It builds on {gpu}, and should on other GPUs of compute capability {spec.compute_capability:g}."
    return ""
