"""Freeing the weights that no slot's last few versions need."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from filelock import FileLock

from dropgate import paths
from dropgate.checkpoint.downloads import delete_download, own_downloads
from dropgate.conversion.converter import measurements
from dropgate.conversion.store import MANIFEST, Manifest, folder_of
from dropgate.engine.candidate import Candidate
from dropgate.errors import InfrastructureError
from dropgate.orchestration.lock import promotion_lock
from dropgate.outcome.standing import State
from dropgate.registry.outbox import any_run_is_live, deliver_abandoned
from dropgate.registry.promotion.weights import copy_name
from dropgate.registry.slots.version import Version
from dropgate.registry.store import Registry
from dropgate.runtime.damage import read_stored
from dropgate.runtime.values import Frozen
from dropgate.serving.presence import LIVE
from dropgate.serving.service import last_served

KEEP = 3
Kind = Literal["conversion", "download", "published", "copy", "measurement"]


class Holding(Frozen):
    kind: Kind
    """`published` is in MLflow's artifact store, and a `copy` is what this host fetched from there."""
    name: str
    id: str
    size_bytes: int
    used_s: float
    needed: bool = False
    """A slot serves it, or could roll back to it, or it waits for approval."""
    freed: bool = False


def collect(registry: Registry, budget_bytes: int, *, dry_run: bool, keep: int = KEEP) -> list[Holding]:
    """Frees what was used longest ago until the rest is within the budget, or is all needed."""
    deliver_abandoned(registry)
    needed = {name for slot in registry.models.slots() for name in _needed(registry, slot, keep)}
    for run in registry.listing.search(f"tags.state = '{State.WAITING}'"):
        needed |= {*_files_of(waits)} if (waits := registry.runs.outcome(run.run_id).candidate) else set()
    holdings = sorted([*_on_this_host(), *_published(registry)], key=lambda holding: holding.used_s)
    if not dry_run and any_run_is_live():
        raise InfrastructureError("A triage is running, and may be using these files.", "Run gc when it has ended.")
    excess = sum(holding.size_bytes for holding in holdings) - budget_bytes
    decided = []
    for holding in holdings:
        freed = excess > 0 and holding.id not in needed and (dry_run or _free(registry, holding, keep))
        excess -= holding.size_bytes * freed
        decided.append(holding.model_copy(update={"needed": holding.id in needed, "freed": freed}))
    return decided


def _kept(registry: Registry, slot: str, keep: int) -> list[Version]:
    """The incumbent, what a rollback would restore, the last few in production, and any that a host still serves."""
    incumbent, served = registry.models.incumbent(slot), last_served(slot)
    numbers = {*((incumbent.version, incumbent.previous) if incumbent else ()), served and served.release.version}
    versions = sorted(registry.models.versions(slot), key=lambda version: -version.moved_s)
    return [
        version
        for age, version in enumerate(versions)
        if age <= keep or version.version in numbers or {*version.serving.values()} & {*LIVE}
    ]


def _needed(registry: Registry, slot: str, keep: int) -> Iterator[str | None]:
    for version in _kept(registry, slot, keep):
        yield from (version.weights_run, *_files_of(registry.models.candidate(version)))


def _files_of(candidate: Candidate) -> Iterator[str | None]:
    yield candidate.conversion.key if candidate.conversion else candidate.commit
    yield copy_name(candidate.digest)
    yield from (companion.commit for companion in candidate.companions)
    yield from Path(candidate.model).parts[1:]  # Given as a folder.


def _on_this_host() -> Iterator[Holding]:
    for repo, commit, size_bytes, used_s in own_downloads():
        yield Holding(kind="download", name=f"{repo}@{commit[:7]}", id=commit, size_bytes=size_bytes, used_s=used_s)
    for folder in (path for path in paths.home("conversions").iterdir() if path.is_dir()):
        made = read_stored(folder / MANIFEST, Manifest)
        name, used_s = (
            (f"{made.source} {made.recipe}", (folder / MANIFEST).stat().st_mtime) if made else ("unfinished", 0)
        )
        yield Holding(kind="conversion", name=name, id=folder.name, size_bytes=_size(folder), used_s=used_s)
    parents: dict[Kind, Path] = {"copy": paths.home("weights"), "measurement": measurements()}
    for kind, parent in parents.items():
        for path in (path for path in parent.iterdir() if path.suffix != ".lock"):
            yield Holding(kind=kind, name=path.name, id=path.name, size_bytes=_size(path), used_s=path.stat().st_mtime)


def _published(registry: Registry) -> Iterator[Holding]:
    """Also what an interrupted `gc` has half freed. A sandbox leaves them alone."""
    for slot in () if registry.site.not_trusted else registry.models.slots():
        sharing = defaultdict(list)
        for version in registry.models.versions(slot):
            sharing[version.weights_run].append(version)
        for run_id, versions in sharing.items():
            if run_id and (size_bytes := registry.runs.weights_bytes(run_id)):
                name = f"{slot} version {', '.join(str(version.version) for version in versions)}"
                used_s = max(version.moved_s for version in versions)
                yield Holding(kind="published", name=name, id=run_id, size_bytes=size_bytes, used_s=used_s)


def _size(path: Path) -> int:
    return sum(each.lstat().st_size for each in (path, *path.rglob("*")) if not each.is_dir())


def _free(registry: Registry, holding: Holding, keep: int) -> bool:
    if holding.kind == "published":
        return _unpublish(registry, holding.id, keep)
    if holding.kind == "download":
        delete_download(holding.id)
    elif holding.kind == "measurement":
        (measurements() / holding.id).unlink(missing_ok=True)
    elif holding.kind == "copy":  # A fetch under way holds this lock, and has a folder named .NAME-something.
        with FileLock(paths.home("weights") / f"{holding.id.lstrip('.').partition('-')[0]}.lock"):
            shutil.rmtree(paths.home("weights") / holding.id, ignore_errors=True)
    else:  # The manifest goes first, so that half a folder is never taken for a conversion.
        (folder_of(holding.id) / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(folder_of(holding.id))
    return True


def _unpublish(registry: Registry, run_id: str, keep: int) -> bool:
    """The versions are marked first, and under the lock, so that no rollback comes to weights that are going."""
    slot = registry.runs.outcome(run_id).slot
    with promotion_lock(slot):
        if any(version.weights_run == run_id for version in _kept(registry, slot, keep)):
            return False
        for version in registry.models.versions(slot):
            if version.weights_run == run_id:
                registry.models.note_freed(slot, version.version)
    registry.runs.delete_weights(run_id)
    return True
