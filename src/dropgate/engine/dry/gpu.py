"""A GPU that is not there. Only the questions that are asked of a GPU are answered; every choice stays vLLM's."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

SHAPES = {8.0: (108, 163), 8.6: (84, 99), 8.9: (142, 99), 9.0: (132, 227), 10.0: (148, 227), 12.0: (188, 99)}
"""By compute capability: multiprocessors, and KiB of shared memory for a block."""


def install(name: str, capability: float, memory_bytes: int) -> None:
    """Before vLLM is imported, since it settles on a platform then."""
    major, minor = divmod(round(capability * 10), 10)
    multiprocessors, shared_kib = SHAPES[max((known for known in SHAPES if known <= capability), default=8.0)]
    # The file that stands for the driver's library has no functions, so none may be looked up before its first call.
    sys.setdlopenflags(os.RTLD_LAZY)
    properties = SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        total_memory=memory_bytes,
        multi_processor_count=multiprocessors,
        shared_memory_per_block_optin=shared_kib * 1024,
        is_integrated=False,
    )
    _answer(torch.cuda, get_device_properties=properties, get_device_name=name, get_device_capability=(major, minor))
    _answer(torch.cuda, current_device=0, current_stream=MagicMock(), is_current_stream_capturing=False)
    _answer(torch.cuda, synchronize=None, set_stream=None, mem_get_info=(memory_bytes, memory_bytes))
    _answer(torch.accelerator, current_device_index=0, max_memory_allocated=0, empty_cache=None, synchronize=None)
    torch.cuda.Stream = torch.cuda.Event = _Idle

    platforms = import_module("vllm.platforms")
    vars(platforms).update(
        resolve_current_platform_cls_qualname=_always("vllm.platforms.cuda.NonNvmlCudaPlatform"), _current_platform=None
    )
    _answer(type(platforms.current_platform), device_count=64, is_pin_memory_available=False)
    with suppress(ImportError, AttributeError):  # Humming asks the driver itself. Earlier releases lack it.
        facts = {"sm_major": major, "sm_minor": minor, "sm_version": 10 * major + minor, "sm_count": multiprocessors}
        device = SimpleNamespace(index=0, name=name, is_ppu=False, max_smem_size=shared_kib * 1024, **facts)
        extension = SimpleNamespace(_DeviceInfo=_always(device))
        _answer(import_module("humming.device"), _get_device_info_extension=extension)


class _Idle:
    """A stream or an event."""

    def __init__(self, *_: object, **__: object) -> None:
        pass


def _always(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


def _answer(owner: object, **answers: object) -> None:
    for function, value in answers.items():
        setattr(owner, function, _always(value))
