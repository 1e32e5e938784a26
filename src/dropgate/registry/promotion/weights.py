"""A candidate's very bytes on any host: from the hub, or through MLflow's artifact store."""

import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from dropgate import paths
from dropgate.checkpoint.judged import in_folder, in_hub_cache
from dropgate.checkpoint.metadata import ADAPTER, Checkpoint, read_checkpoint, resolve
from dropgate.checkpoint.pull import pull
from dropgate.checkpoint.scan import holding, scan
from dropgate.checkpoint.source import ModelRef, Source, parse_model_ref
from dropgate.conversion.store import folder_of
from dropgate.engine.candidate import Candidate
from dropgate.errors import DropgateError, InfrastructureError, InputError, TransientError
from dropgate.outcome.run import Outcome
from dropgate.registry.slots.version import Version
from dropgate.registry.store import Registry
from dropgate.runtime import progress


def at_hand(registry: Registry, outcome: Outcome) -> bool:
    candidate = outcome.candidate
    if candidate is None or candidate.on_hub:
        return True
    return bool(_published(registry, outcome.slot, candidate) or own_copy(candidate))


def publish(registry: Registry, outcome: Outcome, candidate: Candidate) -> str | None:
    """The run that holds the weights. None for those that the hub holds."""
    if candidate.on_hub:
        return None
    if run_id := _published(registry, outcome.slot, candidate):
        return run_id
    if (checkpoint := own_copy(candidate)) is None:
        raise InputError(f"The weights that were judged are no longer at {_origin(candidate)}.", "Triage them again.")
    progress.say("Publishing the weights to MLflow's artifact store.")
    with holding(checkpoint, candidate.checkpoint_digest):
        registry.runs.log_weights(str(outcome.run_id), {name: checkpoint.folder / name for name in checkpoint.files})
    return outcome.run_id


def own_copy(candidate: Candidate) -> Checkpoint | None:
    """The folder that it was judged in, if that is on this host and unchanged."""
    return None if candidate.on_hub else verified(_origin(candidate), candidate)


def fetch(registry: Registry, version: Version, candidate: Candidate) -> Checkpoint:
    """Never the folder that it was judged in, which its owner may change."""
    if version.weights_run is None:
        if cached := in_hub_cache(candidate.model, str(candidate.commit), candidate.checkpoint_digest):
            return cached
        checkpoint = read_checkpoint(resolve(ModelRef(name=candidate.model, revision=candidate.commit)))
        pull(checkpoint)
        if scan(checkpoint).value != candidate.checkpoint_digest:
            raise InfrastructureError(f"The files of {candidate.model_ref} are not those that were judged.")
        return checkpoint
    folder = registry.runs.local_weights(version.weights_run) or paths.home("weights") / copy_name(candidate.digest)
    with FileLock(paths.home("weights") / f"{copy_name(candidate.digest)}.lock"):
        if not verified(folder, candidate) and folder.parent == paths.home("weights"):
            progress.say(f"Fetching the weights of version {version.version} from MLflow.")
            for leftover in (folder, *folder.parent.glob(f".{folder.name}-*")):
                shutil.rmtree(leftover, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
                registry.runs.download_weights(version.weights_run, Path(scratch)).rename(folder)
        if found := verified(folder, candidate):
            return found
    raise TransientError(
        f"The weights of version {version.version} in MLflow do not have the digest that was judged.",
        f"Check the artifacts of run {version.weights_run}.",
    )


def check_obtainable(registry: Registry, candidate: Candidate, weights_run: str | None, what: str) -> None:
    """Before the alias moves to it. Nothing large is fetched or read."""
    try:
        for name, commit in [(candidate.model, candidate.commit)] * candidate.on_hub + _on_hub(candidate):
            if not in_hub_cache(name, str(commit), None, _any_weights):
                _any_weights(resolve(ModelRef(name=name, revision=commit)))
    except DropgateError as error:
        kind = InputError if isinstance(error, InputError) else InfrastructureError
        message = f"The weights of {what} are not in this host's cache, and the hub does not give them. {error.message}"
        raise kind(message, "Run this on a host that has them, or triage the model as it is now.") from error
    if weights_run and not _is_whole(registry, weights_run, candidate):
        message = f"The weights of {what} are no longer whole in the artifacts of run {weights_run}."
        raise InputError(message, f"Restore them, or triage {candidate.model} again.")


def _on_hub(candidate: Candidate) -> list[tuple[str, str | None]]:
    return [(parse_model_ref(each.name).name, each.commit) for each in candidate.companions if each.commit]


def _any_weights(source: Source) -> Checkpoint:
    return read_checkpoint(source, adapter=ADAPTER in source.files and "config.json" not in source.files)


def _is_whole(registry: Registry, weights_run: str, candidate: Candidate) -> bool:
    if folder := registry.runs.local_weights(weights_run):
        return in_folder(folder, None) is not None
    return bool(
        registry.runs.weights_bytes(weights_run) or in_folder(paths.home("weights") / copy_name(candidate.digest), None)
    )


def verified(folder: Path, candidate: Candidate) -> Checkpoint | None:
    return in_folder(folder, candidate.checkpoint_digest)


def _origin(candidate: Candidate) -> Path:
    return folder_of(candidate.conversion.key) if candidate.conversion else Path(candidate.model)


def _published(registry: Registry, slot: str, candidate: Candidate) -> str | None:
    return next((version.weights_run for version in publishers(registry, slot, candidate)), None)


def publishers(registry: Registry, slot: str, candidate: Candidate) -> list[Version]:
    """The slot's versions through which these weights can be fetched."""
    versions = registry.models.versions(slot)
    return [v for v in versions if v.digest == candidate.digest and v.weights_run and not v.weights_freed]


def copy_name(digest: str) -> str:
    """Of the folder, under the home's `weights`, that a host fetches them to."""
    return digest[:32]
