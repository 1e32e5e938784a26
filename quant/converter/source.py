"""The source's weights as plain matrices: FP8 widened, and stacked experts taken apart."""

import json
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.utils.safetensors_load import get_checkpoint_files, get_weight_map, update_safetensors_index
from safetensors import safe_open
from safetensors.torch import save_file


class Source:
    def __init__(
        self,
        folder: Path,
        matrices: dict[str, dict[str, Any]],
        scales: dict[str, str],
        dropped: list[str],
        block: list[int] | None,
        dtype: str,
        config: dict[str, Any],
    ) -> None:
        """`dropgate/conversion/matrices.py` says what these are."""
        self.matrices, self.scales, self._block, self._config = matrices, scales, block, config
        self._dtype = getattr(torch, dtype)
        self._file_of = get_weight_map(get_checkpoint_files(folder))
        self._open: dict[str, Any] = {file: safe_open(folder / file, "pt") for file in set(self._file_of.values())}
        self.shards: dict[str, list[str]] = {file: [] for file in sorted(self._open)}
        for name in sorted(self._file_of.keys() - {*dropped}):
            self.shards[self._file_of[name]].append(name)

    def tensor(self, name: str, expert: int | None = None) -> torch.Tensor:
        values = self._stored(name, expert)
        if name not in self.scales:
            return values
        if values.ndim == 3:
            return torch.stack([self.tensor(name, each) for each in range(len(values))])
        scale = self._stored(self.scales[name], expert).float()
        if self._block:
            rows, columns = self._block
            scale = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(values), : values.shape[1]]
        return (values.float() * (scale if self._block else scale.reshape(-1, 1))).to(self._dtype)

    def matrix(self, module: str) -> torch.Tensor:
        """Outputs by inputs."""
        place = self.matrices[module]
        values = self.tensor(place["tensor"], place["expert"])
        return (values.T if place["transposed"] else values).narrow(0, place["first_row"], place["shape"][0])

    def save_widened(self, folder: Path) -> None:
        writer = Writer(folder)
        for file, names in self.shards.items():
            writer.save(file, {name: self.tensor(name) for name in names})
        writer.close()
        (folder / "config.json").write_text(json.dumps(self._config))

    def _stored(self, name: str, expert: int | None) -> torch.Tensor:
        file = self._open[self._file_of[name]]
        return file.get_tensor(name) if expert is None else file.get_slice(name)[expert]


class Writer:
    """Shards, and their index where there are several."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._bytes = folder, 0
        self._file_of: dict[str, str] = {}

    def save(self, file: str, tensors: dict[str, torch.Tensor]) -> None:
        if tensors:
            (self._folder / file).parent.mkdir(exist_ok=True)
            save_file({name: t.contiguous() for name, t in tensors.items()}, self._folder / file, {"format": "pt"})
        self._bytes += sum(tensor.nbytes for tensor in tensors.values())
        self._file_of |= dict.fromkeys(tensors, file)

    def close(self) -> None:
        if set(self._file_of.values()) != {"model.safetensors"}:
            update_safetensors_index(self._folder, self._bytes, self._file_of)
