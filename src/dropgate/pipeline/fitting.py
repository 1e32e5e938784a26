"""The fit stage: the first of the slot's fallbacks that fits both production and this bench."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dropgate.checkpoint.config import BadConfigError
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.engine.environment import choose_engine
from dropgate.engine.flags import Flags
from dropgate.engine.log import BootFigures
from dropgate.findings import Finding, Staged, block, hold, note, warn
from dropgate.fit.advice import advice, round_length, shortfall, smallest_changes
from dropgate.fit.plan import Plan, make_plan
from dropgate.fit.releases import Release
from dropgate.fit.setup import Model, Setup
from dropgate.hardware.machine import Machine, described_machine
from dropgate.pipeline.inspection import Inspection
from dropgate.pipeline.job import Brief
from dropgate.values import GIB

DEFAULT_CONTEXT_TOKENS = {False: 8192, True: 32768}
"""For a slot that names none, by whether the model reasons. A model's own limit, if lower, comes first."""
CPU_FLAGS = Flags.of(dtype="float32", enforce_eager=True)
"""Most CPUs have no quick 16-bit arithmetic, and compiling takes longer than a smoke suite."""
CPU_CACHE_GIB = 2
GAP_PERCENT = 5


@dataclass(frozen=True)
class Placed:
    machine: Machine
    setup: Setup
    plan: Plan

    @property
    def possible(self) -> bool:
        return self.plan.answer in ("fits", "marginal")


@dataclass(frozen=True)
class Fitted:
    flags: Flags
    """The candidate's."""
    placement: Flags
    """The bench's."""
    plan: Plan | None


def fit(inspection: Inspection, brief: Brief) -> Staged[Fitted]:
    if (model := inspection.model) is None:
        wanted = Flags.of(max_model_len=brief.slot.needs.context or DEFAULT_CONTEXT_TOKENS[False]) | inspection.flags
        unplanned = warn(
            "rough-estimate", "This family's sizes cannot be read, so there is no plan.", "The boot decides."
        )
        return Staged(_unplanned(wanted, brief.machine), "no plan", (unplanned,))
    production = _production(brief)
    default = min(model.architecture.max_length, DEFAULT_CONTEXT_TOKENS[inspection.sampling.reasons])
    wanted = Flags.of(max_model_len=brief.slot.needs.context or default) | inspection.flags
    machines = [machine for machine in (brief.machine, production) if machine]
    tried = [
        (flags, [_place(model, flags, machine, brief) for machine in machines])
        for flags in _fallbacks(model, wanted, machines, brief)
    ]
    # No boot on the bench can settle a marginal fit on another card, so there a clear fit is worth a fallback.
    flags, placed = min(tried, key=lambda option: _rank(option[1]))
    bench, serving = placed[0], placed[-1]
    findings = list(_judge(bench, serving, flags, brief))
    if flags != wanted and bench.possible and serving.possible:
        taken = Flags(given={name: value for name, value in flags.given.items() if wanted.given.get(name) != value})
        findings.append(note("fallback-taken", f"It does not fit as it is, so the candidate has {taken}."))
    plans = tuple(each.plan for each in placed)
    summary = "; ".join(f"{plan.where}: {plan.answer}, {plan.weights_gib:.1f} GiB of weights" for plan in plans)
    return Staged(_fitted(flags, bench), summary, tuple(dict.fromkeys(findings)), {"fit": plans})


def place(checkpoint: Checkpoint, flags: Flags, brief: Brief) -> Fitted:
    """For a candidate whose flags are settled, such as the incumbent."""
    try:
        model = Model.read(checkpoint.documents, checkpoint.tensors, flags)
    except BadConfigError:
        return _unplanned(flags, brief.machine)
    return _fitted(flags, _place(model, flags, brief.machine, brief))


def with_room_to_score(fitted: Fitted, checkpoint: Checkpoint, brief: Brief, scored_tokens: int) -> Fitted:
    """vLLM reserves nothing for prompt log-probabilities, and works them out for one request's part of a batch at a
    time. Where a suite's texts would overflow the card, the bench runs smaller batches."""
    plan = fitted.plan
    if plan is None or min(scored_tokens, plan.batch_tokens) <= plan.scored_tokens:
        return fitted
    tokens = max(plan.scored_tokens // 128 * 128, 128)
    smaller = Flags.of(max_num_batched_tokens=tokens, max_num_seqs=min(plan.sequences, tokens))
    return place(checkpoint, fitted.flags | fitted.placement.placement() | smaller, brief)


def _unplanned(flags: Flags, machine: Machine) -> Fitted:
    on_cpu = CPU_FLAGS | Flags.of(kv_cache_memory_bytes=CPU_CACHE_GIB * GIB) if machine.card.is_cpu else Flags()
    return Fitted(flags.shaping(), on_cpu | machine.flags | flags.placement(), None)


def gaps(plan: Plan | None, figures: BootFigures) -> Iterator[Finding]:
    for name in ("weights_gib", "available_kv_gib", "kv_tokens") if plan else ():
        predicted, logged = getattr(plan, name), getattr(figures, name)
        # The log rounds GiB to two places.
        if logged and abs(predicted - logged) > max(GAP_PERCENT / 100 * logged, 0.02):
            yield warn(
                "fit-gap",
                f"The plan had {name} at {predicted:,.2f} and vLLM logged {logged:,.2f}.",
                "The plan for production may be off by as much; leave it that margin.",
            )


def _production(brief: Brief) -> Machine | None:
    """The slot's host, or the site's only production host. None when that is this machine, or there is none."""
    serving = [name for name, host in brief.site.hosts.items() if host.role == "production"]
    name = brief.slot.host or (serving[0] if len(serving) == 1 else None)
    return None if name in (None, brief.machine.name) else described_machine(brief.site, str(name))


def _fitted(flags: Flags, bench: Placed) -> Fitted:
    added = bench.setup.flags.without(*flags.shaping().given)
    # vLLM checks that every weight was loaded only for unquantised models, unless it is asked to.
    if bench.setup.model.stored and bench.setup.release.number >= (0, 32):
        added |= Flags.of(model_loader_extra_config='{"enable_weights_track": true}')
    return Fitted(flags.shaping(), added, bench.plan)


def _place(model: Model, flags: Flags, machine: Machine, brief: Brief) -> Placed:
    """On as few of the machine's cards as hold it, unless the flags say how many."""
    engine = brief.engine if machine is brief.machine else choose_engine(brief.slot.engine, on_cpu=False)
    own = machine.flags | flags
    if machine is not brief.machine or machine.role == "production":
        asked = own
    else:  # A slot's layout is meant for production. The bench keeps it only if it has the cards.
        layout = ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size")
        too_many = Setup(model, machine.gpu, machine.card, Release(engine.release), own).cards > machine.cards
        asked = own.without(*layout) if too_many else own
    setup = Setup(model, machine.gpu, machine.card, Release(engine.release), asked, machine.nvlink)
    setups = [_on_cpu(setup) if machine.card.is_cpu else setup]
    if "--tensor-parallel-size" not in asked and setup.cards == 1:
        setups += [setup.with_flags(tensor_parallel_size=count) for count in (2, 4, 8) if count <= machine.cards]
    placed = [Placed(machine, each, make_plan(each).model_copy(update={"host": machine.name})) for each in setups]
    workable = [each for each in placed if each.plan.answer != "impossible"] or placed[:1]
    return next((each for each in placed if each.plan.answer == "fits"), workable[-1])


def _on_cpu(setup: Setup) -> Setup:
    plain = replace(setup, flags=CPU_FLAGS | setup.flags)
    cache_gib = max(CPU_CACHE_GIB, int(make_plan(plain).needed_kv_gib * 1.1) + 1)
    return replace(plain, flags=Flags.of(kv_cache_memory_bytes=cache_gib * GIB) | plain.flags)


def _fallbacks(model: Model, flags: Flags, machines: list[Machine], brief: Brief) -> Iterator[Flags]:
    """Each adds to those before it. A flag that was given by hand is never overridden."""
    yield flags
    for fallback in brief.slot.fallbacks:
        changed = flags | fallback.vllm_args.without(*brief.flags.given)
        if model.stored:
            changed = changed.without("--quantization") | Flags.of(quantization=flags.text("--quantization"))
        if fallback.min_context and "--max-model-len" not in brief.flags:
            longest = min(_place(model, changed, machine, brief).plan.safe_max_model_len for machine in machines)
            length = longest if longest == model.architecture.max_length else round_length(longest)
            changed |= Flags.of(
                max_model_len=min(max(length, fallback.min_context), changed.count("--max-model-len") or 0)
            )
        yield (flags := changed)


def _rank(placed: list[Placed]) -> tuple[bool, bool, bool]:
    bench, serving = placed[0], placed[-1]
    return not serving.possible, not bench.possible, _unsettled(bench, serving)


def _unsettled(bench: Placed, serving: Placed) -> bool:
    """Marginal in production, where the bench's boot would prove nothing."""
    as_tight = (bench.plan.gpu, bench.plan.cards) == (serving.plan.gpu, serving.plan.cards)
    return serving.plan.answer == "marginal" and not as_tight


def _judge(bench: Placed, serving: Placed, flags: Flags, brief: Brief) -> Iterator[Finding]:
    least = min([brief.slot.needs.context or 0, *(f.min_context for f in brief.slot.fallbacks if f.min_context)])
    if serving.plan.max_model_len < least:
        yield block(
            "context-too-short",
            f"The slot needs {least:,} tokens of context; the flags give {serving.plan.max_model_len:,}.",
        )
    yield from serving.plan.findings
    if serving.setup.cards > serving.machine.cards:
        yield block(
            "impossible-layout",
            f"The flags need {serving.setup.cards} cards; {serving.machine.name} has {serving.machine.cards}.",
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
    on_one_card = [change for change in smallest_changes(bench.setup) if "parallel" not in change.flags]
    fix = f"Triage it on {serving.machine.name}. {advice(on_one_card)}"
    if serving.plan.cards > bench.machine.cards:
        message = (
            f"It needs production's {serving.plan.where}; cards in separate bench boxes are not one machine. {why}"
        )
        return hold("needs-production-cards", message, fix.strip(), halts=True)
    return hold(
        "bench-too-small",
        f"It fits production ({serving.plan.where}) but not this bench. {why}",
        fix.strip(),
        halts=True,
    )


def _margin(plan: Plan) -> str:
    return f"On {plan.where} it has {plan.spare_gib:+.1f} GiB to spare, and the plan may be {plan.error_gib:.1f} off."
