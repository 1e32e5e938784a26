"""What a chat model needs besides its files: parsers, and sampling that suits it."""

from pathlib import PurePosixPath

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.config.files import suggest
from dropgate.config.flags import Flags
from dropgate.engine.candidate import Sampling
from dropgate.engine.install.support import shipped_support, support_of
from dropgate.errors import InputError
from dropgate.findings import Finding, hold
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.stages.sampling import choose_sampling
from dropgate.template import parsers
from dropgate.template.rendering import Rendering


def choose_chat_options(
    checkpoint: Checkpoint, family: str, rendering: Rendering, settings: Settings
) -> tuple[Flags, Sampling, list[Finding]]:
    needs, given, support = settings.slot.needs, settings.flags, support_of(settings.engine)
    thinks = parsers.reasons(rendering, family, PurePosixPath(checkpoint.source.name).name)
    thinks = thinks or needs.reasoning or ("--reasoning-parser" in given and not parsers.can_switch_thinking(rendering))
    markers = (support or shipped_support()[-1]).think_markers
    picked = {"--reasoning-parser": parsers.reasoning_parser(rendering, family, thinks=thinks, markers=markers)}
    if needs.tools or "--tool-call-parser" in given:
        mistral_format = checkpoint.source.in_mistral_format
        picked["--tool-call-parser"] = parsers.tool_parser(rendering, family, mistral_format=mistral_format)
    flags, findings = given | Flags.of(enable_auto_tool_choice="--tool-call-parser" in picked), []
    for flag, parser in picked.items():
        known = support and (support.tool_parsers if "tool" in flag else support.reasoning_parsers)
        if flag in given:
            if known and given.text(flag) not in known and f"{flag.replace('-call', '')}-plugin" not in given:
                raise InputError(
                    f"{settings.engine} has no {flag} {given.text(flag)}.", suggest(given.text(flag) or "", known)
                )
        elif parser and (not known or parser in known):
            flags |= Flags(given={flag: (parser,)})
        elif "tool" in flag or thinks:
            message = f"dropgate knows no {flag} of {settings.engine} for this model."
            findings.append(hold("no-parser", message, f"Name one with --vllm-arg={flag}=NAME.", halts=True))
    return *choose_sampling(checkpoint, flags, settings.slot.sampling, thinks=thinks), findings
