"""Where a checkpoint is, and which of its files vLLM needs."""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit

from dropgate.credentials import has_credentials
from dropgate.errors import InputError
from dropgate.runtime.values import Frozen

INDEX = "model.safetensors.index.json"
METADATA_PATTERNS = (
    "config.json",
    "generation_config.json",
    "params.json",
    "adapter_config.json",
    "*quant*_config.json",
    "*processor_config.json",
    INDEX,
    "tokenizer*.json",
    "tokenizer.model*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "*.py",
)
_REPO = r"[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95}"


class ModelRef(Frozen):
    """MODEL as it was typed: a folder, or a repo with an optional revision."""

    name: str
    revision: str | None = None
    is_folder: bool = False


class SourceFile(Frozen):
    name: str
    size_bytes: int
    sha256: str | None = None
    xet: bool = False
    blob: str | None = None
    """Git's id of the content."""


class Source(Frozen):
    """A repo at one commit, or a folder (no commit)."""

    name: str
    commit: str | None = None
    files: dict[str, SourceFile]
    licence: str | None = None
    gated: bool = False
    base_model: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.commit}" if self.commit else self.name

    def with_card(self, card: Mapping[str, object]) -> Self:
        """From a model card's front matter."""

        def text(key: str) -> str | None:
            value = card.get(key)
            words = [word for word in (value if isinstance(value, list) else [value]) if isinstance(word, str)]
            return ", ".join(words) or None

        licence = text("license_name") or "other" if text("license") == "other" else text("license")
        return self.model_copy(update={"licence": licence, "base_model": text("base_model")})

    @property
    def in_mistral_format(self) -> bool:
        wanted = (("params.json",), ("consolidated*.safetensors",), ("tekken.json", "tokenizer.model.v*"))
        return all(any(fnmatchcase(name, pattern) for name in self.files for pattern in one) for one in wanted)

    def metadata_files(self) -> list[str]:
        return sorted(
            name
            for name in self.files.keys() - ({INDEX} if self.in_mistral_format else set())
            if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in METADATA_PATTERNS)
        )

    def with_suffix(self, *suffixes: str) -> list[str]:
        return sorted(name for name in self.files if name.endswith(suffixes))


def stays_inside(name: str) -> bool:
    return not re.search(r"[\\\x00-\x1f]", name) and all(part not in ("", ".", "..") for part in name.split("/"))


def parse_model_ref(model: str) -> ModelRef:
    text = model.strip()
    path = Path(text).expanduser() if text.startswith("~/") else Path(text)
    if text and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        return ModelRef(name=str(path.resolve()), is_folder=True)
    if text and os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"{text} is a file.", f"Name the checkpoint's folder: {path.parent}")
    if re.match(r"https?://|(www\.)?(huggingface|hf)\.co/", text):
        return _from_url(text if "://" in text else f"https://{text}")
    if match := re.fullmatch(rf"({_REPO})/?(?:@(\S+))?", text, re.ASCII):
        return ModelRef(name=match[1], revision=match[2])
    if text.startswith(("/", ".", "~")) or text.count("/") > 1:
        raise InputError(f"There is no folder {text}.")
    raise InputError(f"{text!r} names no model.", "Give org/name, org/name@revision, a huggingface.co URL or a folder.")


def _from_url(text: str) -> ModelRef:
    if has_credentials(text):
        raise InputError("The model's address holds a password or a token.", "Leave it out, and set HF_TOKEN.")
    url = urlsplit(text)
    hosts = {"huggingface.co", "www.huggingface.co", "hf.co", urlsplit(os.environ.get("HF_ENDPOINT", "")).hostname}
    revision = r"/(?:tree|blob|resolve|commit)/(refs/pr/\d+|[^/]+)"
    match = re.fullmatch(rf"/(?!datasets/|spaces/|collections/)({_REPO})(?:{revision})?(?:/.*)?", url.path, re.ASCII)
    if url.hostname not in hosts or match is None:
        raise InputError(f"{text} is not a model's page on huggingface.co.", "For another hub, set HF_ENDPOINT.")
    return ModelRef(name=match[1], revision=unquote(match[2]) if match[2] else None)


def list_folder(folder: Path) -> dict[str, SourceFile]:
    """Two levels are enough for every layout that vLLM loads."""
    try:
        found = [*folder.iterdir(), *folder.glob("[!.]*/*")]
        sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in found if path.is_file()}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return {name: SourceFile(name=name, size_bytes=size) for name, size in sizes.items() if stays_inside(name)}
