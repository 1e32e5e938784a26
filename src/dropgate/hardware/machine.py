"""A host with its GPU looked up: this machine as it really is, or another as the site describes it."""

import platform
from pathlib import Path

import psutil

from dropgate.config.catalogue import GpuSpec
from dropgate.config.flags import Flags
from dropgate.config.site import Host, Site, Slot
from dropgate.hardware.nvml import visible_devices
from dropgate.runtime.values import GIB, Frozen

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Machine(Frozen):
    name: str
    host: Host = Host()
    """As the site describes it."""
    in_fleet: bool = False
    gpu: str
    spec: GpuSpec
    cards: int = 1
    nvlink: bool = False
    driver: str = ""
    cuda: str = ""
    """The newest CUDA that the driver supports."""
    visible: str = ""
    """The GPUs to use, as CUDA_VISIBLE_DEVICES takes them."""

    @property
    def role(self) -> str:
        return self.host.role

    @property
    def flags(self) -> Flags:
        return self.host.vllm_args


def this_machine(site: Site) -> Machine:
    name, host = site.this_host()
    devices = visible_devices()
    if not devices:
        spec = GpuSpec(memory_gib=_ram_gib(), compute_capability=0, memory_origin="measured")
        return Machine(name=name, host=host, in_fleet=site.is_fleet, gpu="cpu", spec=spec, driver=platform.machine())
    first = devices[0]
    alike = [device for device in devices if device.name == first.name]
    gpu = site.catalogue().match(first.name)
    measured = {"memory_gib": first.memory_gib, "compute_capability": first.compute_capability}
    known = site.catalogue().gpus[gpu].model_dump(exclude_none=True) if gpu else {}
    return Machine(
        name=name,
        host=host,
        in_fleet=site.is_fleet,
        gpu=gpu or first.name,
        spec=GpuSpec.model_validate(known | measured | {"memory_origin": "measured"}),
        cards=len(alike),
        nvlink=all(device.nvlink for device in alike),
        driver=first.driver,
        cuda=first.cuda,
        visible=",".join(str(device.index) for device in alike),
    )


def described_machine(site: Site, name: str) -> Machine | None:
    """None when the site does not say which GPU the host has."""
    host = site.hosts[name]
    if host.gpu is None:
        return None
    gpu = site.catalogue().find(host.gpu)
    spec = site.catalogue().gpus[gpu]
    nvlink = host.link == "nvlink"
    return Machine(name=name, host=host, in_fleet=site.is_fleet, gpu=gpu, spec=spec, cards=host.cards, nvlink=nvlink)


def production_machine(site: Site, slot: Slot, here: Machine) -> Machine:
    """Where the site names no host for the slot, a machine is its own production."""
    name = site.host_of(slot) or here.name
    return (name != here.name and described_machine(site, name)) or here


def _ram_gib() -> float:
    total = psutil.virtual_memory().total
    limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else "max"
    return (min(total, int(limit)) if limit.isdigit() else total) / GIB
