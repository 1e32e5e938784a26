"""The site file: hosts, slots and what is allowed."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from dropgate import paths
from dropgate.config.files import Section, load_yaml, suggest
from dropgate.config.units import Count
from dropgate.engine.flags import Flags
from dropgate.errors import InputError
from dropgate.hardware.catalogue import Card, Catalogue

NEVER_WAIVED = (
    *("remote-code", "pickle-weights", "no-weights", "adapter-only", "gguf-only", "no-config", "unreadable-file"),
    *("bad-config", "template-runaway", "template-error", "tokenizer-broken", "no-chat-template", "boot-failed"),
    *("below-floor", "regression", "uncertain", "cut-while-reasoning", "no-gain", "kernel-path"),
)
"""Past these a run cannot go on, or they are the gate itself."""


def _folder(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "."))


def _flags(value: Any, info: ValidationInfo) -> Flags:
    if isinstance(value, Flags):
        return value
    if not isinstance(value, str | list) or any(isinstance(word, dict | list) for word in value):
        raise ValueError("give vLLM flags as on a command line, such as '--kv-cache-dtype fp8'; quote any JSON")
    try:
        return Flags.parse([value] if isinstance(value, str) else [str(word) for word in value], _folder(info))
    except InputError as error:
        raise ValueError(str(error)) from None


def _bare_flags(value: Any) -> Any:
    return {"vllm_args": value} if isinstance(value, str | list) else value


def _name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", value):
        raise ValueError(f"{value!r} is not a name: use letters, digits, '.', '-' and '_'")
    return value


FlagsField = Annotated[Flags, BeforeValidator(_flags)]
Name = Annotated[str, AfterValidator(_name)]
Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
NearFile = Annotated[Path, AfterValidator(lambda path, info: _folder(info) / path.expanduser())]
"""A path, relative to the file that names it."""


class Host(Section):
    role: Annotated[Literal["bench", "production", "sandbox"], Lower] = "bench"
    gpu: str | None = None
    cards: Count = 1
    link: Annotated[Literal["nvlink", "pcie"], Lower] = "pcie"
    vllm_args: FlagsField = Flags()

    @field_validator("vllm_args")
    @classmethod
    def _placement_only(cls, flags: Flags) -> Flags:
        if shaping := flags.shaping().given:
            raise ValueError(f"{next(iter(shaping))} shapes answers, so it belongs in a slot's vllm_args")
        return flags


class EngineChoice(Section):
    """A version, a wheel or an executable. With none of them, the default version for this machine."""

    version: Annotated[str, Field(pattern=r"^\d+\.\d+\.\d+[\w.+]*$")] | None = None
    wheel: str | None = None
    executable: NearFile | None = None

    @field_validator("wheel")
    @classmethod
    def _near_file(cls, wheel: str, info: ValidationInfo) -> str:
        return wheel if "://" in wheel else str(_folder(info) / Path(wheel).expanduser())

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(source is not None for source in (self.version, self.wheel, self.executable)) > 1:
            raise ValueError("give one of version, wheel and executable")
        return self


class Needs(Section):
    context: Count | None = None
    chat: bool = False
    tools: bool = False
    json_schema: bool = False
    reasoning: bool = False

    @property
    def chats(self) -> bool:
        return self.chat or self.tools or self.json_schema or self.reasoning


class SlotSampling(Section):
    """Replaces what dropgate would choose for each candidate."""

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: int | None = None
    thinking_tokens: Count | None = None


class Policy(Section):
    gate: Annotated[Literal["default", "strict", "better"], Lower] = "default"
    accept_paths: tuple[Literal["native", "weights-only", "emulated"], ...] = ()
    """NVFP4 evidence from these kernel paths counts, though production uses another."""
    sweep_promotes: bool = False


class Fallback(Section):
    """Flags to add, or leave to shorten the context as far as `min_context`."""

    vllm_args: FlagsField = Flags()
    min_context: Count | None = None


class Slot(Section):
    host: str | None = None
    engine: EngineChoice = EngineChoice()
    needs: Needs = Needs()
    vllm_args: FlagsField = Flags()
    fallbacks: tuple[Annotated[Fallback, BeforeValidator(_bare_flags)], ...] = ()
    quantize: str = "none"
    sampling: SlotSampling = SlotSampling()
    suite: str = "smoke"
    policy: Policy = Policy()
    waive: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)

    @field_validator("engine", mode="before")
    @classmethod
    def _bare_version(cls, value: Any) -> Any:
        return {"version": str(value).removeprefix("v")} if isinstance(value, str | float) else value

    @field_validator("waive")
    @classmethod
    def _waivable(cls, waivers: dict[str, str]) -> dict[str, str]:
        if refused := sorted(set(waivers) & set(NEVER_WAIVED)):
            raise ValueError(f"{refused[0]} cannot be waived")
        return waivers


class Allow(Section):
    remote_code: tuple[str, ...] = ()
    """`org/name@commit`, or `/folder@digest` as the `remote-code` finding prints it."""
    licences: tuple[str, ...] = ()
    """The hub's ids, such as apache-2.0. With none listed, any is allowed."""
    gated: bool = True
    generated_code: bool = False
    """Suites may run code that a model wrote, in a sandbox."""

    @field_validator("remote_code")
    @classmethod
    def _pinned(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for entry in entries:
            if not re.fullmatch(r".+@[0-9a-f]{40}", entry):
                raise ValueError(f"{entry!r} needs its full commit, as in org/name@<40 hex digits>")
        return entries


class CalibrationChoice(Section):
    """A JSONL file of conversations or a hub data set. With neither, the small set that ships."""

    file: NearFile | None = None
    dataset: str | None = None
    revision: str | None = None
    split: str = "train"
    column: str | None = None
    samples: Count = 256
    max_tokens: Count = 2048

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.file and self.dataset:
            raise ValueError("give file or dataset, not both")
        return self


class Sweep(Section):
    models: tuple[str, ...] = ()
    """With none, every slot's incumbent."""
    slot: str | None = None
    """That `models` are judged for."""
    recipes: tuple[str, ...] = Field(default=("nvfp4", "nvfp4a16", "fp8"), min_length=1)


class Site(Section):
    format: Literal[1] = 1
    hosts: dict[Name, Host] = Field(default_factory=dict)
    slots: dict[Name, Slot] = Field(default_factory=lambda: {"default": Slot()}, min_length=1)
    allow: Allow = Allow()
    calibration: CalibrationChoice = CalibrationChoice()
    sweep: Sweep = Sweep()
    gpus: dict[Name, Card] = Field(default_factory=dict)
    prices_per_hour: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        for name, slot in self.slots.items():
            if slot.host is not None and slot.host not in self.hosts:
                raise ValueError(f"slot {name} names the unknown host {slot.host!r}. {suggest(slot.host, self.hosts)}")
        for name, host in self.hosts.items():
            try:
                if host.gpu:
                    self.catalogue().find(host.gpu)
            except InputError as error:
                raise ValueError(f"host {name}: {error}") from None
        return self

    def catalogue(self) -> Catalogue:
        return Catalogue.shipped().extended(self.gpus)

    def slot_name(self, asked: str | None) -> str:
        if asked is None and (len(self.slots) == 1 or "default" in self.slots):
            return "default" if "default" in self.slots else next(iter(self.slots))
        if asked is None:
            raise InputError("The site has several slots.", f"Pass --slot with one of: {', '.join(self.slots)}.")
        if asked not in self.slots:
            raise InputError(f"There is no slot {asked!r}.", suggest(asked, self.slots))
        return asked


def site_path() -> Path:
    named = os.environ.get("DROPGATE_SITE")
    return Path(named).expanduser().absolute() if named else paths.home() / "site.yaml"


def load_site() -> Site:
    path = site_path()
    return load_yaml(path, Site) if path.exists() or os.environ.get("DROPGATE_SITE") else Site()
