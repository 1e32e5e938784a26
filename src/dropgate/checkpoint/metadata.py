"""Everything about a checkpoint that can be read without its weights."""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import yaml

from dropgate.checkpoint.config import Json, main_config
from dropgate.checkpoint.headers import LFS_POINTER, Shard, Tensor, read_shard
from dropgate.checkpoint.source import INDEX, ModelRef, Source, list_folder
from dropgate.errors import InputError
from dropgate.runtime.values import MIB, fingerprint

MAX_METADATA_BYTES = 256 * MIB
MAX_CONFIG_BYTES = 32 * MIB
GONE = "gone"
ADAPTER = "adapter_model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    folder: Path
    """Holds the metadata files now, and the weights after the pull."""
    documents: Mapping[str, Json]
    """The configs and the index, by file name."""
    unreadable: Mapping[str, str]
    shards: tuple[Shard, ...]
    stamps: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Of a folder's files, from before any was read."""

    @property
    def config(self) -> Json:
        return main_config(self.documents)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for shard in self.shards for name, tensor in shard.tensors.items()}

    @property
    def weight_map(self) -> Mapping[str, str]:
        return _weight_map(self.documents)

    @property
    def whole(self) -> bool:
        """Every weights file that the index or the files' own numbering promises is there, with a readable header."""
        promised = {int(match[1]) for shard in self.shards if (match := re.search(r"-of-(\d{1,6})\.", shard.name))}
        present = {shard.name for shard in self.shards if shard.tensors}
        if self.weight_map:
            return present == set(self.weight_map.values())
        return len(present) == len(self.shards) >= max(promised, default=1)

    @property
    def files(self) -> list[str]:
        """What gets pulled, digested and served."""
        return [*self.source.metadata_files(), *(shard.name for shard in self.shards)]

    @property
    def metadata_digest(self) -> str:
        files = {name: self.folder / name for name in self.source.metadata_files()}
        return fingerprint({name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()})

    def linked_into(self, view: Path) -> Path:
        """A folder of the files that were checked and digested, with nothing that happens to lie beside them."""
        for name in self.files:
            (view / name).parent.mkdir(parents=True, exist_ok=True)
            link = (view / name).with_name(f".{secrets.token_hex(8)}")  # An engine may be reading this view.
            link.symlink_to((self.folder / name).resolve())
            link.replace(view / name)
        return view


def resolve(model_ref: ModelRef) -> Source:
    if not model_ref.is_folder:
        from dropgate.checkpoint import hub  # Here, so that a folder does not pay for the hub client's import.

        return hub.resolve(model_ref)
    source = Source(name=model_ref.name, files=list_folder(Path(model_ref.name)))
    beside = (*source.metadata_files(), *source.with_suffix(".safetensors", ".gguf", ".bin", ".pt", ".pth"))
    if not any("/" not in name and not name.endswith(".py") for name in beside):
        inner = next((name.partition("/")[0] for name in source.files if name.endswith("/config.json")), None)
        fix = f"Did you mean {Path(source.name, inner)}?" if inner else ""
        raise InputError(f"{source.name} holds no checkpoint: it has neither config.json nor weights.", fix)
    return source.with_card(front_matter(Path(source.name, "README.md"))) if "README.md" in source.files else source


def front_matter(readme: Path) -> Json:
    match = re.match(r"\ufeff?---\r?\n(.*?)\n---", _read_file(readme, 0, MIB).decode("utf-8", "replace"), re.DOTALL)
    try:
        card = yaml.load(match[1], yaml.BaseLoader) if match else {}
    except (yaml.YAMLError, RecursionError):
        return {}
    return card if isinstance(card, dict) else {}


def read_checkpoint(source: Source, *, tokenizer: bool = True, adapter: bool = False) -> Checkpoint:
    """Fetches the small files and the tensor headers. Without `tokenizer`, only the configs.

    An adapter's weights are no part of a model, and are read only when asked for."""
    names = [name for name in source.metadata_files() if tokenizer or _is_document(name)]
    unreadable = {
        name: f"it has {source.files[name].size_bytes:,} bytes, past the limit of {limit // MIB} MiB"
        for name in names
        if source.files[name].size_bytes > (limit := _limit_bytes(name))
    }
    names = [name for name in names if name not in unreadable]
    folder = Path(source.name)
    stamps = {} if source.commit else {name: stamp_of(folder / name) for name in source.files}
    with ThreadPoolExecutor(8) as pool:
        if source.commit:
            from dropgate.checkpoint import hub

            folder = hub.snapshot_folder(source.name, source.commit)
            list(pool.map(partial(_fetch_whole, source), names))
        documents = {}
        for name in names:
            if _read_file(folder / name, 0, len(LFS_POINTER)) == LFS_POINTER:
                unreadable[name] = "it is a Git LFS pointer; run `git lfs pull`"
            elif _is_document(name):
                try:
                    documents[name] = _parse_document(_read_file(folder / name, 0, -1))
                except (ValueError, RecursionError) as error:
                    unreadable[name] = str(error)
        weights = sorted(source.files.keys() & {ADAPTER}) if adapter else _shard_names(source, documents)
        shards = tuple(pool.map(partial(_read_header, source, folder), weights))
    return Checkpoint(source, folder, documents, unreadable, shards, stamps)


def stamp_of(path: Path) -> str:
    """Changes with every write to the file, or of another in its place: ctime cannot be set back."""
    try:
        stat = path.stat()
    except OSError:
        return GONE
    return fingerprint(path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def read_folder(folder: Path) -> Checkpoint:
    return read_checkpoint(resolve(ModelRef(name=str(folder), is_folder=True)))


def _is_document(name: str) -> bool:
    return name.endswith("config.json") or name in (INDEX, "params.json", "chat_template.json")


def _limit_bytes(name: str) -> int:
    return MAX_CONFIG_BYTES if _is_document(name) and name != INDEX else MAX_METADATA_BYTES


def _parse_document(data: bytes) -> Json:
    # As strictly as transformers reads it, which refuses a byte-order mark.
    document = json.loads(data.decode("utf-8"))
    if not isinstance(document, dict):
        raise ValueError("it is not a JSON object")
    return document


def _fetch_whole(source: Source, name: str) -> None:
    from dropgate.checkpoint import hub

    if hub.download(source, name).stat().st_size != source.files[name].size_bytes:
        hub.download(source, name, again=True)


def _weight_map(documents: Mapping[str, Json]) -> Mapping[str, str]:
    listed = documents.get(INDEX, {}).get("weight_map")
    return {name: str(file) for name, file in listed.items()} if isinstance(listed, dict) else {}


def _shard_names(source: Source, documents: Mapping[str, Json]) -> list[str]:
    if source.in_mistral_format:  # vLLM prefers it to the same weights in transformers' format.
        return [name for name in source.with_suffix(".safetensors") if name.startswith("consolidated")]
    if indexed := set(_weight_map(documents).values()):
        return sorted(name for name in indexed & source.files.keys() if name.endswith(".safetensors"))
    names = [name for name in source.with_suffix(".safetensors") if "/" not in name and "adapter" not in name]
    return [name for name in names if not name.startswith("consolidated")] or names


def _read_header(source: Source, folder: Path, name: str) -> Shard:
    size_bytes = source.files[name].size_bytes
    if (folder / name).exists():
        shard = read_shard(name, min(size_bytes, (folder / name).stat().st_size), partial(_read_file, folder / name))
        if not (shard.problem and source.commit):  # A damaged copy in the cache is not the model's fault.
            return shard
    from dropgate.checkpoint import hub

    return read_shard(name, size_bytes, partial(hub.read_range, source, name))


def _read_file(path: Path, start: int, length: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
