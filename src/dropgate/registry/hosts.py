"""Whether a fleet's hosts have the same site file and the same dropgate. Each says what it has in a tag of one run."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal

from dropgate.config.site import Site, site_path
from dropgate.findings import Finding, some, warn
from dropgate.outcome.standing import in_utc
from dropgate.registry.store import Registry
from dropgate.runtime.build import build
from dropgate.runtime.values import Frozen, fingerprint

RUN = "hosts"
DEPLOYED = "deployed"
"""Stands for the host that last ran `deploy`, as it was then. It breaks a tie."""
WORKERS_WORD_S = 300
"""A worker runs the code that it started with, so while it speaks, a command's word on the version does not count."""


class Copy(Frozen):
    format: Literal[1] = 1
    build: str
    sections: dict[str, str]
    """A digest of each part of the site, as it was read: comments, spelling and its folder make no difference."""
    at_s: float
    worker: bool = False


def own_copy(site: Site, *, worker: bool = False) -> Copy:
    parts = site.model_dump(mode="json", exclude_defaults=True, exclude={"format"})
    for name in ("slots", "hosts"):
        parts |= {f"{name}.{key}": value for key, value in parts.pop(name, {}).items()}
    folder = json.dumps(f"{site_path().parent}/")[:-1]
    texts = {name: json.dumps(value, sort_keys=True).replace(folder, '"') for name, value in parts.items()}
    sections = {name: fingerprint(text)[:8] for name, text in texts.items()}
    return Copy(build=build(), sections=sections, at_s=time.time(), worker=worker)


def tell(registry: Registry, site: Site, *, worker: bool = False, deploying: bool = False) -> None:
    if site.hosts and not site.not_trusted:
        copy = own_copy(site, worker=worker).model_dump_json()
        registry.shared.set_tag(RUN, DEPLOYED if deploying else f"host_{site.this_host()[0]}", copy)


def compare_hosts(registry: Registry, site: Site) -> list[Finding]:
    """It also tells the others what this host has."""
    told = {name: Copy.model_validate_json(text) for name, text in registry.shared.tags(RUN).items()}
    here, own = site.this_host()[0], own_copy(site)
    if (said := told.get(f"host_{here}")) and said.worker and time.time() - said.at_s < WORKERS_WORD_S:
        own = own.model_copy(update={"build": said.build})
    else:
        tell(registry, site)
    members = [name for name, host in site.hosts.items() if host.role != "sandbox"]
    copies = {name: told[f"host_{name}"] for name in members if f"host_{name}" in told}
    return list(differences(copies | ({here: own} if here in members else {}), told.get(DEPLOYED)))


def differences(copies: Mapping[str, Copy], deployed: Copy | None) -> Iterator[Finding]:
    """The fleet's is what most hosts have."""
    votes = [*filter(None, [deployed]), *sorted(copies.values(), key=lambda copy: copy.at_s)]
    if not copies:
        return
    usual_build = Counter(copy.build for copy in votes).most_common(1)[0][0]
    usual = dict(Counter(tuple(sorted(copy.sections.items())) for copy in votes).most_common(1)[0][0])
    for name, copy in copies.items():
        if parts := sorted({part for part, _ in copy.sections.items() ^ usual.items()}):
            message = f"The site file of {name} differs from the fleet's in {some(parts)}, as of {in_utc(copy.at_s)}."
            yield warn("site-differs", message, "Copy one file to every host, then run `dropgate deploy`.")
        if copy.build != usual_build:
            message = f"{name} runs dropgate {copy.build} and the fleet {usual_build}, as of {in_utc(copy.at_s)}."
            yield warn("version-differs", message, "Upgrade all hosts together, and restart their workers.")
