"""vLLM's command-line flags as a value: parsed once, merged by name, and split by what they affect."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from dropgate.config.files import read_text
from dropgate.config.units import parse_count
from dropgate.credentials import has_credentials
from dropgate.errors import InputError
from dropgate.runtime.values import Frozen

SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
}
PLACEMENT = {
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--data-parallel-size",
    "--enable-expert-parallel",
    "--gpu-memory-utilization",
    "--kv-cache-memory-bytes",
    "--max-num-seqs",
    "--max-num-batched-tokens",
    "--cpu-offload-gb",
    "--distributed-executor-backend",
    "--disable-custom-all-reduce",
    "--enforce-eager",
}
"""These belong to a host. Any other flag is taken to shape answers, which errs towards evaluating again."""
COUNTS = {"--max-model-len", "--max-num-seqs", "--max-num-batched-tokens", "--kv-cache-memory-bytes", "--block-size"}
COUNTS |= {"--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"}
SAMPLING_DEFAULTS = "--override-generation-config"
JSON_OBJECTS = (SAMPLING_DEFAULTS, "--hf-overrides", "--default-chat-template-kwargs", "--speculative-config")
RESERVED = {
    **dict.fromkeys(
        ("--host", "--port", "--uds", "--api-key", "--served-model-name"), "dropgate chooses how the engine listens."
    ),
    **dict.fromkeys(
        ("--model", "--revision", "--tokenizer", "--hf-config-path", "--load-format", "--config"),
        "The engine loads exactly the files that were checked; name them as MODEL or MODEL@revision.",
    ),
    "--trust-remote-code": "List the repo and its commit under allow.remote_code in the site file.",
    "--hf-token": "Set HF_TOKEN instead.",
}
_FLAG = re.compile(r"--?[A-Za-z]")


class Flags(Frozen):
    given: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """`--chat-template` holds the template's text, so that the flags mean the same on every host."""

    @classmethod
    def parse(cls, arguments: Iterable[str], folder: Path = Path()) -> Self:
        """Takes `--a=1`, `--a 1` in one argument or two, underscores and vLLM's short names."""
        given: dict[str, list[str]] = {}
        name = None
        for word in _words(arguments):
            if _FLAG.match(word):
                spelt, equals, value = re.sub(r"^-O(?=\d$)", "-O=", word).partition("=")
                name = _canonical(spelt)
                given.pop(_opposite(name), None)
                given[name] = [value] if equals else []
            elif name is None:
                raise InputError(f"{word!r} is not a vLLM flag.", "Write flags as --name=value.")
            else:
                given[name].append(word)
        return cls(given={name: _checked(name, values, folder) for name, values in given.items()})

    @classmethod
    def of(cls, **values: object) -> Self:
        """`Flags.of(max_model_len=4096, enforce_eager=True)`; None and False leave a flag out."""
        wanted = {name: value for name, value in values.items() if value is not None and value is not False}
        return cls(given={f"--{name.replace('_', '-')}": () if v is True else (str(v),) for name, v in wanted.items()})

    def __or__(self, other: "Flags") -> "Flags":
        return Flags(given=self.without(*map(_opposite, other.given)).given | other.given)

    def __contains__(self, name: str) -> bool:
        return name in self.given

    def __str__(self) -> str:
        """For people: the template's text is left out."""
        return shlex.join(self.argv(Path("chat_template.jinja")))

    def without(self, *names: str) -> "Flags":
        return Flags(given={name: values for name, values in self.given.items() if name not in names})

    def placement(self) -> "Flags":
        return self.without(*self.shaping().given)

    def shaping(self) -> "Flags":
        return self.without(*PLACEMENT, *map(_opposite, PLACEMENT))

    def text(self, name: str) -> str | None:
        values = self.given.get(name)
        return values[0] if values else None

    def count(self, name: str) -> int | None:
        text = self.text(name)
        return None if text is None else int(text)

    def mapping(self, name: str) -> dict[str, Any]:
        """A JSON-valued flag, with vLLM's dotted form (`--flag.a.b 1`) merged in."""
        merged: dict[str, Any] = json.loads(self.text(name) or "{}")
        for flag, values in self.given.items():
            if flag.startswith(f"{name}.") and values:
                *parents, leaf = flag.split(".")[1:]
                node = merged
                for parent in parents:
                    node = node.setdefault(parent, {})
                node[leaf] = _json_or_text(values[0])
        return merged

    def with_mapping(self, name: str, mapping: dict[str, Any]) -> "Flags":
        """In place of that flag and its dotted forms."""
        dotted = (flag for flag in self.given if flag.startswith(f"{name}."))
        return self.without(*dotted) | Flags(given={name: (json.dumps(mapping),)})

    def argv(self, template_file: Path | None) -> list[str]:
        """With no file, the template stays in its flag, which vLLM takes too."""
        flags = self.given | (
            {"--chat-template": (str(template_file),)} if template_file and "--chat-template" in self else {}
        )
        return [word for name, values in sorted(flags.items()) for word in (name, *values)]


def _words(arguments: Iterable[str]) -> Iterator[str]:
    for argument in map(str.strip, arguments):
        # JSON and Jinja values keep their own quotes and spaces.
        if braces := re.fullmatch(r"(-[\w.-]+)[= ]\s*([{\[].*[}\]])", argument, re.DOTALL):
            yield f"{braces[1]}={braces[2]}"
        elif _FLAG.match(argument) and not re.fullmatch(r"-[\w.-]+=(?!['\"])((?!\s-).)*", argument, re.DOTALL):
            try:
                yield from shlex.split(argument)
            except ValueError as error:
                raise InputError(f"Cannot read the vLLM flags {argument!r}: {str(error).lower()}.") from None
        elif argument:
            yield argument


def _canonical(spelt: str) -> str:
    head, dot, rest = spelt.partition(".")
    head = SHORT.get(head, head.replace("_", "-"))
    # vLLM accepts any unique prefix of a flag, which would get past the tables above.
    for name in (*RESERVED, *PLACEMENT, *COUNTS, "--chat-template", "--quantization", "--kv-cache-dtype", "--dtype"):
        if head in RESERVED:
            raise InputError(f"{head} cannot be passed to vLLM.", RESERVED[head])
        if name != head and name.startswith(head):
            raise InputError(f"{spelt} is not the whole name of a vLLM flag.", f"Did you mean {name}?")
    return head + dot + rest


def _opposite(name: str) -> str:
    return f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _checked(name: str, values: list[str], folder: Path) -> tuple[str, ...]:
    value = values[0] if len(values) == 1 else ""
    try:
        if name != "--chat-template" and any(map(has_credentials, values)):
            raise ValueError("its address holds a password or a token, and flags are stored with every run")
        if name == "--max-model-len" and value in ("-1", "auto"):
            raise ValueError("a candidate needs a fixed length; `dropgate fit` prints the largest that fits")
        if name in COUNTS:
            if parse_count(value) < 1:
                raise ValueError("it must be at least 1")
            return (str(parse_count(value)),)
        if name == "--gpu-memory-utilization" and not (re.fullmatch(r"\d*\.?\d+", value) and 0 < float(value) <= 1):
            raise ValueError(f"{value!r} is not a share between 0 and 1, such as 0.92")
        if name == "--cpu-offload-gb" and not re.fullmatch(r"\d*\.?\d+", value):
            raise ValueError(f"{value!r} is not a number")
        if name in JSON_OBJECTS and not isinstance(_json_or_text(value), dict):
            raise ValueError(f"{value!r} is not a JSON object")
        if name in ("--chat-template", "--dtype", "--quantization", "--kv-cache-dtype") and not value:
            raise ValueError("it takes one value")
    except ValueError as error:
        raise InputError(f"{name}: {error}.") from None
    if name == "--chat-template" and not re.search(r"\{[{%]", value):
        return (read_text(folder / Path(value).expanduser()),)
    return tuple(values)
