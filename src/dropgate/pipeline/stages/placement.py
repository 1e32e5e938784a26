"""Putting a model on one machine: how many GPUs, with which placement flags, and the plan that results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dropgate.checkpoint.companions import Companions, read_companions
from dropgate.checkpoint.config import BadConfigError
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.checkpoint.pull import pull
from dropgate.checkpoint.scan import scan
from dropgate.config.flags import Flags
from dropgate.engine.arithmetic import KernelPath, expected_path, path_of, rounds_activations
from dropgate.engine.candidate import Candidate
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.dry_boot import Answer, Question
from dropgate.engine.server.process import Launch
from dropgate.errors import InputError
from dropgate.evaluation.dataset.workload import Workload
from dropgate.findings import Finding, hold, warn
from dropgate.fit.plan import Plan, make_plan
from dropgate.fit.releases import Release
from dropgate.fit.setup import Model, Setup
from dropgate.hardware.machine import Machine
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.stages.exact import exact_plan
from dropgate.runtime.values import GIB

CPU_FLAGS = Flags.of(dtype="float32", enforce_eager=True)
"""Most CPUs have no quick 16-bit arithmetic, and compiling takes longer than a smoke suite."""
CPU_CACHE_GIB = 2
LAYOUT = ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size")
GAP_PERCENT = 5
HOPELESS = 2
"""Times a GPU's memory."""


@dataclass(frozen=True)
class Placed:
    machine: Machine
    setup: Setup
    plan: Plan
    answer: Answer | None = None

    @property
    def refused(self) -> bool:
        """For a reason that more GPUs would not mend."""
        return any(
            f.code in ("card-unsupported", "dry-boot-refused") and f.severity == "block" for f in self.plan.findings
        )

    @property
    def possible(self) -> bool:
        return self.plan.answer in ("fits", "marginal")


def place(
    model: Model,
    flags: Flags,
    machine: Machine,
    settings: Settings,
    convert: str | None = None,
    question: Question | None = None,
) -> Placed:
    """On as few of the machine's GPUs as hold it, unless the flags say how many. The plan is exact where the
    settings want that and there is a `question` to put to a dry boot."""
    engine = settings.engine_on(machine)
    model = model.beside(question.companions.values()) if question else model
    setup = Setup(
        model, machine.gpu, machine.spec, Release(engine.release), machine.flags | flags, machine.nvlink, convert
    )
    if setup.cards > machine.cards and machine.name != settings.production.name:
        setup = replace(setup, flags=setup.flags.without(*LAYOUT))  # That layout is meant for production.
    # The utilisation is always given: left unset, later releases take the whole GPU, and the plan would not hold.
    setups = [_on_cpu(setup) if machine.spec.is_cpu else setup.with_flags(gpu_memory_utilization=setup.utilization)]
    if "--tensor-parallel-size" not in setup.flags and setup.cards == 1:
        setups += [setups[0].with_flags(tensor_parallel_size=count) for count in (2, 4, 8) if count <= machine.cards]
    placed: list[Placed] = []
    for each in setups:
        plan, answer = make_plan(each), None
        if question and settings.exact and not machine.spec.is_cpu and not _hopeless(each, plan):
            each, plan, answer = exact_plan(each, question, engine)
        placed.append(_with_state_for_all(Placed(machine, each, plan, answer), settings))
        if placed[-1].plan.answer == "fits" or placed[-1].refused:
            return placed[-1]
    return ([each for each in placed if each.plan.answer != "impossible"] or placed[:1])[-1]


def _hopeless(setup: Setup, plan: Plan) -> bool:
    """The headers alone show it to be far too large, so vLLM need not be asked."""
    as_stored = setup.model.from_headers and not (setup.flags.text("--quantization") and setup.precision is None)
    return as_stored and plan.weights_gib > HOPELESS * plan.total_gib


def _with_state_for_all(placed: Placed, settings: Settings) -> Placed:
    """A hybrid model starts only with a block of state for each sequence. Production's own number is left alone."""
    setup, plan, most = placed.setup, placed.plan, placed.plan.most_sequences
    given = "--max-num-seqs" in setup.flags and placed.machine.name == settings.production.name
    changes: dict[str, object] = {"host": placed.machine.name}
    if most and plan.sequences > most and placed.possible and not given:
        # The plan stays that for more sequences, which has less room.
        setup = setup.with_flags(max_num_seqs=most // 8 * 8 or most)
        findings = tuple(finding for finding in plan.findings if finding.code != "too-many-sequences")
        changes |= {"sequences": setup.sequences, "findings": findings}
    return replace(placed, setup=setup, plan=plan.model_copy(update=changes))


def place_candidate(
    candidate: Candidate, checkpoint: Checkpoint, machine: Machine, settings: Settings, placement: Flags
) -> Placed | None:
    """None when its sizes cannot be read, by us or by a dry boot."""
    try:
        model = Model.read(checkpoint.documents, checkpoint.tensors, candidate.flags)
    except BadConfigError:
        model = Model.typical()
    question = Question(checkpoint, candidate.flags, candidate.trust_remote_code, companions_of(candidate))
    placed = place(model, candidate.flags | placement, machine, settings, question=question)
    return placed if model.sized or placed.setup.measured else None


def companions_of(candidate: Candidate) -> Companions:
    """The very files that were judged with it."""
    found = read_companions(candidate.flags, candidate.pins) if candidate.companions else {}
    for each in candidate.companions:
        pull(found[each.name])
        if scan(found[each.name]).value != each.digest:
            raise InputError(f"{each.name}, which the flags name, no longer holds the files that were judged.")
    return found


def launch_of(
    candidate: Candidate,
    checkpoint: Checkpoint,
    settings: Settings,
    workload: Workload | None = None,
    placement: Flags | None = None,
) -> Launch:
    """On this bench, for this workload. `placement` is what was asked for; by default the slot's and the command's."""
    machine, asked = settings.machine, settings.flags.placement() if placement is None else placement
    companions = companions_of(candidate)
    if (placed := place_candidate(candidate, checkpoint, machine, settings, asked)) is None:
        on_cpu = CPU_FLAGS | Flags.of(kv_cache_memory_bytes=CPU_CACHE_GIB * GIB) if machine.spec.is_cpu else Flags()
        return Launch(candidate, checkpoint, machine, on_cpu | machine.flags | asked, None, companions=companions)
    # vLLM reserves nothing for prompt log-probabilities, and works them out for one request's part of a batch at a
    # time. Where a suite's texts would overflow the GPU, the bench runs smaller batches.
    if workload and min(workload.size.longest_scored_tokens, placed.plan.batch_tokens) > placed.plan.scored_tokens:
        tokens = max(placed.plan.scored_tokens // 128 * 128, 128)
        smaller = Flags.of(max_num_batched_tokens=tokens, max_num_seqs=min(placed.plan.sequences, tokens))
        placed = place_candidate(candidate, checkpoint, machine, settings, asked | smaller) or placed
    added = placed.setup.flags.without(*candidate.flags.given)
    # vLLM checks that every weight was loaded only for unquantised models, unless it is asked to.
    # It would miss the input scales of weights-only NVFP4 experts, which it makes room for and never reads.
    experts = [name for name in checkpoint.tensors if ".experts." in name]
    weights_only = any(name.endswith(("weight_global_scale", "weight_scale_2")) for name in experts)
    weights_only &= not rounds_activations(experts)
    if placed.setup.model.stored and placed.setup.release.number >= (0, 32) and not weights_only:
        added |= Flags.of(model_loader_extra_config='{"enable_weights_track": true}')
    loaded = placed.answer is not None and placed.answer.loaded
    return Launch(candidate, checkpoint, machine, added, placed.plan, companions=companions, dry_loaded=loaded)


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


def blame_for_memory(refusal: Finding, settings: Settings) -> Finding:
    """On GPUs unlike production's, a boot that ran out of memory says only that the bench is too small."""
    bench, production = settings.machine, settings.production
    if bench.gpu == production.gpu and bench.cards >= production.cards:
        return refusal
    message = f"By the plan it fits production, but this bench ran out of memory. {refusal.message}"
    return hold("bench-too-small", message, f"Triage it on {production.name}.", halts=True)


def blame_for_gpu(refusal: Finding, settings: Settings) -> Finding:
    """A kernel that is missing counts against the candidate only where production's GPU lacks it."""
    bench, production = settings.machine, settings.production
    if bench.spec.compute_capability == production.spec.compute_capability:
        return refusal
    fix = f"Production's {production.gpu} is of another kind, and may run it: triage it on {production.name}."
    return hold("card-unsupported", refusal.message, fix, halts=True)


def path_in_production(launch: Launch, settings: Settings) -> KernelPath | None:
    """vLLM's own choice of NVFP4 kernels, where a dry boot has shown it."""
    production, candidate, tensors = settings.production, launch.candidate, launch.checkpoint.tensors
    placed = place_candidate(candidate, launch.checkpoint, production, settings, settings.flags.placement())
    if placed and placed.answer and placed.answer.nvfp4_kernels:
        return path_of(placed.answer.nvfp4_kernels, production, rounds_activations(tensors))
    return expected_path(production, candidate.flags, tensors)


def _on_cpu(setup: Setup) -> Setup:
    plain = replace(setup, flags=CPU_FLAGS | setup.flags)
    cache_gib = max(CPU_CACHE_GIB, int(make_plan(plain).needed_kv_gib * 1.1) + 1)
    return replace(plain, flags=Flags.of(kv_cache_memory_bytes=cache_gib * GIB) | plain.flags)


def served_gib(plan: Plan | None, checkpoint: Checkpoint) -> float:
    """The weights on all GPUs together; with no plan, as they lie on disk."""
    if plan and plan.weights_gib:
        return plan.weights_gib * plan.cards
    return sum(checkpoint.source.files[shard.name].size_bytes for shard in checkpoint.shards) / GIB
