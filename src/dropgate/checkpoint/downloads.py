"""This home's share of the hub's cache, which other programs and other homes use too."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants

from dropgate import paths
from dropgate.checkpoint.hub import repo_folder
from dropgate.runtime.values import fingerprint


def note_use(name: str, commit: str, *, fetched: bool = False) -> None:
    """The home notes what it fetched, and the cache which homes have used it."""
    mark = paths.home("pulled") / commit
    if fetched or mark.exists():
        mark.write_text(name)
    with suppress(OSError):  # Nobody frees anything in a cache that is read-only.
        (users := _users(name, commit)).mkdir(parents=True, exist_ok=True)
        (users / fingerprint(paths.home().resolve())[:16]).write_bytes(bytes(paths.home().resolve()))


def own_downloads() -> Iterator[tuple[str, str, int, float]]:
    """What this home fetched and no other has used: each one's repo, commit, size in bytes and time of last use."""
    marks = {mark.name: mark for mark in paths.home("pulled").iterdir()}
    for repo in (
        hf.scan_cache_dir(constants.HF_HUB_CACHE).repos if marks and Path(constants.HF_HUB_CACHE).exists() else ()
    ):
        for revision in repo.revisions:
            if (commit := revision.commit_hash) in marks and not _used_elsewhere(repo.repo_id, commit):
                yield repo.repo_id, commit, revision.size_on_disk, marks[commit].stat().st_mtime


def delete_download(commit: str) -> None:
    """Files that another revision shares are kept."""
    hf.scan_cache_dir(constants.HF_HUB_CACHE).delete_revisions(commit).execute()
    (paths.home("pulled") / commit).unlink(missing_ok=True)


def _users(name: str, commit: str) -> Path:
    return repo_folder(name) / "dropgate-homes" / commit


def _used_elsewhere(name: str, commit: str) -> bool:
    homes = (Path(os.fsdecode(note.read_bytes())) for note in _users(name, commit).glob("*"))
    return any(os.path.isdir(home / "pulled") and not home.samefile(paths.home()) for home in homes)  # noqa: PTH112
