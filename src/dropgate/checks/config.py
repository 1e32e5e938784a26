"""Will this engine read the config as its author meant it, and does the site allow the model?"""

import difflib
import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dropgate.checkpoint.config import Json, ModelConfig, rope_type
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.config.flags import Flags
from dropgate.config.site import Allow
from dropgate.engine.install.environment import Engine
from dropgate.engine.install.support import Support, shipped_support
from dropgate.findings import Finding, block, hold, note, some, warn
from dropgate.fit.families import FAMILIES
from dropgate.runtime.values import fingerprint

ROPE_NEEDS = {
    **dict.fromkeys(("default", "mrope", "proportional"), ()),
    **dict.fromkeys(("linear", "yarn", "deepseek_yarn", "ntk"), ("factor",)),
    **dict.fromkeys(("longrope", "su"), ("short_factor", "long_factor")),
    "dynamic": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


@dataclass(frozen=True)
class ConfiguredModel:
    checkpoint: Checkpoint
    config: ModelConfig
    flags: Flags
    engine: Engine
    support: Support | None
    allow: Allow

    @property
    def code_modules(self) -> dict[str, list[str]]:
        """The repo's own classes, by what they stand in for."""
        named: dict[str, list[str]] = {}
        for document in self.checkpoint.documents.values():
            mapping = document.get("auto_map") or {}
            for role, value in mapping.items() if isinstance(mapping, dict) else [("AutoTokenizer", mapping)]:
                named[role] = [name for name in ([value] if isinstance(value, str) else value) if name]
        return named

    @property
    def needs_own_code(self) -> bool:
        roles, support, files = self.code_modules, self.support, self.checkpoint.source.files
        if "AutoTokenizer" in roles and "tokenizer.json" not in files:
            return True
        if not any(role.startswith(("AutoConfig", "AutoModel")) for role in roles):
            return False
        support = support or shipped_support()[-1]
        runs = (support.architectures | support.through_transformers).intersection(self.config.architectures)
        return not runs or self.config.model_type not in support.model_types

    @property
    def code_identity(self) -> str:
        """How the site names this code: by the commit or, for a folder, by a digest of its Python files."""
        source, folder = self.checkpoint.source, self.checkpoint.folder
        if source.commit:
            return str(source)
        scripts = [name for name in source.metadata_files() if name.endswith(".py")]
        return (
            f"{source}@{fingerprint({n: hashlib.sha256((folder / n).read_bytes()).hexdigest() for n in scripts})[:40]}"
        )

    @property
    def trusts_code(self) -> bool:
        return bool(self.code_modules) and self.code_identity in self.allow.remote_code


def architecture(facts: ConfiguredModel) -> Iterator[Finding]:
    named, support = facts.config.architectures, facts.support
    if support is None or support.architectures.intersection(named):
        return
    if not named:
        yield warn("no-architecture", "config.json names no architectures.", "Add the model's class under that key.")
    elif any(role.startswith("AutoModel") for role in facts.code_modules) or support.through_transformers & set(named):
        yield warn(
            "transformers-backend", f"vLLM {support.version} has no code of its own for {named[0]}.", _newer(facts)
        )
    else:
        message = f"vLLM {support.version} cannot generate text with {some(named)}."
        yield block("unsupported-architecture", message, _newer(facts))


def _newer(facts: ConfiguredModel) -> str:
    able = [s.version for s in shipped_support() if s.architectures.intersection(facts.config.architectures)]
    if able:
        return f"vLLM {able[-1]} supports it: set the slot's engine to that."
    return f"Try an engine newer than {shipped_support()[-1].version}, if it is a model that generates text."


def remote_code(facts: ConfiguredModel) -> Iterator[Finding]:
    classes = [name for names in facts.code_modules.values() for name in names]
    if not (facts.needs_own_code or facts.trusts_code):
        if classes:
            yield note("remote-code-unused", "The repo ships code of its own, which this engine does not need or run.")
        return
    files = {name if "--" in name else f"{name.rpartition('.')[0]}.py" for name in classes}
    if missing := sorted(files - facts.checkpoint.source.files.keys()):
        message = f"The model needs code that is not in this repo: {some(missing)}."
        yield block("remote-code-missing", message, "Copy those files in, and name them in auto_map.")
    elif not facts.trusts_code:
        fix = f"Read it, then list {facts.code_identity} under allow.remote_code in the site file."
        yield hold(
            "remote-code", f"Loading it would run the repo's own Python: {some(sorted(files))}.", fix, halts=True
        )


def rope_agrees(facts: ConfiguredModel) -> Iterator[Finding]:
    """transformers 5 moved the settings into rope_parameters, and a config may hold both generations."""
    if facts.flags.mapping("--hf-overrides").keys() & {*ROPE_KEYS, "text_config"}:
        return
    text = facts.config.text.written
    new, old = (_global_rope(text.get(key)) for key in ("rope_parameters", "rope_scaling"))
    places = {"rope_theta": text, "rope_parameters": new, "rope_scaling": old, "the outer config": facts.config.raw}
    bases = {place: section["rope_theta"] for place, section in places.items() if section.get("rope_theta") is not None}
    fix = "Keep the value that the model was trained with, and remove the other."
    if len({str(base) if isinstance(base, list) else base for base in bases.values()}) > 1:
        said = ", ".join(f"{value} in {place}" for place, value in bases.items())
        yield block("rope-misread", f"The config gives different RoPE bases: {said}.", fix)
    elif new and old and (rope_type(new), new.get("factor")) != (rope_type(old), old.get("factor")):
        yield block("rope-misread", f"rope_parameters is {dict(new)}, and rope_scaling is {dict(old)}.", fix)
    elif set(bases) == {"rope_parameters"} and facts.engine.release < (0, 12):
        message = f"vLLM {facts.engine.version} ignores rope_parameters, and would use the default base."
        yield block("rope-misread", message, f'Add "rope_theta": {bases["rope_parameters"]}, or use a newer engine.')
    elif not bases and facts.config.family in FAMILIES:
        stray = [key for key in (*text, *new) if difflib.get_close_matches(key, ["rope_theta", "rope_base"], 1, 0.8)]
        if stray := [key for key in stray if key not in ("rope_type", "rope_ratio", "rope_theta")]:
            yield block(
                "rope-misread", f"No loader reads {stray[0]}, so the default base would be used.", "Name it rope_theta."
            )


def _global_rope(section: object) -> Json:
    return dict(section.get("full_attention") or section) if isinstance(section, dict) else {}


def rope_complete(facts: ConfiguredModel) -> Iterator[Finding]:
    for rope in facts.config.ropes.values() if facts.config.family in FAMILIES else ():
        kind, base = rope_type(rope), rope.get("rope_theta", facts.config.text.get("rope_theta"))
        if base is not None and not (isinstance(base, int | float) and base > 1):
            yield block("rope-invalid", f"The RoPE base is {base!r}.", "Restore rope_theta.")
        elif kind not in ROPE_NEEDS:
            yield warn("rope-unknown", f"The RoPE type {kind!r} is not a usual one.", "The boot will tell.")
        elif missing := [key for key in ROPE_NEEDS[kind] if key not in rope]:
            yield block(
                "rope-invalid", f"RoPE scaling of type {kind} lacks {some(missing)}.", "Restore those settings."
            )


def served_type(facts: ConfiguredModel) -> Iterator[Finding]:
    if facts.flags.text("--dtype") in ("float16", "half") and facts.config.dtype in ("bfloat16", "float32"):
        message = f"It was saved in {facts.config.dtype}, and its activations may overflow float16."
        yield warn("float16-downcast", message, "Use --dtype bfloat16.")


def sampling_defaults(facts: ConfiguredModel) -> Iterator[Finding]:
    generation = facts.checkpoint.documents.get("generation_config.json", {})
    given = {key: generation[key] for key in SAMPLING_KEYS if generation.get(key) is not None}
    if not given or facts.flags.text("--generation-config") == "vllm":
        return
    message = f"Requests that leave them out get the model's own defaults: {given}. The suite sets every field."
    fix = "Pass --generation-config vllm for neutral defaults."
    surprising = given.get("top_k") == 1 or given.get("repetition_penalty", 1) != 1 or "max_new_tokens" in given
    yield warn("sampling-defaults", message, fix) if surprising else note("sampling-defaults", message, fix)


def terms(facts: ConfiguredModel) -> Iterator[Finding]:
    source, allowed = facts.checkpoint.source, [licence.lower() for licence in facts.allow.licences]
    if allowed and not set(re.split(r",\s*", (source.licence or "unknown").lower())) <= set(allowed):
        message = f"Its licence ({source.licence or 'unknown'}) is not among the site's: {some(allowed, 8)}."
        yield hold("licence-not-allowed", message, "Read it, then add it to allow.licences.", halts=True)
    if source.gated and not facts.allow.gated:
        yield hold("gated-not-allowed", "The repo is gated behind terms of its own.", "Set allow.gated.", halts=True)


CHECKS: tuple[Callable[[ConfiguredModel], Iterator[Finding]], ...] = (
    terms,
    architecture,
    remote_code,
    rope_agrees,
    rope_complete,
    served_type,
    sampling_defaults,
)


def check_config(facts: ConfiguredModel) -> list[Finding]:
    return [finding for check in CHECKS for finding in check(facts)]
