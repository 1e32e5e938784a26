"""What each layer is fed on the calibration data: its largest input, and each input channel's mean square.

This is all that rounding to nearest needs of the data. llm-compressor's own pipeline runs every sample alone and twice,
and every expert whole on every token. Here samples go once, in batches, and an expert stops before its last matrix.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.offload import set_onload_device
from llmcompressor.modeling.moe.linear_experts import LinearExperts2D
from safetensors.torch import save_file

from converter.job import DEVICE, Job, told
from converter.names import layers_of

BATCH_TOKENS = 32768 if DEVICE.type == "cuda" else 2048
"""The weights cross to the card once for each batch."""


class _Seen(Exception):
    """An expert's last matrix has been shown its input."""


class Observer:
    def __init__(self) -> None:
        self.largest: dict[str, torch.Tensor] = {}
        self.squares: dict[str, torch.Tensor] = {}
        self.real = torch.empty(0)
        """Which of the batch's tokens are not padding."""
        self._shown: tuple[torch.Tensor, ...] = ()
        """What all of a layer's experts are being shown, and its summary."""

    def see(self, name: str, of_expert: bool, _: Any, args: tuple[torch.Tensor, ...]) -> None:
        if not of_expert:
            largest, squares = _summary(self._without_padding(args[0]))
        elif self._shown:
            largest, squares = self._shown[1:] if args[0] is self._shown[0] else _summary(args[0])
        else:
            return
        self.largest[name] = torch.maximum(largest, self.largest.get(name, largest))
        self.squares[name] = squares + self.squares.get(name, 0)

    def show_every_expert(self, experts: Any, args: tuple[torch.Tensor, ...]) -> None:
        """Every token, so that an expert which this data never reaches has its scales too."""
        rows = self._without_padding(args[0])
        if args[0].numel() > len(self.real) * rows.shape[1]:  # Llama 4 passes a copy for each expert, nearly all zero.
            rows = rows[rows.any(-1)]
        self._shown = rows, *_summary(rows)
        try:
            for expert in list(experts)[: experts.num_experts]:
                with expert.down_proj.register_forward_pre_hook(_stop), suppress(_Seen):
                    expert(rows)
        finally:
            self._shown = ()

    def _without_padding(self, values: torch.Tensor) -> torch.Tensor:
        rows = values.reshape(-1, values.shape[-1])
        copies, odd = divmod(len(rows), len(self.real))
        return rows if odd else rows[self.real.repeat(copies)]


def _summary(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return rows.abs().amax(), torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32) ** 2


def _stop(*_: object) -> None:
    raise _Seen


def measure(job: Job) -> None:
    model, observer = job.model, Observer()
    set_onload_device(model, DEVICE)
    stacks = [module for module in model.modules() if isinstance(module, LinearExperts2D)]
    in_experts = {layer for stack in stacks for layer in stack.modules()}
    no_logits = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}

    def feed(batch: list[list[int]]) -> None:
        ids, real = padded(batch)
        observer.real = real.flatten()
        try:
            model(input_ids=ids, use_cache=False, **no_logits)
            return
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        feed(batch[::2])
        feed(batch[1::2])

    with ExitStack() as hooks:
        for name, layer in layers_of(job).items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(observer.see, name, layer in in_experts)))
        for stack in stacks:
            hooks.enter_context(stack.register_forward_pre_hook(observer.show_every_expert))
        for batch in told("calibrating", list(batches(job.samples, BATCH_TOKENS))):
            feed(batch)
    tokens = sum(map(len, job.samples))
    found = {f"{name}.largest": value.cpu().clone() for name, value in observer.largest.items()}
    found |= {f"{name}.squares": (value / tokens).bfloat16().cpu() for name, value in observer.squares.items()}
    save_file(found, f"{job.inputs_file}.partial")
    Path(f"{job.inputs_file}.partial").rename(job.inputs_file)


def batches(samples: list[list[int]], tokens: int) -> Iterator[list[list[int]]]:
    """Of like lengths, so that little is padding."""
    left = sorted(samples, key=len, reverse=True)
    while left:
        count = max(tokens // len(left[0]), 1)
        yield left[:count]
        del left[:count]


def padded(batch: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens, and which are real. Padding is on the right, where nothing attends to it, so it needs no mask."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in batch], True, -1).to(DEVICE)
    return ids.clamp(min=0), ids >= 0
