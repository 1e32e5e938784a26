"""Verdicts, findings and task results, drawn for the terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from dropgate.cli.terminal import plain
from dropgate.config.tracking import has_own_server
from dropgate.findings import Finding, worst_first
from dropgate.runtime.progress import duration

if TYPE_CHECKING:
    from dropgate.gate.overall import Overall
    from dropgate.gate.task import TaskResult
    from dropgate.outcome.run import Outcome
    from dropgate.pipeline.dry_run import Cost

COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow", "error": "magenta"}
COLOURS |= {"block": "red", "hold": "yellow", "warn": "yellow", "note": "dim"}
COLOURS |= {"waiting": "bold yellow", "in production": "bold green", "running": "cyan", "ended": "dim"}


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    drawn = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        drawn.add_column(heading, overflow="fold")
    for row in rows:
        drawn.add_row(*(plain(cell, COLOURS.get(str(cell), "")) for cell in row))
    return drawn


def verdict_line(verdict: str, reason: str) -> Text:
    return plain(f"\n{verdict.upper()}", f"bold {COLOURS[verdict]}") + plain("  ") + plain(reason)


def findings_view(findings: Iterable[Finding]) -> Iterator[RenderableType]:
    for finding in worst_first(findings):
        yield Text.assemble(
            plain(f"\n{finding.severity} {finding.code}: ", COLOURS[finding.severity]), plain(finding.message)
        )
        if finding.evidence:
            yield plain("\n".join(f"  | {line}" for line in finding.evidence.split("\n")), "dim")
        if finding.waived:
            yield plain(f"  waived: {finding.waived}")
        elif finding.fix:
            yield plain(f"  fix: {finding.fix}")


def tasks_view(tasks: Sequence["TaskResult"], overall: "Overall | None" = None) -> Iterator[RenderableType]:
    from dropgate.gate import wording
    from dropgate.gate.wording import show_difference, show_score, show_unparsed

    def cells(task: "TaskResult") -> dict[str, object]:
        compared = task.baseline_score is not None
        return {
            "task": task.name + ("" if task.blocking else " (advisory)"),
            "score": wording.show_own_score(task),
            "floor": "" if task.floor is None else show_score(task, task.floor),
            "baseline": "" if task.baseline_score is None else show_score(task, task.baseline_score),
            "difference (interval)": show_difference(task),
            "margin": f"{task.margin:g}" if compared and task.margin_given else "",
            "limit": wording.show_limit(task.limit),
            "unparsed": show_unparsed(task),
            "recovery": "" if task.recovery_percent is None else f"{task.recovery_percent:.0f}%",
            "lost/won": f"{task.lost}/{task.gained}" if compared else "",
            "items": f"{task.items_used:,}/{task.items:,}",
            "verdict": task.verdict.value,
        }

    rows = [cells(task) for task in tasks]
    if rows:
        used = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        yield ""
        yield table(used, ([row[heading] for heading in used] for row in rows))
        yield from map(plain, filter(None, (wording.show_overall(overall), wording.partial_notice(tasks))))
    for task in (task for task in tasks if task.slices):
        compared = task.baseline_score is not None
        scores = [(each, (each.score, each.baseline_score)) for each in task.slices]
        yield ""
        yield table(
            (f"{task.name}, by slice", "items", "score", *["baseline"] * compared),
            (
                (f"{s.name}: {s.value}", s.items, *(show_score(task, v) for v in both if v is not None))
                for s, both in scores
            ),
        )


def outcome_view(outcome: "Outcome") -> list[RenderableType]:
    shown = [
        *tasks_view(outcome.tasks, outcome.overall),
        *_conversion_view(outcome),
        *_rehearsal_view(outcome),
        *(plain(f"\n{line}") for line in outcome.settings_lines),
        *findings_view(outcome.findings),
    ]
    shown.append(verdict_line(outcome.verdict, outcome.reason))
    if outcome.next_step:
        shown.append(plain(f"Next: {outcome.next_step}"))
    return [*shown, *link_view(outcome.url)]


def cost_view(cost: "Cost") -> Iterator[RenderableType]:
    if cost.tasks:
        rows = [
            (t.name, f"{t.items:,}", f"{t.requests:,}", f"{t.prompt_tokens:,}", t.detectable_drop or "")
            for t in cost.tasks
        ]
        yield table(("task", "items", "requests", "prompt tokens", "detectable drop"), rows)
        first = f", and up to {cost.baseline_items:,} for the incumbent" if cost.baseline_items else ""
        yield plain(f"\nItems     {cost.items:,} of {cost.suite}{first}\nDownload  {cost.download_gib:.2f} GiB")
        if cost.tolerance and cost.flips is not None:
            least = "none" if cost.provable_tolerance == 100 else f"{cost.provable_tolerance:g}"
            can_prove = f"the suite can prove {least} when {cost.flips:.0%} of the items flip"
            yield plain(f"Tolerance {cost.tolerance:g} points; {can_prove}")
        if cost.hours is None:
            yield plain(f"Time      unknown until one triage has run on {cost.gpu}")
        else:
            yield plain(f"Time      about {duration(3600 * cost.hours)} of {cost.gpu} at most, by run {cost.paced_by}")
    else:
        yield plain("There is no estimate, because a check would end the triage first:")
    yield from findings_view(cost.findings)


def link_view(url: str | None) -> Iterator[Text]:
    if url:
        yield plain(f"MLflow: {url}" + ("" if has_own_server() else " (after `dropgate ui`)"))


def _rehearsal_view(outcome: "Outcome") -> Iterator[RenderableType]:
    if parts := outcome.drift_parts:
        rows = [
            (
                p.part,
                p.tokens,
                f"{p.top1_agreement:.1%}",
                *(f"{v:.4f}" for v in (p.likelihood_lost, p.kl, p.noise_kl, p.threshold_kl)),
            )
            for p in parts
        ]
        yield table(("drift over", "tokens", "top-1", "nats lost", "KL", "noise", "threshold"), rows)
        limit = min(part.threshold_kl for part in parts)
        for each in (each for each in outcome.diverged if each.kl > limit):
            yield plain(
                f"  KL {each.kl:.3f} ({each.part}) after {each.after[-60:]!r}: {each.was!r}, now {each.now!r}", "dim"
            )


def _conversion_view(outcome: "Outcome") -> Iterator[RenderableType]:
    if outcome.against_source:
        yield plain("\nAgainst its source:")
        yield from list(tasks_view(outcome.against_source, outcome.overall_against_source))[1:]
    if savings := outcome.savings:
        room = (
            f"; {savings.kv_room_gained_gib:.1f} GiB more a GPU for KV cache"
            if (savings.kv_room_gained_gib or 0) > 0.05
            else ""
        )
        yield plain(f"\nWeights: {savings.source_gib:.2f} GiB became {savings.converted_gib:.2f} GiB{room}.")
    if drift := outcome.drift:
        agreement = f"top-1 agreement {drift.top1_agreement:.1%}, KL {drift.kl:.3f}"
        yield plain(f"Drift over {drift.tokens:,} tokens: {agreement}, {drift.likelihood_lost:.3f} nats a token lost.")
