"""`dropgate fit` and `dropgate size`."""

import difflib
from typing import TYPE_CHECKING, Annotated

import typer

from dropgate.cli.memory_view import plan_view
from dropgate.cli.options import AsJson, Model, Verbose
from dropgate.cli.terminal import command, plain
from dropgate.cli.views import findings_view, table
from dropgate.errors import InputError

if TYPE_CHECKING:
    from dropgate.checkpoint.metadata import Checkpoint
    from dropgate.config.site import Site
    from dropgate.fit.setup import Setup

TAKES_VLLM_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}
Version = Annotated[str | None, typer.Option("--vllm-version", help="Default: the version installed on GPU hosts.")]


def fit(
    context: typer.Context,
    model: Model,
    gpu: Annotated[str | None, typer.Option(help="An id or a name, such as h100-nvl. By default, this host's.")] = None,
    vllm_version: Version = None,
    quantize: Annotated[str | None, typer.Option(help="Plan for the model after conversion: nvfp4 or fp8.")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
    exact: Annotated[bool, typer.Option("--exact", help="Ask vLLM itself, in a dry boot that needs no GPU.")] = False,
) -> None:
    """Plan a model's memory on a GPU, as vLLM would. vLLM's own flags may follow MODEL."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dataclasses import replace

        from dropgate.config.schemes import TARGET_FORMATS
        from dropgate.config.site import load_site
        from dropgate.fit.advice import smallest_changes
        from dropgate.fit.plan import make_plan
        from dropgate.fit.weights import unmeasured

        if quantize not in (None, *TARGET_FORMATS):
            raise InputError(f"--quantize {quantize} is not known.", f"Use {' or '.join(TARGET_FORMATS)}.")
        site = load_site()
        as_stored, checkpoint = _setup(site, model, gpu or _own_gpu(site), vllm_version, context.args, exact=exact)
        setup = replace(as_stored, convert=quantize)
        if quantize and as_stored.model.stored:
            from dropgate.pipeline.planning import to_become

            setup = to_become(as_stored, checkpoint, quantize)
        if exact:
            from dropgate.pipeline.planning import plan_exactly

            setup, plan = plan_exactly(setup, checkpoint, site, vllm_version)
        else:
            plan = make_plan(setup)
        changes = [] if plan.answer == "fits" else smallest_changes(setup)
        data = plan.model_dump(mode="json") | {"changes": [change.model_dump() for change in changes]}
        shown = [*plan_view(plan, changes), *findings_view(plan.findings)]
        if quantize:
            data["fits_unconverted"] = make_plan(replace(unmeasured(setup), model=as_stored.model, convert=None)).fits
            if plan.fits and not data["fits_unconverted"]:
                shown.append(plain(f"\nIt fits only after the conversion to {quantize}."))
        terminal.answer(data, *shown, code=0 if plan.fits else 1)


def size(
    context: typer.Context,
    model: Model,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests at once, each of the full length.")] = 1,
    headroom: Annotated[str, typer.Option(help="Spare KV cache, as a share of the load.")] = "20%",
    vllm_version: Version = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """List the GPUs, counts and precisions that hold a load. Give its length with --max-model-len N."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.site import load_site
        from dropgate.fit.obstacles import obstacles
        from dropgate.fit.sizing import options

        site = load_site()
        catalogue = site.catalogue()
        setup, _ = _setup(site, model, "b200", vllm_version, context.args)
        prices = {catalogue.find(gpu): price for gpu, price in site.prices_per_hour.items()}
        found = options(setup, catalogue.gpus, prices, concurrency, _share(headroom))
        findings = [finding for finding in obstacles(setup) if finding.code in ("context-too-short", "rough-estimate")]
        rows = [
            (
                f"{o.count} x {o.gpu}",
                o.precision,
                f"{o.memory_gib:.0f}",
                f"{o.max_concurrency:.1f}",
                o.link,
                "FP8 FP4" if o.native_fp4 else "FP8" if o.native_fp8 else "neither",
                *(f"{value:,.0f}" if value else "" for value in (o.bandwidth_gb_s, o.power_w)),
                *([] if not prices else ["" if o.cost_per_hour is None else f"{o.cost_per_hour:.2f}"]),
            )
            for o in found
        ]
        headings = ["GPUs", "weights", "GiB", "requests", "link", "native", "GB/s a GPU", "watts", "an hour"]
        load = f"{concurrency:,} request(s) of {setup.length:,} tokens with {_share(headroom):.0%} headroom"
        title = plain(f"These hold {load}:\n" if found else f"No GPU in the catalogue holds {load}.")
        listing = [table(headings if prices else headings[:-1], rows)] if found else []
        data = {"options": [o.model_dump() for o in found], "findings": [f.model_dump(mode="json") for f in findings]}
        terminal.answer(data, title, *listing, *findings_view(findings), code=0 if found else 1)


def _share(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = -1
    if not 0 <= value <= 1000:
        raise InputError(f"--headroom {text} is not a share.", "Write it as 20% or 0.2.")
    return value / 100 if text.endswith("%") or value > 1 else value


def _own_gpu(site: "Site") -> str:
    from dropgate.hardware.machine import this_machine

    machine = this_machine(site)
    if machine.spec.is_cpu:
        raise InputError("This machine has no GPU to plan for.", f"Pass --gpu: {', '.join(site.catalogue().gpus)}.")
    return machine.gpu


def _setup(
    site: "Site", model: str, gpu: str, version: str | None, arguments: list[str], *, exact: bool = False
) -> tuple["Setup", "Checkpoint"]:
    from dropgate.checkpoint.companions import read_companions
    from dropgate.checkpoint.config import BadConfigError
    from dropgate.checkpoint.metadata import read_checkpoint, resolve
    from dropgate.checkpoint.source import parse_model_ref
    from dropgate.config.flags import Flags
    from dropgate.engine.install.environment import DEFAULT_VERSION, release_of
    from dropgate.fit.releases import Release
    from dropgate.fit.setup import MODELLED_FLAGS, Model, Setup

    if model.startswith("-"):
        raise InputError(f"{model} stands where MODEL should.", "Name the model before any of vLLM's flags.")
    flags = Flags.parse([word for word in arguments if word != "--trust-remote-code"])
    for name in flags.given:  # Most flags do not bear on memory, but a misspelt one that does must not be ignored.
        spelt = name.replace("--no-", "--", 1).partition(".")[0]
        if spelt not in MODELLED_FLAGS and (close := difflib.get_close_matches(spelt, MODELLED_FLAGS, 1, 0.86)):
            raise InputError(f"{name} is not a flag of vLLM's.", f"Did you mean {close[0]}?")
    gpu = site.catalogue().find(gpu)
    release = Release(release_of(version or DEFAULT_VERSION["vllm"]))
    checkpoint = read_checkpoint(resolve(parse_model_ref(model)), tokenizer=exact)
    if not checkpoint.config:
        raise InputError(
            f"{model}: config.json cannot be read: {checkpoint.unreadable.get('config.json', 'there is none')}."
        )
    try:
        # Half a download would give half the weights.
        read = Model.read(checkpoint.documents, checkpoint.tensors if checkpoint.whole else {}, flags)
    except BadConfigError as error:
        if not exact:
            fix = "If it is one, --exact asks vLLM itself."
            raise InputError(f"{model}: config.json does not describe a language model: {error}.", fix) from None
        read = Model.typical()
    return Setup(
        read.beside(read_companions(flags).values()), gpu, site.catalogue().gpus[gpu], release, flags
    ), checkpoint
