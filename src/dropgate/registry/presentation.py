"""How an outcome appears in MLflow: its tags, parameters, metrics and documents."""

import json
import re
import shlex
from pathlib import Path, PurePosixPath

from dropgate.engine.candidate import Candidate
from dropgate.engine.flags import Flags
from dropgate.engine.log import BootFigures
from dropgate.registry.outcome import FILE_NAME, Outcome


def tags(outcome: Outcome) -> dict[str, str]:
    commit = f"@{outcome.commit[:7]}" if outcome.commit else ""
    recipe = outcome.candidate.conversion.recipe if outcome.candidate and outcome.candidate.conversion else None
    return _texts(
        {
            "mlflow.runName": " ".join(filter(None, (PurePosixPath(outcome.model).name + commit, recipe))),
            "recipe": recipe,
            "kernel_path": outcome.kernel_path,
            **outcome.tags,
            "mlflow.note.content": description(outcome),
            "dropgate_format": outcome.format,
            "verdict": outcome.verdict.value,
            "stage": outcome.stage,
            "reason": outcome.reason,
            "slot": outcome.slot,
            "model": outcome.model,
            "promoted": str(outcome.promoted).lower(),
            "kind": outcome.kind,
            "host": outcome.host,
            "accepted": outcome.accepted,
            "reference": outcome.reference,
            "evidence": outcome.evidence,
            "baseline_evidence": outcome.baseline_evidence,
        }
    )


def parameters(outcome: Outcome) -> dict[str, str]:
    names = {"model", "commit", "digest", "slot", "suite", "engine", "host", "gpu", "driver", "placement"}
    return _texts(outcome.model_dump(include=names) | (_settings(outcome.candidate) if outcome.candidate else {}))


def metrics(outcome: Outcome) -> dict[str, float]:
    values: dict[str, object] = {}
    for stage in outcome.stages:
        values[f"seconds/{stage.name}"] = stage.seconds
    for task in outcome.tasks:
        name = _metric_name(task.name)
        values |= {f"score/{name}": task.score, f"items_used/{name}": task.items_used}
        values |= {f"difference/{name}": task.difference}
    for prefix, plan in zip(("predicted", "production"), outcome.fit, strict=False):
        values |= {f"{prefix}/{name}": getattr(plan, name, None) for name in BootFigures.model_fields}
    values |= {f"recovery/{_metric_name(task.name)}": task.recovery_percent for task in outcome.against_source}
    for prefix, figures in (("vllm", outcome.boot), ("drift", outcome.drift), ("conversion", outcome.savings)):
        values |= {f"{prefix}/{name}": value for name, value in figures or ()}
    return {name: float(value) for name, value in values.items() if isinstance(value, int | float)}


def documents(outcome: Outcome) -> dict[str, str]:
    findings = [finding.model_dump(mode="json") for finding in outcome.findings]
    texts = {FILE_NAME: outcome.model_dump_json(indent=1), "findings.json": json.dumps(findings, indent=1)}
    if outcome.candidate:
        texts["candidate/candidate.json"] = outcome.candidate.model_dump_json(indent=1)
    return texts


def version_tags(outcome: Outcome, candidate: Candidate) -> dict[str, str]:
    identity = {"model": candidate.model, "commit": candidate.commit, "digest": candidate.digest}
    context = {"dropgate_format": candidate.format, "engine": candidate.engine, "run_id": outcome.run_id}
    context |= {"site_engine": outcome.site_engine, "previous": outcome.incumbent_version or "none"}
    scores = json.dumps({task.identity: task.score for task in outcome.tasks[:40]})  # A tag holds 5,000 characters.
    return _texts(identity | _settings(candidate) | context | {"scores": scores, "kernel_path": outcome.kernel_path})


def serve_command(outcome: Outcome, candidate: Candidate, folder: Path | None, **listening: object) -> str:
    """For a team's own serving. `folder` holds weights that are not on the hub."""
    own = Flags.of(served_model_name=outcome.slot, trust_remote_code=candidate.trust_remote_code, **listening)
    own |= Flags.of(revision=None if folder else candidate.commit)
    flags = outcome.serving_flags | candidate.flags | own
    return shlex.join(["vllm", "serve", str(folder or candidate.model), *flags.argv(None)])


def description(outcome: Outcome) -> str:
    lines = [f"**{outcome.verdict.value}** at {outcome.stage}. {as_markdown_text(outcome.reason)}"]
    if outcome.next_step:
        lines.append(f"Next: {as_markdown_text(outcome.next_step)}")
    return "\n\n".join(lines)


def _settings(candidate: Candidate) -> dict[str, object]:
    settings = {
        "candidate_id": candidate.id,
        "flags": candidate.flags,
        "sampling": candidate.sampling.model_dump_json(),
    }
    return settings | {"conversion": candidate.conversion and candidate.conversion.model_dump_json()}


def _metric_name(task: str) -> str:
    return re.sub(r"[^\w.\-]", "_", task)


def as_markdown_text(text: str) -> str:
    """Messages quote strangers' files, which must not turn into links, images or markup."""
    return re.sub(r"([\\`*_\[\]<>!|&:@#~])", r"\\\1", " ".join(text.split()))


def _texts(values: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value not in (None, "")}
