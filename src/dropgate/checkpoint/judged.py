"""Finding again the very files that were judged. A publisher may rewrite or remove a repo, so the cache comes first."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dropgate.checkpoint.metadata import Checkpoint, read_checkpoint, resolve
from dropgate.checkpoint.source import ModelRef, Source
from dropgate.errors import FilesChangedError, InputError

Reader = Callable[[Source], Checkpoint]


def in_folder(folder: Path, digest: str | None, read: Reader = read_checkpoint) -> Checkpoint | None:
    """If it is whole, and has that digest where one is given."""
    from dropgate.checkpoint.scan import scan  # Here, so that `fit` does not pay for NumPy's import.

    with suppress(InputError, FilesChangedError):
        if folder.is_dir():
            checkpoint = read(resolve(ModelRef(name=str(folder), is_folder=True)))
            return checkpoint if checkpoint.whole and (digest is None or scan(checkpoint).value == digest) else None
    return None


def in_hub_cache(name: str, commit: str, digest: str | None, read: Reader = read_checkpoint) -> Checkpoint | None:
    """As a folder, so that nothing which is done with it asks the hub."""
    from dropgate.checkpoint import downloads, hub

    if found := in_folder(hub.snapshot_folder(name, commit), digest, read):
        downloads.note_use(name, commit)
    return found
