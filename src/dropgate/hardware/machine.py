"""A host with its card looked up: this machine as it really is, or another as the site describes it."""

import os
import platform
import socket
from pathlib import Path

import psutil

from dropgate.config.files import suggest
from dropgate.config.site import Host, Site
from dropgate.engine.flags import Flags
from dropgate.errors import InputError
from dropgate.hardware.catalogue import Card
from dropgate.hardware.nvml import visible_devices
from dropgate.values import GIB, Frozen

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Machine(Frozen):
    name: str
    role: str = "bench"
    gpu: str
    card: Card
    cards: int = 1
    nvlink: bool = False
    flags: Flags = Flags()
    driver: str = ""
    visible: str = ""
    """The cards to use, as CUDA_VISIBLE_DEVICES takes them."""


def this_machine(site: Site) -> Machine:
    named = os.environ.get("DROPGATE_HOST")
    if named and named not in site.hosts:
        raise InputError(f"DROPGATE_HOST names the unknown host {named!r}.", suggest(named, site.hosts))
    name = named or socket.gethostname().partition(".")[0]
    host = site.hosts.get(name, Host())
    devices = visible_devices()
    if not devices:
        card = Card(memory_gib=_ram_gib(), compute_capability=0, memory_origin="measured")
        return Machine(name=name, role=host.role, gpu="cpu", card=card, flags=host.vllm_args, driver=platform.machine())
    first = devices[0]
    alike = [device for device in devices if device.name == first.name]
    gpu = site.catalogue().match(first.name)
    measured = {"memory_gib": first.memory_gib, "compute_capability": first.compute_capability}
    known = site.catalogue().gpus[gpu].model_dump(exclude_none=True) if gpu else {}
    return Machine(
        name=name,
        role=host.role,
        gpu=gpu or first.name,
        card=Card.model_validate(known | measured | {"memory_origin": "measured"}),
        cards=len(alike),
        nvlink=all(device.nvlink for device in alike),
        flags=host.vllm_args,
        driver=first.driver,
        visible=",".join(str(device.index) for device in alike),
    )


def described_machine(site: Site, name: str) -> Machine | None:
    """None when the site does not say which card the host has."""
    host = site.hosts[name]
    if host.gpu is None:
        return None
    gpu = site.catalogue().find(host.gpu)
    card = site.catalogue().gpus[gpu]
    nvlink = host.link == "nvlink"
    return Machine(name=name, role=host.role, gpu=gpu, card=card, cards=host.cards, nvlink=nvlink, flags=host.vllm_args)


def _ram_gib() -> float:
    total = psutil.virtual_memory().total
    limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else "max"
    return (min(total, int(limit)) if limit.isdigit() else total) / GIB
