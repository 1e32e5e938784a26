"""A slot's pass criteria, as one fingerprint (a run's `terms`). A pass counts only under those in force."""

import hashlib
from pathlib import Path

from dropgate.config.files import check_file
from dropgate.config.messages import image_files
from dropgate.config.rows import MAX_DATA_BYTES
from dropgate.config.site import Site, Slot, site_path
from dropgate.errors import InputError
from dropgate.evaluation.dataset.task_files import task_files
from dropgate.evaluation.suite import find_suite, load_suite
from dropgate.gate.standard import DEFAULT_TOLERANCE_POINTS
from dropgate.runtime.values import fingerprint


def criteria_of(slot: Slot, site: Site) -> str:
    """Changes when a verdict for this slot could: with its needs, flags, policy, suite or the suite's own items."""
    path = find_suite(slot.suite, site_path().parent)
    own = [task.file for task in load_suite(path).tasks if task.file and task.file.exists()]
    for file in own:
        check_file(file, MAX_DATA_BYTES)
    files = [path, *own, *(image for file in own for image in image_files(file))]
    settings = slot.model_dump(exclude={"port", "load", "policy", "budget"}, exclude_defaults=True)
    policy = slot.policy.model_dump(exclude={"approval", "sweep_promotes", "drop_points"}, exclude_defaults=True)
    wider = wider_criteria(slot, site)
    return fingerprint(settings, policy, list(map(_digest, files)), *filter(None, [wider]))[:32]


def wider_criteria(slot: Slot, site: Site) -> dict[str, object]:
    """What lies outside the slot and its suite file. Only what is set counts, so fingerprints stay stable."""
    host = site.hosts.get(site.host_of(slot) or "")
    catalogue = site.catalogue() if host and host.gpu else None
    suite = load_suite(find_suite(slot.suite, site_path().parent))
    lacks_margins = any(task.blocking and not (task.margin_points or task.margin_percent) for task in suite.tasks)
    parts: dict[str, object] = {
        "allow": site.allow.model_dump(exclude_defaults=True),
        "production": host and host.model_dump(include={"cards", "link", "vllm_args"}, exclude_defaults=True),
        "card": catalogue and host and catalogue.gpus[catalogue.find(str(host.gpu))].model_dump(),
        "tasks": [_digest(file) for file in task_files(suite)],
        "tolerance": slot.policy.drop_points or DEFAULT_TOLERANCE_POINTS * lacks_margins,
    }
    return {name: value for name, value in parts.items() if value}


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
