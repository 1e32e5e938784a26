"""A prompt's log-probabilities as vLLM gives them: an object for each token, of which only those wanted are parsed."""

from collections.abc import Sequence

import msgspec


class _Entry(msgspec.Struct):
    logprob: float | None
    rank: int | None = None

    @property
    def value(self) -> float:
        return float("nan" if self.logprob is None else self.logprob)


class ScoredPrompt(msgspec.Struct):
    prompt_logprobs: list[msgspec.Raw]
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None
    index: int = 0

    def own(self, ids: Sequence[int], first: int) -> list[tuple[float, bool]]:
        places = map(_PLACE.decode, self.prompt_logprobs[first:])
        entries = (place[token] for token, place in zip(ids[first:], places, strict=True))
        return [(entry.value, entry.rank == 1) for entry in entries]

    def after(self, head: Sequence[int]) -> list[tuple[float, bool]] | None:
        ids = self.prompt_token_ids or []
        return self.own(ids, len(head)) if ids[: len(head)] == head else None

    def likeliest(self) -> list[dict[int, float]]:
        places = map(_PLACE.decode, self.prompt_logprobs[1:])
        return [{token: entry.value for token, entry in place.items()} for place in places]


class _Answer(msgspec.Struct):
    choices: list[ScoredPrompt]


_PLACE = msgspec.json.Decoder(dict[int, _Entry])
_ANSWER = msgspec.json.Decoder(_Answer)


def read_scored(body: bytes) -> list[ScoredPrompt]:
    try:
        return sorted(_ANSWER.decode(body).choices, key=lambda choice: choice.index)
    except msgspec.ValidationError as error:  # Whole JSON of another form, so to ask again would not help.
        raise TypeError(f"The server does not score a prompt as vLLM does: {error}") from None
