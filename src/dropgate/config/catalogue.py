"""The GPUs that dropgate knows, and matching their names as people type them."""

import functools
import re
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field

from dropgate import paths
from dropgate.config.files import Section, load_yaml, suggest
from dropgate.config.schemes import FP8, NVFP4
from dropgate.errors import InputError

Origin = Literal["measured", "inferred", "datasheet"]
_FILLER = {"nvidia", "geforce", "tesla", "gpu", "generation", "edition"}


class GpuSpec(Section):
    memory_gib: float = Field(gt=0)
    """The total that CUDA reports, which vLLM multiplies by the utilisation. It is less than nvidia-smi's."""
    compute_capability: float = Field(ge=0)
    memory_origin: Origin = "datasheet"
    nvlink_cards: int = 1
    """The most GPUs that NVLink can join."""
    bandwidth_gb_s: float | None = None
    power_w: float | None = None
    names: tuple[str, ...] = ()

    @property
    def is_cpu(self) -> bool:
        return self.compute_capability == 0

    @property
    def native_fp8(self) -> bool:
        return self.compute_capability >= FP8.native_capability

    @property
    def native_fp4(self) -> bool:
        return self.compute_capability >= NVFP4.native_capability


def _key(name: str) -> str:
    return "".join(word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in _FILLER)


class Catalogue(Section):
    format: Literal[1] = 1
    gpus: dict[str, GpuSpec]

    @classmethod
    @functools.cache
    def shipped(cls) -> Self:
        return load_yaml(paths.bundled("configs", "gpus.yaml"), cls)

    def extended(self, more: Mapping[str, GpuSpec]) -> Self:
        return self.model_copy(update={"gpus": self.gpus | dict(more)})

    def match(self, name: str) -> str | None:
        for gpu, spec in reversed(self.gpus.items()):
            if _key(name) in map(_key, (gpu, *spec.names)):
                return gpu
        return None

    def find(self, name: str) -> str:
        """The id of the GPU that `name` means."""
        if gpu := self.match(name):
            return gpu
        fix = f"{suggest(name, self.gpus)} Add other GPUs under gpus in the site file."
        raise InputError(f"There is no GPU {name!r} in the catalogue.", fix)
