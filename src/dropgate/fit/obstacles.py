"""Set-ups that vLLM refuses whatever the memory, and those that it runs badly."""

from collections.abc import Iterator

from dropgate.config.schemes import FP8, GROUP, NVFP4
from dropgate.findings import Finding, block, note, warn
from dropgate.fit.layers import Attention, Experts, LatentAttention, Mlp, Recurrent
from dropgate.fit.releases import SOURCE_READ_TO
from dropgate.fit.setup import UNMODELLED_FLAGS, Setup


def obstacles(setup: Setup) -> Iterator[Finding]:
    """What vLLM has built in a dry boot is possible, whatever the rules here say."""
    for check in (_split, _length, _format, _link, _certainty):
        yield from (finding for finding in check(setup) if not (setup.measured and finding.ends_run))


def _split(setup: Setup) -> Iterator[Finding]:
    model, gpus = setup.architecture, setup.tensor_parallel
    heads = {p.heads for layer in model.layers for p in layer if isinstance(p, Attention | LatentAttention | Recurrent)}
    kv_heads = {part.kv_heads for part in model.parts(Attention)}
    sliced = () if "--enable-expert-parallel" in setup.flags else model.parts(Experts)
    widths = {part.width for part in (*model.parts(Mlp), *sliced)}
    fix = "Choose a --tensor-parallel-size that divides it, or use --pipeline-parallel-size."
    uneven = [f"{count} attention heads" for count in heads if count % gpus]
    uneven += [f"{count} KV heads" for count in kv_heads if count % gpus and gpus % count]
    uneven += [f"An MLP of width {width}" for width in widths if width % gpus]
    scale_block = model.config.quantization.get("weight_block_size")
    tile = scale_block[0] if isinstance(scale_block, list) and scale_block else None
    tile = GROUP if setup.weight_format is NVFP4 else tile
    if uneven:
        yield block("impossible-layout", f"{uneven[0]} cannot be split over {gpus} GPUs.", fix)
    elif gpus > 1 and isinstance(tile, int) and (cut := [w for w in widths if w % tile == 0 and w // gpus % tile]):
        message = f"An MLP of width {cut[0]} over {gpus} GPUs would cut its quantisation blocks of {tile}."
        yield block("impossible-layout", message, "Use fewer GPUs, or --enable-expert-parallel for experts.")
    if setup.pipeline_parallel > len(model.layers):
        yield block("impossible-layout", f"{len(model.layers)} layers cannot fill {setup.pipeline_parallel} stages.")


def _length(setup: Setup) -> Iterator[Finding]:
    most = setup.max_length
    if setup.length > most:
        message = f"The model's context is {most:,} tokens, and {setup.length:,} were asked for."
        yield block("context-too-short", message, f"Use --max-model-len {most}.")


def _format(setup: Setup) -> Iterator[Finding]:
    stored, asked, spec = setup.model.stored, setup.flags.text("--quantization"), setup.spec
    wanted = setup.convert or (asked if asked == FP8.name else None)
    if stored and wanted and stored.kind != wanted:
        yield block("impossible-format", f"The checkpoint is already {stored.name}, so it cannot become {wanted}.")
    elif (
        stored is None
        and asked
        and setup.precision is None
        and asked.startswith(("awq", "gptq", "compressed", "model"))
    ):
        yield block("impossible-format", f"--quantization {asked} needs a checkpoint in that format, and this is not.")
    if spec.is_cpu:
        return
    if setup.precision and (weights := setup.precision.format):
        if spec.compute_capability < (least := weights.least_capability):
            needs = f"{setup.precision.name} needs compute capability {least}"
            yield block("impossible-format", f"{needs}; {setup.gpu} has {spec.compute_capability}.")
        elif spec.compute_capability < weights.native_capability:
            yield note("weights-only", f"{setup.gpu} has no {weights.name} arithmetic; it runs the weights only.")
    if setup.flags.text("--kv-cache-dtype") == NVFP4.name and not spec.native_fp4:
        yield block("impossible-format", f"An NVFP4 KV cache needs a Blackwell GPU, and {setup.gpu} is not one.")
    if setup.flags.text("--dtype") == "bfloat16" and spec.compute_capability < 8:
        yield block("impossible-format", f"{setup.gpu} has no bfloat16.", "Use --dtype float16.")


def _link(setup: Setup) -> Iterator[Finding]:
    if setup.tensor_parallel > 1 and not setup.linked:
        yield warn(
            "no-nvlink",
            f"{setup.tensor_parallel} x {setup.gpu} have no NVLink, so tensor parallelism crosses PCIe in every layer.",
            "Prefer one GPU or --pipeline-parallel-size.",
        )
    if setup.release.fills_the_gpu and "--gpu-memory-utilization" not in setup.flags and not setup.spec.is_cpu:
        message = f"The plan is for --gpu-memory-utilization {setup.utilization:g}, which a triage passes."
        yield note("utilisation-assumed", message, "Pass it when you serve too, or vLLM takes nearly the whole GPU.")
    if setup.utilization >= 0.95 and not setup.spec.is_cpu:
        message = f"At a utilisation of {setup.utilization:g}, vLLM has run out of memory after passing its own check."
        yield warn("little-headroom", message, "Use 0.92, or a lower --max-num-seqs.")


def unknowns(setup: Setup) -> list[str]:
    """Why the plan is only a rough estimate."""
    given = {name.partition(".")[0] for name in setup.flags.given}
    reasons = [f"{flag} takes memory that is not counted" for flag in UNMODELLED_FLAGS if flag in given]
    if setup.measured:
        return reasons
    if not setup.architecture.modelled:
        guessed = "" if setup.model.from_headers else ", and its weights are guessed from the config"
        family = setup.architecture.config.family or "this architecture"
        reasons.append(f"{family} is not modelled, so every layer is taken to keep the whole context{guessed}")
    if setup.model.stored and not setup.model.stored.modelled and not setup.model.from_headers:
        reasons.append(f"the format {setup.model.stored.name} is not modelled, so the weights count as unquantised")
    if setup.precision is None and (asked := setup.flags.text("--quantization")):
        reasons.append(f"--quantization {asked} is not modelled, so the weights count as unquantised")
    return reasons


def _certainty(setup: Setup) -> Iterator[Finding]:
    if reasons := unknowns(setup):
        yield warn("rough-estimate", f"This is a rough estimate: {'; '.join(reasons)}.", "A boot will tell.")
    if setup.release.number > SOURCE_READ_TO:
        yield note("newer-engine", "The memory rules are those of vLLM {}.{}.".format(*SOURCE_READ_TO))
