"""The README of an exported conversion. It is for strangers, so it names no path, host or slot of the site's."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

import yaml

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.config.flags import Flags
from dropgate.engine.arithmetic import DESCRIBED
from dropgate.engine.candidate import Candidate
from dropgate.gate.task import TaskResult
from dropgate.gate.wording import show_score
from dropgate.outcome.run import Outcome
from dropgate.reports.markdown import as_code
from dropgate.reports.markdown import as_markdown_text as text

CARRIED_OVER = ("license", "license_name", "license_link", "language", "pipeline_tag")


def model_card(
    outcome: Outcome, checkpoint: Checkpoint, theirs: Mapping[str, object], repo: str | None, terms: Sequence[str]
) -> str:
    """`theirs` is the front matter of the source's model card, and `terms` the files of its licence."""
    candidate = outcome.candidate
    assert candidate and candidate.conversion
    conversion, forms = candidate.conversion, _forms(checkpoint)
    name = candidate.model if candidate.commit else _public(candidate.model)
    front = {key: theirs[key] for key in CARRIED_OVER if key in theirs}
    front |= {"base_model": name, "base_model_relation": "quantized"} if candidate.commit else {}
    front["tags"] = ["vllm", "compressed-tensors", *(form.lower() for form in ("NVFP4", "FP8") if form in forms)]
    at = f"(https://huggingface.co/{name}/tree/{candidate.commit}), at commit {candidate.commit}"
    licence = theirs.get("license_name") or theirs.get("license") or "not stated in the source's model card"
    facts = {
        "Source": f"[{text(name)}]{at}"
        if candidate.commit
        else f"{text(name)}, digest {conversion.source_digest[:12]}",
        "Licence": text(f"the source's: {licence}" + (f" (see {', '.join(terms)})" if terms else "")),
        "Recipe": text(f"{conversion.recipe}, with {conversion.converter}"),
        "Weights": ", ".join(f"{count / forms.total():.1%} in {form}" for form, count in forms.most_common()),
        "Size": outcome.savings
        and f"{outcome.savings.converted_gib:.3g} GiB, from {outcome.savings.source_gib:.3g} GiB",
        "Calibration": text(_calibration(outcome, conversion.calibration)),
    }
    parts = [
        f"---\n{yaml.safe_dump(front, sort_keys=False, allow_unicode=True)}---",
        f"# {text(PurePosixPath(repo or f'{name}-{conversion.recipe}').name)}",
        "\n".join(f"- **{label}:** {fact}" for label, fact in facts.items() if fact),
        "## How it was tested",
        *_tested(outcome, candidate),
        "## Serving",
        as_code(_serve_command(candidate, repo)),
    ]
    return "\n\n".join(parts) + "\n"


def _forms(checkpoint: Checkpoint) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name, tensor in checkpoint.tensors.items():
        if name.endswith("weight_packed"):
            counts["NVFP4"] += 2 * tensor.elements
        elif not name.endswith("_scale"):
            counts["FP8" if tensor.dtype == "F8_E4M3" else tensor.dtype] += tensor.elements
    return counts


def _calibration(outcome: Outcome, name: str | None) -> str:
    told = next((finding.message for finding in outcome.findings if finding.code == "calibration"), name)
    return told.removeprefix("Calibrated on ").replace(name, _public(name)) if told and name else "none needed"


def _public(name: str) -> str:
    return PurePosixPath(name).name if name.startswith("/") else name


def _tested(outcome: Outcome, candidate: Candidate) -> Iterator[str]:
    codes = ", ".join(dict.fromkeys(f.code for f in outcome.findings if f.severity in ("block", "hold")))
    yield (
        f"dropgate's verdict was **{outcome.verdict.value}**{f' ({codes})' if codes else ''}, on the suite "
        f"{text(outcome.suite)}, with {text(str(candidate.engine))} on {text(outcome.gpu)}."
    )
    if path := next((said for known, said in DESCRIBED.items() if known and known == outcome.kernel_path), None):
        yield (
            f"NVFP4 ran on **{path}**. Blackwell GPUs round activations to NVFP4 too, and older GPUs do not, so a "
            "score on one path does not show the other's."
        )
    if outcome.against_source:
        yield "| Task | Items | Source | This | Recovery | 90% interval |\n|---|---|---|---|---|---|\n" + "\n".join(
            f"| {' | '.join(_row(task))} |" for task in outcome.against_source
        )
        yield "Both answered the same items, and the interval is that of the paired difference."
        if any(task.is_partial for task in outcome.against_source):
            yield "The run stopped once its verdict was known, so the scores are partial. The intervals allow for that."
        if any(finding.code == "reference-is-fp8" for finding in outcome.findings):
            yield "The source was too large for the GPU, and was run in FP8."
    else:
        yield "It was not scored against its source."
    if drift := outcome.drift:
        yield (
            f"Over {drift.tokens:,} tokens that it was not calibrated on, its KL from the source is at least "
            f"{drift.kl:.3f} nats a token, with {drift.top1_agreement:.1%} top-1 agreement."
        )


def _row(task: TaskResult) -> list[str]:
    source, recovery = task.baseline_score, task.recovery_percent
    cells = [text(task.name), f"{task.items_used:,} of {task.items:,}"]
    cells += ["" if source is None else show_score(task, source), show_score(task, task.score)]
    if recovery is None or not source or task.interval is None:
        return [*cells, "", ""]
    low, high = (recovered(task, source, difference) for difference in task.interval)
    return [*cells, f"{recovery:.1f}%", f"{low:.1f}% to {high:.1f}%"]


def recovered(task: TaskResult, source: float, difference: float) -> float:
    """The recovery that a difference would mean. That is in points, or for likelihood in per cent of the source's."""
    score = max(source + task.sign * difference / 100 * (source if task.relative else 1), 1e-9)
    return 100 * (score / source if task.sign > 0 else source / score)


def _serve_command(candidate: Candidate, repo: str | None) -> str:
    flags = candidate.flags | Flags.of(trust_remote_code=candidate.trust_remote_code)
    words = ["vllm", "serve", repo or ".", *flags.argv(None)]
    folders = [each.name for each in candidate.companions if each.commit is None]
    return re.sub("|".join(map(re.escape, folders)) or "^$", lambda found: _public(found[0]), shlex.join(words))
