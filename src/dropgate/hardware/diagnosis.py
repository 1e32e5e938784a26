"""Where a machine's real GPUs differ from what the site and the catalogue say of them."""

from collections.abc import Iterator, Sequence

from dropgate.config.site import Site
from dropgate.findings import Finding, note, warn
from dropgate.hardware.machine import Machine, described_machine
from dropgate.hardware.nvml import Device

BUSY_SHARE = 0.05


def discrepancies(site: Site, machine: Machine, devices: Sequence[Device]) -> Iterator[Finding]:
    described = described_machine(site, machine.name) if machine.name in site.hosts else None
    if described and _fitting(described) != _fitting(machine):
        message = f"The site gives {machine.name} {_fitting(described)}, and it has {_fitting(machine)}."
        yield warn("host-differs", message, "Other hosts plan for it from the site file: correct that.")
    if not devices:
        return
    listed = site.catalogue().gpus.get(machine.gpu)
    entry = f"{{memory_gib: {machine.spec.memory_gib:.2f}, compute_capability: {machine.spec.compute_capability}}}"
    if listed is None:
        yield note("card-unlisted", f"{machine.gpu} is not in the catalogue.", f"Add it under gpus as {entry}.")
    elif abs(listed.memory_gib / machine.spec.memory_gib - 1) > 0.01:
        message = f"{machine.gpu} is listed at {listed.memory_gib:.2f} GiB and has {machine.spec.memory_gib:.2f}."
        yield warn("card-differs", message, f"Replace it under gpus with {entry}.")
    for device in devices:
        if device.free_gib < (1 - BUSY_SHARE) * device.memory_gib:
            yield warn("card-busy", f"GPU {device.index} has {device.memory_gib - device.free_gib:.1f} GiB in use.")


def _fitting(machine: Machine) -> str:
    link = "" if machine.cards == 1 else " with NVLink" if machine.nvlink else " without NVLink"
    return f"{machine.cards} x {machine.gpu}{link}"
