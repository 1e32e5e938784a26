"""The stages that need only metadata."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from dropgate.checkpoint import metadata
from dropgate.checkpoint.companions import Companions, read_companions
from dropgate.checkpoint.config import BadConfigError, ModelConfig, reading_config
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.checkpoint.source import ModelRef, Source
from dropgate.checks.config import ConfiguredModel, check_config
from dropgate.checks.files import check_files
from dropgate.checks.quantisation import QuantisedLayers, check_quantisation
from dropgate.checks.template import check_template
from dropgate.checks.tensors import check_tensors
from dropgate.checks.vision import check_vision
from dropgate.config.flags import Flags
from dropgate.conversion.layout import planned
from dropgate.conversion.recipe import Recipe
from dropgate.engine.candidate import Candidate, Sampling
from dropgate.engine.dry_boot import Question
from dropgate.engine.install.environment import Engine
from dropgate.engine.install.support import support_of
from dropgate.errors import FilesChangedError
from dropgate.findings import Finding, Staged, apply_waivers, block, note
from dropgate.fit.architecture import MAX_LAYERS
from dropgate.fit.families import FAMILIES
from dropgate.fit.setup import Model
from dropgate.outcome.parts import Identity
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.stages.chat_options import choose_chat_options
from dropgate.pipeline.stages.sampling import choose_sampling
from dropgate.template.facts import RenderedTemplate
from dropgate.template.rendering import Order, Rendering
from dropgate.template.sandbox import forget, render

NATIVE_RENDERERS = re.compile(r"gpt_oss|deepseek_v(32|4)|kimi_k3|inkling")
"""vLLM writes these families' prompts in Python, whatever template they ship."""
NAMED_AS_CHAT = re.compile(r"instruct|chat|(^|[-_.])(it|sft|dpo)($|[-_.])|think", re.IGNORECASE)
NAMED_AS_BASE = re.compile(r"[-_](base|pt)($|[-_](fp8|bf16|\d{4})$)", re.IGNORECASE)
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|eot|>", "<turn|>")


@dataclass(frozen=True)
class Inspection:
    checkpoint: Checkpoint
    rendering: Rendering
    flags: Flags
    """As asked for, with the parsers that the model needs."""
    model: Model | None = None
    """None when the sizes of an unknown family cannot be read."""
    chat: bool = False
    native: bool = False
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    trust_remote_code: bool = False
    companions: Companions = field(default_factory=dict)

    def question(self, recipe: Recipe | None = None) -> Question:
        """For a dry boot, of the checkpoint or of its conversion."""
        checkpoint = planned(self.checkpoint, recipe, self.ignored_by(recipe)) if recipe else self.checkpoint
        return Question(checkpoint, self.flags, self.trust_remote_code, self.companions, recipe is not None)

    def ignored_by(self, recipe: Recipe) -> list[str]:
        return recipe.ignoring(
            self.checkpoint.tensors, len(self.model.architecture.layers) if self.model else MAX_LAYERS
        )


def resolve(model_ref: ModelRef) -> Staged[Source]:
    source = metadata.resolve(model_ref)
    return Staged(
        source, f"commit {source.commit[:12]}" if source.commit else "a folder", (), (Identity(commit=source.commit),)
    )


def inspect(source: Source, settings: Settings) -> Staged[Inspection]:
    """Files, then config and tensors, then tokenizer and template: each only if what it rests on is sound."""
    checkpoint = metadata.read_checkpoint(source)
    inspection = Inspection(checkpoint, Rendering(), settings.flags, companions=read_companions(settings.flags))
    findings = check_files(checkpoint, settings.flags)
    for step in (_inspect_config, _inspect_template):
        if not any(finding.ends_run for finding in apply_waivers(findings, settings.slot.waive)):
            try:
                inspection, found = step(inspection, settings)
            except BadConfigError as error:
                found = [block("bad-config", f"The config does not describe a model: {error}.", "Restore config.json.")]
            findings += found
    kind = "" if not inspection.rendering.tokenizer else ", a chat model" if inspection.chat else ", a base model"
    return Staged(inspection, f"{len(checkpoint.tensors):,} tensors{kind}", tuple(findings))


def inspection_of(candidate: Candidate, checkpoint: Checkpoint) -> Inspection:
    """Of a candidate that has been judged: nothing is checked or chosen again."""
    mistral, flags, model = checkpoint.source.in_mistral_format, candidate.flags, None
    with suppress(BadConfigError):
        model = Model.read(checkpoint.documents, checkpoint.tensors, flags)
    native = mistral or bool(NATIVE_RENDERERS.match(ModelConfig(checkpoint.config).family))
    trusted = candidate.trust_remote_code
    rendering = Rendering() if mistral else render_for(checkpoint, flags, candidate.engine, trusted)
    return Inspection(checkpoint, rendering, flags, model, candidate.chat, native, candidate.sampling, trusted)


def _config(inspection: Inspection) -> ModelConfig:
    return ModelConfig(inspection.checkpoint.config, inspection.flags.mapping("--hf-overrides"))


def _inspect_config(inspection: Inspection, settings: Settings) -> tuple[Inspection, list[Finding]]:
    checkpoint, model = inspection.checkpoint, None
    with reading_config():
        config = _config(inspection)
        facts = ConfiguredModel(
            checkpoint, config, settings.flags, settings.engine, support_of(settings.engine), settings.site.allow
        )
        findings = [*check_config(facts), *check_vision(facts)]
    try:
        model = Model.read(checkpoint.documents, checkpoint.tensors, settings.flags)
        findings += check_tensors(model.architecture, checkpoint.tensors)
    except BadConfigError:
        if config.family in FAMILIES:
            raise
    with reading_config():
        quantised = QuantisedLayers(checkpoint, config, settings.flags, facts.support, known=config.family in FAMILIES)
        findings += check_quantisation(quantised)
    return replace(inspection, model=model, trust_remote_code=facts.trusts_code), findings


def _inspect_template(inspection: Inspection, settings: Settings) -> tuple[Inspection, list[Finding]]:
    checkpoint, config = inspection.checkpoint, _config(inspection)
    mistral = checkpoint.source.in_mistral_format
    native = mistral or bool(NATIVE_RENDERERS.match(config.family))
    rendering = (
        Rendering()
        if mistral
        else render_for(checkpoint, settings.flags, settings.engine, inspection.trust_remote_code)
    )
    stop_ids = _stop_ids(checkpoint, config, rendering)
    chat = _is_chat(checkpoint, rendering, settings, native=native)
    vocabulary = inspection.model.architecture.vocabulary if inspection.model else None
    findings = check_template(
        RenderedTemplate(rendering, settings.slot.needs.tools, stop_ids, vocabulary), chat=chat and not native
    )
    if native and chat:
        findings.append(
            note("native-renderer", "vLLM writes this family's prompts itself; the live probes judge them.")
        )
    inspection = replace(inspection, rendering=rendering, chat=chat, native=native)
    if not chat:
        flags, sampling = choose_sampling(checkpoint, settings.flags, settings.slot.sampling, thinks=False)
        return replace(inspection, flags=flags, sampling=sampling), findings + _base_findings(settings)
    if any(finding.ends_run for finding in apply_waivers(findings, settings.slot.waive)):
        return inspection, findings
    flags, sampling, found = choose_chat_options(checkpoint, config.family, rendering, settings)
    return replace(inspection, flags=flags, sampling=sampling), findings + found


def render_for(checkpoint: Checkpoint, flags: Flags, engine: Engine, trust_remote_code: bool) -> Rendering:
    support = support_of(engine)
    order = Order.from_flags(
        flags,
        folder=str(checkpoint.folder),
        release=engine.release,
        trust_remote_code=trust_remote_code,
        obeys_tokenizer_class=bool(support and support.obeys_tokenizer_class),
    )
    rendering = render(order, digest := checkpoint.metadata_digest)
    if checkpoint.metadata_digest != digest:
        forget(order, digest)
        raise FilesChangedError(f"The files in {checkpoint.folder} changed while they were being read.")
    return rendering


def _stop_ids(checkpoint: Checkpoint, config: ModelConfig, rendering: Rendering) -> frozenset[int]:
    """The tokenizer's EOS, and those of generation_config.json; config.json counts only when that file is absent."""
    fallback = {"eos_token_id": config.raw.get("eos_token_id", config.text.get("eos_token_id"))}
    declared = checkpoint.documents.get("generation_config.json", fallback).get("eos_token_id")
    ids = [
        *(declared if isinstance(declared, list) else [declared]),
        rendering.tokenizer and rendering.tokenizer.eos_id,
    ]
    return frozenset(number for number in ids if isinstance(number, int))


def _is_chat(checkpoint: Checkpoint, rendering: Rendering, settings: Settings, *, native: bool) -> bool:
    """With no template, it is a chat model that lost it if its name or its EOS says so."""
    name, needs = PurePosixPath(checkpoint.source.name).name, settings.slot.needs
    if settings.base or (
        NAMED_AS_BASE.search(name) and checkpoint.source.commit and "--chat-template" not in settings.flags
    ):
        return False
    if rendering.origin or rendering.runaway or native or needs.chats:
        return True
    tokenizer = rendering.tokenizer
    ends_turns = tokenizer is not None and any(
        tokenizer.added.get(token, -1) == tokenizer.eos_id for token in TURN_ENDS
    )
    return ends_turns or NAMED_AS_CHAT.search(name) is not None


def _base_findings(settings: Settings) -> list[Finding]:
    if settings.slot.needs.chats:
        return [block("base-model", f"It is a base model, and slot {settings.slot_name} needs one that chats.")]
    return [note("base-model", "It is judged as a base model, and prompted with plain text.")]
