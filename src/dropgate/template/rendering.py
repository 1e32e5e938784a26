"""What goes into the sandbox and what comes out."""

from typing import Any, Self

from pydantic import Field

from dropgate.config.flags import Flags
from dropgate.runtime.values import Frozen
from dropgate.template.feed import USUAL_RELEASE, ContentFormat, Release


class Order(Frozen):
    folder: str | None = None
    """With no folder, the template is rendered alone."""
    template: str | None = None
    """Given with --chat-template: it beats the checkpoint's own."""
    variables: dict[str, Any] = Field(default_factory=dict)
    content_format: ContentFormat | None = None
    trust_remote_code: bool = False
    obeys_tokenizer_class: bool = False
    """Load the tokenizer as the engine's older transformers would."""
    release: Release = USUAL_RELEASE
    """Of vLLM, whose way of feeding a template is followed."""

    @classmethod
    def from_flags(cls, flags: Flags, **others: Any) -> Self:
        forced = flags.text("--chat-template-content-format")
        return cls(
            template=flags.text("--chat-template"),
            variables=flags.mapping("--default-chat-template-kwargs"),
            content_format="string" if forced == "string" else "openai" if forced == "openai" else None,
            **others,
        )


class Render(Frozen):
    text: str = ""
    ids: tuple[int, ...] = ()
    error: str = ""
    deliberate: bool = False
    """The template itself called `raise_exception`."""


class TokenizerFacts(Frozen):
    bos: str | None
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    adds_bos: bool
    largest_id: int
    added: dict[str, int]
    round_trips: dict[str, str]
    """Text that came back changed from encoding and decoding, and how it came back."""
    contradicts_file: dict[str, str]
    """Text that the loaded class and `tokenizer.json` split differently, and the two splits."""
    truncation: int | None
    marker_pieces: dict[str, int]
    """For everything in the prompts that looks like a control marker, the number of tokens that it becomes."""


class Rendering(Frozen):
    runaway: str = ""
    """Why the sandbox had to stop the template."""
    tokenizer: TokenizerFacts | None = None
    tokenizer_error: str = ""
    config_at_fault: bool = False
    """That error is config.json's, which transformers reads to choose a tokenizer."""
    origin: str | None = None
    """Where the template that wins comes from. None when there is none."""
    template: str = ""
    tool_template: str = ""
    content_format: ContentFormat = "string"
    renders: dict[str, Render] = Field(default_factory=dict)
    disagreeing_copies: dict[str, str] = Field(default_factory=dict)
    """Other copies of the template, each with a prompt that it renders differently."""
    reads_clock: bool = False
    tools_only: bool = False
