"""How an outcome appears in MLflow: its tags, parameters, metrics and documents."""

import json
import re
import shlex
import statistics
from pathlib import Path

from dropgate.config.flags import Flags
from dropgate.config.tracking import ui_address
from dropgate.engine.candidate import Candidate
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.evaluation import flips
from dropgate.findings import worst_first
from dropgate.outcome.run import FILE_NAME, Outcome
from dropgate.outcome.standing import Standing
from dropgate.reports.markdown import as_code, as_markdown_text
from dropgate.runtime.values import Frozen

COLOURS = {"pass": "#15753a", "fail": "#bd2424", "inconclusive": "#d99000", "error": "#7b3fb3"}


def state_tags(standing: Standing) -> dict[str, str]:
    return {"decide": standing.command, "state": standing.state.value, "standing": standing.model_dump_json()}


def opening_tags(outcome: Outcome) -> dict[str, str]:
    """What is known of a run when it begins."""
    known = outcome.model_dump(include={"slot", "model", "kind", "host", "engine"})
    return _texts(outcome.tags | known | {"dropgate_format": outcome.format})


def tags(outcome: Outcome, *, flipped: bool) -> dict[str, str]:
    recipe = outcome.candidate.conversion.recipe if outcome.candidate and outcome.candidate.conversion else None
    return _texts(
        {
            "mlflow.runName": outcome.title,
            "mlflow.runColor": COLOURS[outcome.verdict],
            "recipe": recipe,
            "kernel_path": outcome.kernel_path,
            **opening_tags(outcome),
            "verdict": outcome.verdict.value,
            "stage": outcome.stage,
            "reason": outcome.reason,
            "promoted": str(outcome.promoted).lower(),
            "findings": " ".join(dict.fromkeys(f.code for f in worst_first(outcome.findings) if f.severity != "note")),
            "mlflow.loggedArtifacts": json.dumps([{"path": flips.FILE_NAME, "type": "table"}]) if flipped else None,
            "mlflow.source.name": f"dropgate {outcome.kind}",
            "version": outcome.version,
            "scores": ("whole" if outcome.whole else "partial") if outcome.tasks else None,
            "accepted": outcome.accepted,
            "reference": outcome.reference,
            "paced": outcome.gpu if outcome.pace else None,
            # A rehearsal's replies stand for its candidate only once they have been found sound.
            "evidence": outcome.evidence if outcome.kind == "triage" or outcome.verdict == "pass" else None,
            "baseline_evidence": outcome.baseline_evidence,
        }
    )


def parameters(outcome: Outcome) -> dict[str, str]:
    names = {"model", "commit", "digest", "slot", "suite", "engine", "host", "gpu", "driver", "placement"}
    return _texts(outcome.model_dump(include=names) | (_settings(outcome.candidate) if outcome.candidate else {}))


def metrics(outcome: Outcome) -> dict[str, float]:
    values: dict[str, object] = {}
    for task in outcome.tasks:
        name = _metric_name(task.name)
        values |= {f"score/{name}": task.score, f"items_used/{name}": task.items_used}
        values |= {f"difference/{name}": task.difference, f"detectable_drop/{name}": task.detectable_drop}
        values |= {f"unparsed/{name}": task.unparsed if task.extracts else None}
        values |= dict(zip((f"score_low/{name}", f"score_high/{name}"), task.score_interval or (), strict=False))
    if outcome.overall:
        values |= {"overall/difference": outcome.overall.difference, "overall/drop_bound": -outcome.overall.interval[0]}
    points = [task.score for task in outcome.tasks if task.blocking and not (task.relative or task.head_to_head)]
    if outcome.whole and points:
        values["mean_score"] = statistics.fmean(points)  # Runs that stopped early are left off the leaderboard.
    margins = [task.difference / task.margin for task in outcome.tasks if task.blocking and task.difference is not None]
    values["worst_difference_in_margins"] = min(margins, default=None)
    for prefix, plan in zip(("predicted", "production"), outcome.fit, strict=False):
        values |= {f"{prefix}/{name}": getattr(plan, name, None) for name in BootFigures.model_fields}
    values |= {f"recovery/{_metric_name(task.name)}": task.recovery_percent for task in outcome.against_source}
    groups: dict[str, Frozen | None] = {"vllm": outcome.boot, "drift": outcome.drift, "conversion": outcome.savings}
    groups |= {"soak": outcome.soak, "card": outcome.health} | {f"drift/{p.part}": p for p in outcome.drift_parts}
    for prefix, figures in groups.items():
        values |= {f"{prefix}/{name}": value for name, value in figures or ()}
    values["seconds/card_held"] = outcome.card_held_s
    for stage in outcome.stages:
        values[f"seconds/{stage.name}"] = sum(each.seconds for each in outcome.stages if each.name == stage.name)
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
    context["items_used"] = json.dumps({t.identity: t.items_used for t in outcome.tasks[:40] if t.is_partial})
    return _texts(identity | _settings(candidate) | context | {"scores": scores, "kernel_path": outcome.kernel_path})


def serve_command(outcome: Outcome, candidate: Candidate, folder: Path | None, **listening: object) -> str:
    """For a team's own serving. `folder` holds weights that are not on the hub."""
    own = Flags.of(served_model_name=outcome.slot, trust_remote_code=candidate.trust_remote_code, **listening)
    own |= Flags.of(revision=None if folder else candidate.commit)
    flags = outcome.serving_flags | candidate.flags | own
    return shlex.join(["vllm", "serve", str(folder or candidate.model), *flags.argv(None)])


def version_description(outcome: Outcome, candidate: Candidate) -> str:
    facts = f"{as_markdown_text(outcome.title)} on {as_markdown_text(str(candidate.engine))}."
    links = [f"[Its run]({outcome.url})"]
    if previous := outcome.incumbent_version:
        links.append(
            f"[Version {previous}, which it replaced]({ui_address()}/#/models/{outcome.slot}/versions/{previous})"
        )
    parts = [f"{facts} {as_markdown_text(outcome.reason)}", " \u00b7 ".join(links)]
    return "\n\n".join([*parts, as_code(serve_commands(outcome, candidate))])


def serve_commands(outcome: Outcome, candidate: Candidate) -> str:
    """A page would not keep a template as it is, and cannot name weights that have yet to be fetched."""
    whole = candidate.on_hub and "--chat-template" not in candidate.flags
    own = serve_command(outcome, candidate, None) if whole else f"dropgate serve {outcome.slot} --print"
    return "\n".join([shlex.join(["dropgate", "serve", outcome.slot]), "# or, with your own serving:", own])


def _settings(candidate: Candidate) -> dict[str, object]:
    settings = {
        "candidate_id": candidate.id,
        "own_digest": candidate.own_digest,
        "flags": candidate.flags,
        "sampling": candidate.sampling.model_dump_json(),
    }
    return settings | {"conversion": candidate.conversion and candidate.conversion.model_dump_json()}


def _metric_name(task: str) -> str:
    return re.sub(r"[^\w.\-]", "_", task)


def _texts(values: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value not in (None, "")}
