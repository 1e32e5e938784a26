"""How a candidate is set up beside the incumbent, and what production's clients would lose by that."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from dropgate.checkpoint.companions import adapter_names
from dropgate.config.site import Slot
from dropgate.engine.candidate import Candidate
from dropgate.engine.server.process import Launch
from dropgate.errors import InputError
from dropgate.findings import Finding, some, warn
from dropgate.outcome.parts import Difference
from dropgate.pipeline.stages.sampling import PENALTIES, served_sampling
from dropgate.registry.slots.version import Version
from dropgate.registry.store import Registry
from dropgate.runtime.values import fingerprint


def differences(incumbent: Candidate, candidate: Candidate) -> tuple[Difference, ...]:
    return _between(_settings(incumbent), _settings(candidate))


def served_differences(incumbent: Version, launch: Launch, registry: Registry) -> tuple[Difference, ...]:
    """In what a request that sets nothing gets. Penalties are judged as served, so `differences` has them."""
    theirs: Mapping[str, float] = {}
    with suppress(InputError, ValueError):  # The verdict does not need the incumbent's run to be readable.
        theirs = registry.runs.outcome(incumbent.run_id).served_sampling
    sides = (theirs, served_sampling(launch.checkpoint, launch.candidate.flags))
    return _between(*({f"served {n}": f"{side[n]:.10g}" for n in theirs if n not in PENALTIES} for side in sides))


def _between(theirs: dict[str, str], ours: dict[str, str]) -> tuple[Difference, ...]:
    return tuple(
        Difference(setting=name, incumbent=theirs.get(name), candidate=ours.get(name))
        for name in theirs | ours
        if theirs.get(name) != ours.get(name)
    )


def serves_less(incumbent: Candidate, candidate: Candidate, slot: Slot) -> Iterator[Finding]:
    """Requests that work today and would be refused."""
    ours, theirs = candidate.context_tokens, incumbent.context_tokens
    if not slot.needs.context and ours < min(theirs, slot.vllm_args.count("--max-model-len") or theirs):
        message = f"It serves {ours:,} tokens of context, and the incumbent serves {theirs:,}."
        yield warn("serves-less", message, "If less will do, state the slot's needs.context.")
    if "--tool-call-parser" in incumbent.flags and "--tool-call-parser" not in candidate.flags:
        message = "It is served without tool calling, which the incumbent has."
        yield warn("serves-less", message, "To keep that, set the slot's needs.tools and triage it again.")
    if lost := sorted(adapter_names(incumbent.flags) - adapter_names(candidate.flags)):
        message = f"It is served without the incumbent's adapters: {some(lost)}."
        yield warn("serves-less", message, "To keep them, put --lora-modules in the slot's vllm_args.")


def _settings(candidate: Candidate) -> dict[str, str]:
    found = {"engine": str(candidate.engine), "prompted as": "a chat model" if candidate.chat else "a base model"}
    found |= {name: " ".join(values) or "set" for name, values in sorted(candidate.flags.given.items())}
    if template := found.get("--chat-template"):
        found["--chat-template"] = f"a template with the hash {fingerprint(template)[:8]}"
    found |= {"--trust-remote-code": "set"} if candidate.trust_remote_code else {}
    found |= {"recipe": candidate.conversion.recipe} if candidate.conversion else {}
    found |= {each.name: each.commit or each.digest[:12] for each in candidate.companions}
    return found | {name: f"{value:.10g}" for name, value in candidate.sampling}
