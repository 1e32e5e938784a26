"""How many tokens a workload takes, known before a GPU is."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from dropgate.evaluation.requests import Request

SAMPLED = 32
TOKENS_A_TURN = 6


@dataclass(frozen=True)
class Size:
    requests: int = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    """At most, and not counting any thinking."""
    longest_tokens: int = 0
    """Of a prompt that cannot be split, with its reply."""
    longest_scored_tokens: int = 0
    """Of a text whose likelihood is asked for."""
    longest: Request | None = None


def token_counter(folder: Path) -> Callable[[str], int]:
    """From tokenizer.json, which runs no stranger's code; with none, a low guess from the text's length."""
    with suppress(Exception):  # tokenizers raises nothing narrower.
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return lambda text: len(tokenizer.encode(text, add_special_tokens=False))
    return lambda text: len(text) // 5


def measure(requests: Sequence[Request], count: Callable[[str], int], template_tokens: int) -> Size:
    """The longest few prompts are tokenized, and the total is scaled up from an even sample."""

    def tokens(request: Request) -> int:
        framing = template_tokens + TOKENS_A_TURN * (len(request.messages) - 1) if request.messages else 1
        return count(request.prompt) + framing

    def reply(request: Request) -> int:
        return int(request.options.get("max_gen_toks", 0))

    sample = requests[:: max(len(requests) // SAMPLED, 1)]
    longest = sorted(requests, key=lambda request: len(request.prompt))[-3:]
    unsplit = [r for r in (*longest, max(requests, key=reply)) if r.kind != "loglikelihood_rolling"]
    most = max(unsplit, key=lambda request: tokens(request) + reply(request), default=None)
    return Size(
        requests=len(requests),
        prompt_tokens=sum(map(tokens, sample)) * len(requests) // len(sample),
        reply_tokens=sum(map(reply, requests)),
        longest_tokens=tokens(most) + reply(most) if most else 0,
        longest=most,
        longest_scored_tokens=max((tokens(r) for r in longest if r.kind != "generate_until"), default=0),
    )
