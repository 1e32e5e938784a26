"""GPUs that are not there."""

from types import SimpleNamespace

import pynvml

MIB = 2**20


def fake_gpus(monkeypatch, name="NVIDIA H100 NVL", count=2, total_mib=95830, capability=(9, 0), nvlink=True):
    def link_state(_handle, link):
        if not nvlink or link > 11:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return 1

    memory = SimpleNamespace(total=total_mib * MIB, reserved=496 * MIB, free=(total_mib - 500) * MIB, used=4 * MIB)
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: count,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMemoryInfo": lambda _handle, version: memory,
        "nvmlDeviceGetCudaComputeCapability": lambda _handle: capability,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}abc",
        "nvmlDeviceGetName": lambda _handle: name,
        "nvmlDeviceGetNvLinkState": link_state,
        "nvmlSystemGetDriverVersion": lambda: "590.48",
        "nvmlSystemGetCudaDriverVersion": lambda: 13010,
    }
    for function, answer in answers.items():
        monkeypatch.setattr(pynvml, function, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return memory
