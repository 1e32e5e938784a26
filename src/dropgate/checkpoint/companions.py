"""Checkpoints that vLLM's flags name beside the model: a draft for speculative decoding, and LoRA adapters."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from dropgate.checkpoint.judged import in_hub_cache
from dropgate.checkpoint.metadata import Checkpoint, read_checkpoint, resolve
from dropgate.checkpoint.source import Source, parse_model_ref
from dropgate.config.flags import Flags
from dropgate.errors import InputError

DRAFT_CONFIG, DRAFT, ADAPTERS = "--speculative-config", "--spec-model", "--lora-modules"
Companions = Mapping[str, Checkpoint]
"""By the name that the flags give."""
Pin = tuple[str | None, str | None]
"""A commit and a digest."""


def companions_named(flags: Flags) -> list[str]:
    return [*filter(None, [_draft(flags)]), *(each["path"] for each in _adapters(flags))]


def adapter_names(flags: Flags) -> set[str]:
    """By which clients ask for them."""
    return {str(each.get("name")) for each in _adapters(flags)}


def drafts_for_itself(flags: Flags) -> bool:
    """With its own MTP layers, as vLLM does when it is given no other model and no other method."""
    config = flags.mapping(DRAFT_CONFIG)
    method = config.get("method") or flags.text("--spec-method")
    return not _draft(flags) and ("mtp" in str(method) if method else bool(config) or "--spec-tokens" in flags)


def read_companions(flags: Flags, pins: Mapping[str, Pin] | None = None) -> Companions:
    """Their metadata. `pins` has those that have been judged."""

    def read(source: Source, *, adapter: bool) -> Checkpoint:
        # The site allows the model's code, if any, and vLLM would take that to cover these too.
        files = {file: facts for file, facts in source.files.items() if not file.endswith(".py")}
        return read_checkpoint(source.model_copy(update={"files": files}), adapter=adapter)

    found = {}
    for name in companions_named(flags):
        model_ref, drafts = parse_model_ref(name), name == _draft(flags)
        revision = flags.mapping(DRAFT_CONFIG).get("revision") if drafts else None
        (commit, digest), reader = (pins or {}).get(name, (None, None)), partial(read, adapter=not drafts)
        cached = in_hub_cache(model_ref.name, commit, digest, reader) if commit else None
        pinned = model_ref.model_copy(update={"revision": commit or revision or model_ref.revision})
        found[name] = cached or reader(resolve(pinned))
        if not found[name].whole or found[name].unreadable or any(shard.problem for shard in found[name].shards):
            raise InputError(f"The flags name {name}, which is not a whole checkpoint in safetensors.")
    return found


def at_folders(flags: Flags, folders: Mapping[str, Path]) -> Flags:
    """The same flags for an engine that is offline."""
    if (draft := _draft(flags)) in folders and DRAFT in flags:
        flags |= Flags.of(spec_model=folders[draft])
    elif draft in folders:
        config = flags.mapping(DRAFT_CONFIG) | {"model": str(folders[draft])}
        config.pop("revision", None)
        flags = flags.with_mapping(DRAFT_CONFIG, config)
    if adapters := [each | {"path": str(folders.get(each["path"], each["path"]))} for each in _adapters(flags)]:
        flags |= Flags(given={ADAPTERS: tuple(map(json.dumps, adapters))})
    return flags


def _draft(flags: Flags) -> str:
    """Methods with no checkpoint, such as ngram, stand in the same place."""
    name = str(flags.text(DRAFT) or flags.mapping(DRAFT_CONFIG).get("model") or "")
    return name if "/" in name or (name and Path(name).is_dir()) else ""


def _adapters(flags: Flags) -> list[dict[str, str]]:
    found = []
    for given in flags.given.get(ADAPTERS, ()):
        try:
            name, _, path = given.partition("=")
            found.append(json.loads(given) if given.startswith("{") else {"name": name, "path": path})
            if not isinstance(found[-1]["path"], str) or not found[-1]["path"]:
                raise ValueError(given)
        except (ValueError, KeyError):
            raise InputError(f"{ADAPTERS}: {given!r} is neither NAME=PATH nor a JSON object with a path.") from None
    return found
