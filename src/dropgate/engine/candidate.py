"""The thing that gets evaluated and promoted."""

from typing import Any, Literal, Self

from dropgate.config.flags import Flags
from dropgate.engine.install.environment import Engine
from dropgate.runtime.values import Frozen, fingerprint


class Sampling(Frozen):
    """Every field is sent with every request: vLLM fills gaps from the model's generation_config.json."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 1234
    thinking_tokens: int = 0
    """Added to each task's own limit on a reply. More than zero for a model that reasons."""

    def for_request(self) -> dict[str, Any]:
        return self.model_dump(exclude={"thinking_tokens"})

    @property
    def reasons(self) -> bool:
        return self.thinking_tokens > 0


NEUTRAL_SAMPLING = Sampling(temperature=1).model_dump(exclude={"seed", "thinking_tokens"})
"""vLLM's own defaults, for the fields that a server can be given others for."""


class Conversion(Frozen):
    recipe: str
    key: str
    source_digest: str
    calibration: str | None
    converter: str


class Companion(Frozen):
    """A draft model or an adapter, by the name that the flags give it."""

    name: str
    commit: str | None
    digest: str


class Candidate(Frozen):
    format: Literal[1] = 1
    model: str
    commit: str | None = None
    digest: str
    engine: Engine
    flags: Flags
    """Only those that shape answers."""
    chat: bool = True
    """False for a base model, which is prompted with plain text."""
    sampling: Sampling = Sampling()
    trust_remote_code: bool = False
    conversion: Conversion | None = None
    """With one, `model` and `commit` name the source and `digest` is the result's."""
    companions: tuple[Companion, ...] = ()
    own_digest: str | None = None
    """With companions, `digest` covers them too, and this is the model's own."""

    @property
    def id(self) -> str:
        """The same for the same bytes and settings, wherever the files came from."""
        return fingerprint(self.model_dump(exclude={"model", "commit", "conversion", "companions", "own_digest"}))

    @property
    def checkpoint_digest(self) -> str:
        return self.own_digest or self.digest

    @property
    def digests(self) -> set[str]:
        """Of all the weights that it is made from."""
        return {self.digest, self.checkpoint_digest, *([self.conversion.source_digest] if self.conversion else ())}

    @property
    def pins(self) -> dict[str, tuple[str | None, str]]:
        """Its companions' commits and digests."""
        return {each.name: (each.commit, each.digest) for each in self.companions}

    def of_files(self, digest: str, companions: tuple[Companion, ...]) -> Self:
        whole = fingerprint(digest, [each.digest for each in companions]) if companions else digest
        own = digest if companions else None
        return self.model_copy(update={"digest": whole, "own_digest": own, "companions": companions})

    @property
    def model_ref(self) -> str:
        return f"{self.model}@{self.commit}" if self.commit else self.model

    @property
    def on_hub(self) -> bool:
        return self.commit is not None and self.conversion is None

    @property
    def context_tokens(self) -> int:
        return int(self.flags.given["--max-model-len"][0])
