"""The site file: hosts, slots and what is allowed."""

import getpass
import os
import re
import socket
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from dropgate import paths
from dropgate.config.catalogue import Catalogue, GpuSpec
from dropgate.config.files import Section, added_key, load_yaml, suggest
from dropgate.config.flags import Flags
from dropgate.config.units import Count, Hours, Points, Seconds
from dropgate.config.window import TimeZone, WindowField
from dropgate.errors import InputError
from dropgate.findings import Verdict

NEVER_WAIVED = (
    *("remote-code", "pickle-weights", "no-weights", "adapter-only", "gguf-only", "no-config", "unreadable-file"),
    *("bad-config", "template-runaway", "template-error", "tokenizer-broken", "no-chat-template", "boot-failed"),
    *("below-floor", "regression", "uncertain", "cut-while-reasoning", "no-gain", "kernel-path", "drift"),
    *("unparsed", "nothing-right", "pooled-loss", "over-budget", "screened"),
    *("baseline-implausible", "baseline-below-floor", "source-below-floor", "incumbent-lost"),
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


def checked_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", value):
        raise ValueError(f"{value!r} is not a name: use letters, digits, '.', '-' and '_'")
    return value


FlagsField = Annotated[Flags, BeforeValidator(_flags)]
Name = Annotated[str, AfterValidator(checked_name)]
Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Command = Annotated[str, AfterValidator(lambda text: text.replace("\xa0", " "))]
"""Pasted from a web page, it may hold no-break spaces, which a shell does not split at."""
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NearFile = Annotated[Path, AfterValidator(lambda path, info: _folder(info) / path.expanduser())]
"""A path, relative to the file that names it."""


class Host(Section):
    role: Annotated[Literal["bench", "production", "sandbox"], Lower] = "bench"
    gpu: str | None = None
    cards: Count = 1
    link: Annotated[Literal["nvlink", "pcie"], Lower] = "pcie"
    vllm_args: FlagsField = Flags()
    window: WindowField = None
    free: Command | None = None
    """A shell command that stops whatever serves on the GPUs."""
    restore: Command | None = None
    price_per_hour: Positive | None = None
    backfill: bool = added_key(True)
    """While a bench's worker is idle, it asks the incumbents the items that they have not answered."""

    @model_validator(mode="after")
    def _gives_back(self) -> Self:
        if (self.free is None) != (self.restore is None):
            raise ValueError("give both free and restore, or neither")
        return self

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
    images: bool = added_key(False)

    @property
    def chats(self) -> bool:
        return self.chat or self.tools or self.json_schema or self.reasoning or self.images


class SlotSampling(Section):
    """Replaces what dropgate would choose for each candidate, and becomes the server's default."""

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = added_key(None)
    repetition_penalty: Positive | None = added_key(None)
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = added_key(None)
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = added_key(None)
    seed: int | None = None
    thinking_tokens: Count | None = None


class Policy(Section):
    gate: Annotated[Literal["default", "strict", "better"], Lower] = "default"
    accept_paths: tuple[Literal["native", "weights-only", "emulated"], ...] = ()
    """NVFP4 results from these kernel paths count, though production uses another."""
    sweep_promotes: bool = False
    approval: bool = False
    """A pass waits for `promote`."""
    max_drift_kl: Positive | None = None
    """Drift that is allowed, for a change that is lossy on purpose."""
    drop_points: Points | None = added_key(None)
    """The tolerance: the drop over the suite that a pass must rule out."""


class Fallback(Section):
    """Flags to add, or leave to shorten the context as far as `min_context`."""

    vllm_args: FlagsField = Flags()
    min_context: Count | None = None


class Targets(Section):
    concurrency: Count | None = None
    ttft_p99_ms: Positive | None = None
    itl_p99_ms: Positive | None = None
    latency_p99_ms: Positive | None = None
    tokens_per_s: Positive | None = None


class Load(Section):
    """For soaks and load tests."""

    prompts: NearFile | None = None
    max_tokens: Count = 256
    concurrency: tuple[Count, ...] = Field(default=(1, 4, 16, 64), min_length=1)
    targets: Targets = Targets()


class Slot(Section):
    host: str | None = None
    engine: EngineChoice = EngineChoice()
    needs: Needs = Needs()
    vllm_args: FlagsField = Flags()
    fallbacks: tuple[Annotated[Fallback, BeforeValidator(_bare_flags)], ...] = ()
    quantize: str = "none"
    sampling: SlotSampling = SlotSampling()
    suite: str = "smoke"
    budget: Hours | None = added_key(None)
    """Of the GPU, for one triage."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    load: Load = Load()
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
    """A JSONL file of conversations or a hub data set. With neither, `pipeline/calibrating.py` chooses."""

    file: NearFile | None = None
    dataset: str | None = None
    revision: str | None = None
    split: str = "train"
    column: str | None = None
    samples: Count = 256
    max_tokens: Count = 2048
    self_written: bool = added_key(False)
    """The source writes its own, as it does by itself on a GPU host that is offline."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.file, self.dataset, self.self_written))) > 1:
            raise ValueError("give only one of file, dataset and self_written")
        return self


class Sweep(Section):
    models: tuple[str, ...] = ()
    """With none, every slot's incumbent."""
    slot: str | None = None
    """That `models` are judged for."""
    recipes: tuple[str, ...] = Field(default=("nvfp4", "nvfp4a16", "fp8"), min_length=1)
    search: bool = added_key(False)
    budget: Hours = added_key(8.0)
    """For a search."""


def _globs(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _cron(text: str) -> str:
    if not re.fullmatch(r"never|@[a-z]+|[\w*/,#-]+( +[\w*/,#-]+){4,5}", text):  # `deploy` has Prefect read it.
        raise ValueError(f"{text!r} is neither a cron line, such as '0 2 * * 6', nor never")
    return text


class Watch(Section):
    models: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]*(/[^/]+)?$")]
    """An author, or `author/pattern`."""
    skip: Annotated[tuple[str, ...], BeforeValidator(_globs)] = ()
    slot: str | None = None
    promote: bool = False
    settle: Seconds = 900
    """A commit must be this old, since an upload comes as several."""

    @property
    def author(self) -> str:
        return self.models.partition("/")[0]

    def covers(self, repo: str) -> bool:
        return fnmatchcase(repo.lower(), (self.models if "/" in self.models else f"{self.models}/*").lower())

    def skips(self, repo: str) -> bool:
        names = (repo.lower(), repo.lower().partition("/")[2])
        return any(fnmatchcase(name, pattern.lower()) for pattern in self.skip for name in names)


class Notify(Section):
    blocks: Annotated[tuple[str, ...], BeforeValidator(_globs)] = ()
    """Prefect's notification blocks, as `slack-webhook/name`."""
    webhook: Annotated[str, Field(pattern=r"^(https?://|\$)")] | None = None
    verdicts: tuple[Annotated[Verdict, Lower], ...] = tuple(Verdict)


class Schedules(Section):
    sweep: Annotated[str, AfterValidator(_cron)] | None = None
    watch: Annotated[str, AfterValidator(_cron)] | None = None
    timezone: TimeZone | None = None


class Site(Section):
    format: Literal[1] = 1
    hosts: dict[Name, Host] = Field(default_factory=dict)
    slots: dict[Name, Slot] = Field(default_factory=lambda: {"default": Slot()}, min_length=1)
    allow: Allow = Allow()
    calibration: CalibrationChoice = CalibrationChoice()
    sweep: Sweep = Sweep()
    watches: tuple[Annotated[Watch, BeforeValidator(lambda v: {"models": v} if isinstance(v, str) else v)], ...] = ()
    notify: Notify = Notify()
    schedules: Schedules = Schedules()
    gpus: dict[Name, GpuSpec] = Field(default_factory=dict)
    prices_per_hour: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        for name, slot in self.slots.items():
            if slot.host is not None and slot.host not in self.hosts:
                raise ValueError(f"slot {name} names the unknown host {slot.host!r}. {suggest(slot.host, self.hosts)}")
            if slot.host is None and len(self.production_hosts) > 1:
                raise ValueError(f"slot {name} must name its host: {' or '.join(self.production_hosts)}")
        for watch in self.watches:
            try:
                waits = self.slots[self.slot_name(watch.slot)].policy.approval
            except InputError as error:
                raise ValueError(f"the watch on {watch.models} needs a slot. {error.message}") from None
            if watch.promote and waits:
                raise ValueError(f"the watch on {watch.models} promotes, but its slot's policy asks for approval")
        for name, host in self.hosts.items():
            try:
                if host.gpu:
                    self.catalogue().find(host.gpu)
            except InputError as error:
                raise ValueError(f"host {name}: {error}") from None
        return self

    @property
    def production_hosts(self) -> list[str]:
        return [name for name, host in self.hosts.items() if host.role == "production"]

    @property
    def is_fleet(self) -> bool:
        return len(self.hosts) > 1

    def host_of(self, slot: Slot) -> str | None:
        """The slot's own, or the site's only production host."""
        return slot.host or next(iter(self.production_hosts), None)

    def this_host(self) -> tuple[str, Host]:
        named = os.environ.get("DROPGATE_HOST")
        if named and self.hosts and named not in self.hosts:
            raise InputError(f"DROPGATE_HOST names the unknown host {named!r}.", suggest(named, self.hosts))
        name = named or socket.gethostname().partition(".")[0]
        name = next((known for known in self.hosts if known.lower() == name.lower()), name)
        return name, self.hosts.get(name, Host())

    @property
    def in_sandbox(self) -> bool:
        return self.this_host()[1].role == "sandbox"

    @property
    def not_trusted(self) -> str:
        """Why this machine does not speak for production, if it does not."""
        name = self.this_host()[0]
        if self.hosts and name not in self.hosts:
            return f"{name}, which is not among the site's hosts"
        return f"{name}, a sandbox" if self.in_sandbox else ""

    def this_user(self) -> str:
        try:
            name = getpass.getuser()
        except (KeyError, OSError):
            name = "an unnamed user"
        return f"{name} on {self.this_host()[0]}"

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
