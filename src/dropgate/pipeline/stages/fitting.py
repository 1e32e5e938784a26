"""The stages fit and dry_boot: the first of the slot's fallbacks that fits both production and this bench."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from dropgate.config.flags import Flags
from dropgate.config.schemes import NVFP4
from dropgate.conversion.obstacles import is_convertible, obstacles
from dropgate.conversion.recipe import Recipe
from dropgate.engine.arithmetic import flags_to_match
from dropgate.engine.dry_boot import Question
from dropgate.errors import InputError
from dropgate.findings import Finding, Staged, Verdict, block, hold, note, verdict_of, warn
from dropgate.fit.advice import advice, round_length, shortfall, smallest_changes
from dropgate.fit.layers import Experts
from dropgate.fit.plan import Plan
from dropgate.fit.setup import Model
from dropgate.outcome.parts import Plans
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.stages.inspection import Inspection
from dropgate.pipeline.stages.placement import Placed, place

DEFAULT_CONTEXT_TOKENS = {False: 8192, True: 32768}
"""For a slot that names none, by whether the model reasons. A model's own limit, if lower, comes first."""


@dataclass(frozen=True)
class Fitted:
    flags: Flags
    """Those asked for, with the fallbacks taken."""
    recipe: Recipe | None = None
    """The conversion to make."""
    plans: tuple[Plan, ...] = ()
    """The bench's, then production's if that is another host."""


def fit(inspection: Inspection, settings: Settings) -> Staged[Fitted]:
    """By the instant estimate, which judges nothing where a dry boot follows."""
    estimated = choose(inspection, replace(settings, exact=False))
    return replace(estimated, findings=()) if settings.dry_boots else estimated


def dry_boot(inspection: Inspection, settings: Settings) -> Staged[Fitted]:
    """The same choice, on vLLM's own answers for the bench's GPU and for production's."""
    chosen = choose(inspection, settings)
    kernels = [f"{plan.gpu} takes {plan.attention_backend}" for plan in chosen.value.plans if plan.attention_backend]
    return replace(chosen, summary="; ".join([chosen.summary, *kernels]))


def choose(inspection: Inspection, settings: Settings) -> Staged[Fitted]:
    """A slot that names no context keeps its incumbent's, if the candidate can serve that much."""
    usual, limit = DEFAULT_CONTEXT_TOKENS[inspection.sampling.reasons], inspection.model or Model.typical()
    usual, kept = (min(limit.architecture.max_length, each) for each in (usual, settings.incumbents_context))
    if kept > usual and not (settings.slot.needs.context or "--max-model-len" in inspection.flags):
        chosen = _choose(inspection, settings, kept)
        if chosen.value.plans and verdict_of(chosen.findings) is Verdict.PASS:
            return chosen
    return _choose(inspection, settings, usual)


def _choose(inspection: Inspection, settings: Settings, default: int) -> Staged[Fitted]:
    recipes, context = _recipes(inspection, settings), settings.slot.needs.context
    model = inspection.model or Model.typical()
    wanted = Flags.of(max_model_len=context or default) | inspection.flags
    if (first := recipes[0]) and (unfit := _obstacles(inspection, first, 1)):
        return Staged(Fitted(wanted, first), "it cannot be converted", unfit)
    tried = []
    for option in _options(inspection, model, settings, recipes, wanted):
        tried.append(option)
        if not any(_rank(option[1])) or option[1][-1].refused:
            break
    # No boot on the bench can settle a marginal fit on another GPU, so there a clear fit is worth a fallback.
    fitted, placed = min(tried, key=lambda option: _rank(option[1]))
    if inspection.model is None and not any(each.setup.measured or each.refused for each in placed):
        wanted = Flags.of(max_model_len=context or DEFAULT_CONTEXT_TOKENS[False]) | inspection.flags
        message = "This family's sizes cannot be read, so there is no plan."
        return Staged(Fitted(wanted, recipes[0]), "no plan", (warn("rough-estimate", message, "The boot decides."),))
    bench, serving = placed[0], placed[-1]
    findings = list(_judge(bench, serving, settings))
    if fitted.flags != wanted and bench.possible and serving.possible:
        taken = Flags(
            given={name: value for name, value in fitted.flags.given.items() if wanted.given.get(name) != value}
        )
        findings.append(note("fallback-taken", f"It does not fit as it is, so the candidate has {taken}."))
    if recipe := fitted.recipe:
        findings += _obstacles(inspection, recipe, serving.setup.tensor_parallel)
        as_it_is = place(model, fitted.flags, serving.machine, settings, question=inspection.question())
        if serving.possible and not as_it_is.possible:
            findings.append(note("fits-converted", f"It fits {serving.plan.where} only after the conversion."))
    fitted = replace(fitted, flags=_matching(model, settings, fitted.recipe) | fitted.flags)
    if (host := settings.site.host_of(settings.slot)) not in (None, serving.machine.name):
        findings.append(warn("production-unplanned", f"The site gives {host} no gpu, so it was not planned for."))
    plans = tuple(each.plan for each in placed)
    summary = "; ".join(f"{p.where}: {p.answer}, {p.weights_gib:.1f} GiB of {p.precision} weights" for p in plans)
    planned = Plans(fit=plans, serving_flags=serving.setup.flags.without(*fitted.flags.shaping().given))
    return Staged(replace(fitted, plans=plans), summary, tuple(dict.fromkeys(findings)), (planned,))


def _obstacles(inspection: Inspection, recipe: Recipe, gpus: int) -> tuple[Finding, ...]:
    return tuple(obstacles(inspection.checkpoint, recipe, inspection.ignored_by(recipe), gpus))


def _recipes(inspection: Inspection, settings: Settings) -> list[Recipe | None]:
    """In order of preference; None is the checkpoint as it is."""
    recipe, stored = settings.recipe, inspection.model.stored if inspection.model else None
    if recipe and is_convertible(inspection.checkpoint, recipe):
        return [None, recipe] if settings.quantize == "auto" else [recipe]
    already_so = recipe and stored and stored.format is recipe.format and settings.quantize == settings.slot.quantize
    if recipe is None or settings.quantize == "auto" or already_so:
        return [None]
    raise InputError(
        f"{inspection.checkpoint.source.name} is already quantised{f' ({stored.name})' if stored else ''}.",
        "Convert the unquantised original, or an FP8 release to NVFP4, or pass --quantize none.",
    )


def _options(
    inspection: Inspection, model: Model, settings: Settings, recipes: list[Recipe | None], wanted: Flags
) -> Iterator[tuple[Fitted, list[Placed]]]:
    """In order of preference, and only as far as they are asked for, since each may cost dry boots."""
    for recipe in recipes:
        question = inspection.question(recipe)
        after = model.converted(question.checkpoint) if recipe else model
        on_both = partial(_on_bench_and_production, after, settings, recipe, question)
        for flags in _fallbacks(wanted, on_both, settings, bool(recipe or model.stored)):
            yield Fitted(flags, recipe), on_both(flags)


def _on_bench_and_production(
    model: Model, settings: Settings, recipe: Recipe | None, question: Question, flags: Flags
) -> list[Placed]:
    machines = (
        [settings.machine] if settings.production is settings.machine else [settings.machine, settings.production]
    )
    flags = _matching(model, settings, recipe) | flags
    return [
        place(model, flags, machine, settings, recipe.format.name if recipe else None, question) for machine in machines
    ]


def _matching(model: Model, settings: Settings, recipe: Recipe | None) -> Flags:
    if (precision := recipe or model.stored) is None or precision.format is not NVFP4:
        return Flags()
    return flags_to_match(settings.machine, settings.production, experts=bool(model.architecture.parts(Experts)))


def _fallbacks(
    flags: Flags, on_both: Callable[[Flags], list[Placed]], settings: Settings, quantised: bool
) -> Iterator[Flags]:
    """Each adds to those before it. A flag that was given by hand is never overridden."""
    yield flags
    for fallback in settings.slot.fallbacks:
        flags |= fallback.vllm_args.without(*settings.flags.given, *["--quantization"] * quantised)
        if fallback.min_context and "--max-model-len" not in settings.flags:
            placed = on_both(flags)
            longest = min(each.plan.safe_max_model_len for each in placed)
            length = longest if longest == placed[0].setup.max_length else round_length(longest)
            flags |= Flags.of(max_model_len=min(max(length, fallback.min_context), placed[0].setup.length))
        yield flags


def _rank(placed: list[Placed]) -> tuple[bool, bool, bool]:
    bench, serving = placed[0], placed[-1]
    return not serving.possible, not bench.possible, _unsettled(bench, serving)


def _unsettled(bench: Placed, serving: Placed) -> bool:
    """Marginal in production, where the bench's boot would prove nothing."""
    as_tight = (bench.plan.gpu, bench.plan.cards) == (serving.plan.gpu, serving.plan.cards)
    return serving.plan.answer == "marginal" and not as_tight


def _judge(bench: Placed, serving: Placed, settings: Settings) -> Iterator[Finding]:
    least = min([settings.slot.needs.context or 0, *(f.min_context for f in settings.slot.fallbacks if f.min_context)])
    if serving.plan.max_model_len < least:
        yield block(
            "context-too-short",
            f"The slot needs {least:,} tokens of context; the flags give {serving.plan.max_model_len:,}.",
        )
    yield from serving.plan.findings
    # That vLLM cannot load it holds for any GPU, and a dry boot that stopped short should be known of.
    yield from (f for f in bench.plan.findings if f.code == "dry-boot-incomplete")
    if not serving.refused:
        yield from (f for f in bench.plan.findings if f.code == "dry-boot-refused" and f.severity == "block")
    if serving.setup.cards > serving.machine.cards:
        yield block(
            "impossible-layout",
            f"The flags need {serving.setup.cards} GPUs; {serving.machine.name} has {serving.machine.cards}.",
        )
    if serving.plan.answer == "does-not-fit":
        elsewhere = f" It would fit the bench ({bench.plan.where})." if bench.possible else ""
        yield block("does-not-fit", shortfall(serving.plan) + elsewhere, advice(smallest_changes(serving.setup)))
    elif serving.possible and not bench.possible:
        yield _not_on_this_bench(bench, serving)
    elif bench.plan.answer == "marginal":
        yield warn("marginal-fit", f"{_margin(bench.plan)} The boot will decide.")
    if _unsettled(bench, serving):
        yield hold(
            "marginal-in-production",
            f"{_margin(serving.plan)} A boot on {bench.plan.where} cannot settle that.",
            advice(smallest_changes(serving.setup)) or f"Triage it on {serving.machine.name}.",
        )


def _not_on_this_bench(bench: Placed, serving: Placed) -> Finding:
    why = next((finding.message for finding in bench.plan.findings if finding.ends_run), shortfall(bench.plan))
    if any(finding.code == "card-unsupported" for finding in bench.plan.findings):
        fix = f"Production's {serving.plan.gpu} can: triage it on {serving.machine.name}."
        return hold("card-unsupported", why, fix, halts=True)
    on_as_many_gpus = [change for change in smallest_changes(bench.setup) if change.gpus == bench.setup.cards]
    fix = f"Triage it on {serving.machine.name}. {advice(on_as_many_gpus)}"
    if serving.plan.cards > bench.machine.cards:
        message = f"It needs production's {serving.plan.where}; GPUs in separate bench boxes are not one machine. {why}"
        return hold("needs-production-cards", message, fix.strip(), halts=True)
    return hold(
        "bench-too-small",
        f"It fits production ({serving.plan.where}) but not this bench. {why}",
        fix.strip(),
        halts=True,
    )


def _margin(plan: Plan) -> str:
    return f"On {plan.where} it has {plan.spare_gib:+.1f} GiB to spare, and the plan may be {plan.error_gib:.1f} off."
