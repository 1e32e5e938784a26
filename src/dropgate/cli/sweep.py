"""`dropgate sweep`, `export`, and `gc` for what they leave."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from dropgate.cli.options import AsJson, Here, RunId, SlotName, Verbose
from dropgate.cli.terminal import command, plain
from dropgate.cli.views import table
from dropgate.config.units import parse_count
from dropgate.errors import InputError
from dropgate.findings import Verdict
from dropgate.runtime.values import GIB


def sweep(
    models: Annotated[
        list[str] | None, typer.Argument(help="Default: sweep.models, or every slot's incumbent.")
    ] = None,
    recipe: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: sweep.recipes in the site file.")
    ] = None,
    slot: SlotName = None,
    here: Here = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    search: Annotated[
        bool | None, typer.Option(help="Screen many sizes by drift, and spend the suite only on the promising ones.")
    ] = None,
    budget: Annotated[str | None, typer.Option(help="The time that a search may take. By default 8h.")] = None,
) -> None:
    """Convert models with several recipes, triage each result, and recommend the smallest that passes."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.checkpoint.source import parse_model_ref
        from dropgate.config.site import load_site
        from dropgate.orchestration.starting import start_flow
        from dropgate.outcome.sweep import SweepOutcome
        from dropgate.pipeline.sweep.search import search_hours

        search_hours(load_site().sweep, search, budget)  # Refused here, before Prefect is started.
        folders = [parse_model_ref(model).is_folder for model in models or ()]
        terminal.stage_began("starting Prefect")
        parameters: dict[str, object] = {"models": models, "recipes": recipe, "slot": slot}
        parameters |= {name: value for name, value in (("search", search), ("budget", budget)) if value is not None}
        outcome = SweepOutcome.model_validate(
            start_flow(load_site(), "sweep", SweepOutcome, parameters, here=here or any(folders), detach=False)
        )
        from dropgate.pipeline.sweep.report import recommendations

        rows = [
            (
                r.model,
                r.recipe,
                r.label,
                "" if r.size_gib is None else f"{r.size_gib:.3g}",
                "" if r.kl is None else f"{r.kl:.3f}",
                "" if r.recovery_percent is None else f"{r.recovery_percent:.0f}%" + " (partial)" * r.partial,
                "" if r.top1_agreement is None else f"{r.top1_agreement:.0%}",
                ("Done earlier. " if r.skipped else "") + r.reason,
            )
            for r in outcome.results
        ]
        listing = table(("model", "recipe", "verdict", "GiB", "KL", "recovery", "top-1", "why"), rows)
        ending = plain("\n".join(["", *recommendations(outcome.results), f"MLflow: {outcome.url}"]))
        shown = (listing, ending) if rows else (plain("Nothing to sweep: no model was named, and no slot has one."),)
        broken = any(result.verdict is Verdict.ERROR for result in outcome.results)
        terminal.answer(outcome.model_dump(mode="json"), *shown, code=Verdict.ERROR.exit_code if broken else 0)


def export(
    run: RunId,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    repo: Annotated[str | None, typer.Option(help="Where it will be uploaded, for the model card: org/name.")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Write a run's converted checkpoint with a model card, ready for `hf upload`."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.export.folder import export_run
        from dropgate.registry.store import Registry

        outcome = export_run(Registry(), run, folder, repo)
        upload = shlex.join(["hf", "upload", repo or "ORG/NAME", str(folder)])
        data = {"path": str(folder.absolute()), "run_id": outcome.run_id, "verdict": outcome.verdict.value}
        said = f"{outcome.title} is in {folder}. Its model card says {outcome.verdict.value}.\nNext: {upload}"
        terminal.answer(data | {"upload": upload}, plain(said))


def gc(
    budget: Annotated[str, typer.Option(help="The most disk for weights, such as 500G.")] = "500G",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be deleted, and delete nothing.")] = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
    keep: Annotated[int, typer.Option(min=1, help="How many versions before each incumbent keep their weights.")] = 3,
) -> None:
    """Free old conversions, downloads and published weights, but never those of a slot's last few versions."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        try:
            budget_bytes = parse_count(budget.removesuffix("iB").removesuffix("B"))
        except ValueError:
            budget_bytes = 1
        if 0 < budget_bytes < 1000:  # A bare 500 would be bytes, and free everything.
            raise InputError(f"--budget {budget} is not a size.", "Write it as 500G, 800M or 0.")
        from dropgate.registry.store import Registry
        from dropgate.storage.gc import collect

        holdings = collect(Registry(), budget_bytes, dry_run=dry_run, keep=keep)
        freed, kept = (sum(h.size_bytes for h in holdings if h.freed == wanted) for wanted in (True, False))
        gone = "would go" if dry_run else "freed"
        rows = [
            (h.kind, h.name, f"{h.size_bytes / GIB:.2f}", gone if h.freed else "needed" if h.needed else "kept")
            for h in holdings
        ]
        data = {
            "holdings": [holding.model_dump() for holding in holdings],
            "freed_bytes": freed,
            "kept_bytes": sum(h.size_bytes for h in holdings if h.kind in ("conversion", "download") and not h.freed),
            "kept_in_all_bytes": kept,
        }
        listing = (table(("kind", "what", "GiB", ""), rows), plain("")) if rows else ()
        terminal.answer(data, *listing, plain(f"{freed / GIB:.2f} GiB {gone}, {kept / GIB:.2f} GiB kept."))
