"""This machine's NVIDIA GPUs, read through NVML."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pynvml

from dropgate.errors import InfrastructureError
from dropgate.runtime.values import GIB, Frozen

THROTTLING = (
    pynvml.nvmlClocksEventReasonHwSlowdown
    | pynvml.nvmlClocksEventReasonHwThermalSlowdown
    | pynvml.nvmlClocksEventReasonSwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
)
"""Not the power cap, which a busy GPU always reaches."""
DRIVER_FILES = (Path("/proc/driver/nvidia/version"), Path("/dev/nvidiactl"))


class Device(Frozen):
    index: int
    uuid: str
    name: str
    memory_gib: float
    """Less what the driver reserves, as CUDA counts it."""
    free_gib: float
    compute_capability: float
    nvlink: bool
    driver: str
    cuda: str


class Reading(Frozen):
    temperature_c: float
    throttled: bool
    corrected: int
    uncorrected: int
    used_gib: float


def read_sensors(gpus: Sequence[int]) -> list[Reading]:
    """A sensor that a GPU lacks reads as zero."""
    if not gpus:
        return []
    try:
        with _session():
            return [_reading(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in gpus]
    except pynvml.NVMLError as error:
        raise InfrastructureError(f"NVML failed: {error}.") from None


def _reading(handle: Any) -> Reading:
    def ask(function: Callable[..., int], *arguments: int) -> int:
        with suppress(pynvml.NVMLError):
            return function(handle, *arguments)
        return 0

    errors = partial(ask, pynvml.nvmlDeviceGetTotalEccErrors)
    return Reading(
        temperature_c=ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        throttled=bool(ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) & THROTTLING),
        corrected=errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC),
        uncorrected=errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC),
        used_gib=pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2).used / GIB,
    )


def visible_devices() -> list[Device]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves. Empty only where there is no NVIDIA driver at all."""
    try:
        with _session():
            devices = [_device(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        if any(path.exists() for path in DRIVER_FILES):
            raise InfrastructureError(
                f"This machine has an NVIDIA driver, but NVML failed: {error}.",
                "Check nvidia-smi; after a driver upgrade, reboot.",
            ) from None
        return []
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None or not devices:
        return devices
    chosen = []
    for word in map(str.strip, wanted.split(",")):
        found = [d for d in devices if word == str(d.index) or (word.startswith("GPU-") and d.uuid.startswith(word))]
        if not found:
            break  # CUDA too ignores everything after a name that it does not know.
        chosen.append(found[0])
    if not chosen:
        raise InfrastructureError(
            f"CUDA_VISIBLE_DEVICES={wanted!r} names none of this machine's {len(devices)} GPU(s).",
            "Unset it, or name a whole GPU: the CPU engine is never used on a GPU host.",
        )
    return chosen


@contextmanager
def _session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _device(index: int) -> Device:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    return Device(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        memory_gib=(memory.total - memory.reserved) / GIB,
        free_gib=memory.free / GIB,
        compute_capability=major + minor / 10,
        nvlink=_has_nvlink(handle),
        driver=pynvml.nvmlSystemGetDriverVersion(),
        cuda=f"{cuda // 1000}.{cuda % 1000 // 10}",
    )


def _has_nvlink(handle: Any) -> bool:
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetNvLinkState(handle, link):
                return True
    return False
