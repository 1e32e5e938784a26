"""The sampling that a candidate is judged with, and the defaults that vLLM serves it with."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.config.flags import SAMPLING_DEFAULTS, Flags
from dropgate.config.site import SlotSampling
from dropgate.engine.candidate import NEUTRAL_SAMPLING, Sampling

GENERATION_CONFIG = "generation_config.json"
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
REASONING = {"temperature": 0.6, "top_p": 0.95, "top_k": -1}
"""For a model whose generation_config.json does not say. Greedy decoding sends reasoning into loops."""
THINKING_TOKENS = 16384


def choose_sampling(
    checkpoint: Checkpoint, flags: Flags, slot: SlotSampling, *, thinks: bool
) -> tuple[Flags, Sampling]:
    """What the slot or the flags state is both judged with and served. Where neither states a temperature, a model that
    does not reason is judged greedily, which keeps chance out of a comparison."""
    stated = slot.model_dump(exclude_none=True, exclude=None if thinks else {"thinking_tokens"})
    if for_the_server := _servable(stated):
        flags = flags.with_mapping(SAMPLING_DEFAULTS, for_the_server | flags.mapping(SAMPLING_DEFAULTS))
    chosen: dict[str, Any] = {}
    if thinks:
        own = _servable(checkpoint.documents.get(GENERATION_CONFIG, {}))
        usable = {name: own[name] for name in REASONING if own.get(name, 0) > 0}
        chosen = REASONING | usable | {"thinking_tokens": THINKING_TOKENS}
    return flags, Sampling.model_validate(chosen | stated | judged_as_served(checkpoint, flags))


def judged_as_served(checkpoint: Checkpoint, flags: Flags) -> dict[str, int | float]:
    served = served_sampling(checkpoint, flags)
    return {name: served[name] for name in (*PENALTIES, *_servable(flags.mapping(SAMPLING_DEFAULTS)))}


def served_sampling(checkpoint: Checkpoint, flags: Flags) -> dict[str, int | float]:
    """For a request that sets nothing, as vLLM's `ModelConfig.get_diff_sampling_param` finds it."""
    source, own = flags.text("--generation-config") or "auto", {}
    if source == "auto":
        own = dict(checkpoint.documents.get(GENERATION_CONFIG, checkpoint.config))
    elif source != "vllm":
        with suppress(OSError, ValueError, TypeError):  # vLLM goes without it too, or its boot says what is wrong.
            own = dict(json.loads(Path(source, GENERATION_CONFIG).read_bytes()))
    return NEUTRAL_SAMPLING | _servable(own | flags.mapping(SAMPLING_DEFAULTS))


def _servable(settings: Any) -> dict[str, int | float]:
    return {name: settings[name] for name in NEUTRAL_SAMPLING if type(settings.get(name)) in (int, float)}
