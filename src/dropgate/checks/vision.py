"""Will vLLM's loader find each tensor's place, and a vision model's tower and processor?"""

import re
from collections.abc import Callable, Iterator

from dropgate.checks.config import ConfiguredModel
from dropgate.engine.install.source_tables import Prefixes
from dropgate.engine.install.support import Support, shipped_support
from dropgate.findings import Finding, block, some, warn
from dropgate.fit.inventory import DRAFT, TOWER

WRAPPED = re.compile(
    r"^(?:module|base_model\.model)\.|(?:^|\.)(?:_orig_mod|_(?:fsdp|checkpoint)_wrapped_module)\."
    r"|language_model\.language_model\."
)
"""What training wrappers, and saving a loaded model twice over, leave in names."""
IN_LANGUAGE_MODEL = re.compile(r"language_model\.(?:model\.(?!(?:model|language_model|visual|vision_\w+)\.)|lm_head\.)")
NEVER_WRAPPED = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
"""Their loaders know nothing of a vision model's names."""
TEXT_ONLY = "Or serve it for text alone, with --language-model-only."


def names_map(facts: ConfiguredModel) -> Iterator[Finding]:
    tensors = [name for name in facts.checkpoint.tensors if not DRAFT.search(name)]
    lost = [name for name in tensors if WRAPPED.search(name)]
    if not lost and facts.config.model_type in NEVER_WRAPPED:
        lost = [name for name in tensors if "language_model." in name]
    if not lost and (prefixes := _prefixes(facts)):
        lost = [name for name in tensors if _has_no_place(_renamed(name, prefixes))]
    if lost:
        message = f"vLLM's loader has no place for {len(lost):,} tensors, such as {some(lost, 2)}."
        yield block("unmapped-tensors", message, "Rename them as in the original checkpoint's safetensors files.")


def _prefixes(facts: ConfiguredModel) -> Prefixes:
    tables = facts.support.weight_prefixes if facts.support and _sees(facts) else {}
    return next((tables[name] for name in facts.config.architectures if name in tables), {})


def _renamed(name: str, prefixes: Prefixes) -> str:
    """Empty if it is dropped."""
    for old, new in prefixes.items():
        if name.startswith(old):
            if new is None:
                return ""
            name = new + name.removeprefix(old)
    return name


def _has_no_place(name: str) -> bool:
    if name.startswith("language_model."):
        return not IN_LANGUAGE_MODEL.match(name)
    return name.startswith(("model.", "layers.", "embed_tokens.", "visual.visual.", "vision_tower.vision_tower."))


def tower_present(facts: ConfiguredModel) -> Iterator[Finding]:
    prefixes = _prefixes(facts)
    towers = tuple(new for new in prefixes.values() if new and re.match(r"visual|vision_(tower|model)", new))
    names = (_renamed(name, prefixes) for name in facts.checkpoint.tensors)
    there = any(name.startswith(towers) if towers else TOWER.search(name) for name in names)
    if _takes_images(facts) and not there:
        message = "config.json describes a vision tower, and there are no tensors for it."
        yield block("missing-tensors", message, f"Export the whole model. {TEXT_ONLY}")


def processor_present(facts: ConfiguredModel) -> Iterator[Finding]:
    documents = facts.checkpoint.documents
    there = "preprocessor_config.json" in documents or "image_processor" in documents.get("processor_config.json", {})
    if _sees(facts) and not there and not facts.code_modules:
        message = "There is no preprocessor_config.json, and vLLM loads the image processor as it starts."
        fix = "Copy the original model's *processor_config.json files in."
        if _takes_images(facts):
            yield block("no-processor", message, fix)
        else:  # Some families load it even for text alone.
            yield warn("no-processor", message, f"The boot will tell. {fix}")


def _takes_images(facts: ConfiguredModel) -> bool:
    none = facts.flags.mapping("--limit-mm-per-prompt").get("image") in (0, "0")
    return _sees(facts) and not none and "--language-model-only" not in facts.flags


def _sees(facts: ConfiguredModel) -> bool:
    support: Support = facts.support or shipped_support()[-1]
    named = bool(support.seeing.intersection(facts.config.architectures))
    return named and facts.config.vision is not None and not facts.checkpoint.source.in_mistral_format


CHECKS: tuple[Callable[[ConfiguredModel], Iterator[Finding]], ...] = (names_map, tower_present, processor_present)


def check_vision(facts: ConfiguredModel) -> list[Finding]:
    return [finding for check in CHECKS for finding in check(facts)]
