"""The ways in which an NVFP4 checkpoint is computed. They give different answers from the same file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from dropgate.config.catalogue import GpuSpec
from dropgate.config.flags import Flags
from dropgate.findings import Finding, hold, note
from dropgate.hardware.machine import Machine

KernelPath = Literal["native", "weights-only", "emulated"]
DESCRIBED = {
    "native": "native W4A4",
    "weights-only": "the weights-only path",
    "emulated": "emulated arithmetic",
    None: "kernels that dropgate cannot place",
}


def rounds_activations(tensor_names: Iterable[str]) -> bool:
    """Whether an NVFP4 checkpoint is W4A4. ModelOpt's FP8 layers have an input_scale too, but no weight_scale_2."""
    names = set(tensor_names)
    return any(
        name.endswith("input_global_scale") or (name.endswith("input_scale") and f"{name[:-11]}weight_scale_2" in names)
        for name in names
    )


def expected_path(machine: Machine, flags: Flags, tensor_names: Iterable[str]) -> KernelPath:
    """A guess, for where there is no dry boot."""
    if machine.spec.is_cpu:
        return "emulated"
    forced = flags.text("--linear-backend") == "marlin"
    return "native" if machine.spec.native_fp4 and rounds_activations(tensor_names) and not forced else "weights-only"


def flags_to_match(bench: Machine, production: Machine, *, experts: bool) -> Flags:
    """Makes a Blackwell bench compute what an older production GPU will. They pin production's kernel too."""
    if not bench.spec.native_fp4 or production.spec.native_fp4 or production.spec.is_cpu:
        return Flags()
    return Flags.of(linear_backend="marlin", moe_backend="marlin" if experts else None)


def observed_path(kernels: Sequence[str], machine: Machine, w4a4: bool = True) -> KernelPath | None:
    """From a log's kernels, of which only some are NVFP4's. Humming's experts know the format as float4e2m1."""
    named = [k for k in kernels if re.search("nvfp4|w=float4e2m1", k, re.IGNORECASE) and not k.startswith("attention")]
    return path_of(named, machine, w4a4)


def path_of(nvfp4_kernels: Iterable[str], machine: Machine, w4a4: bool) -> KernelPath | None:
    """None for no kernel, or for kernels of several paths."""
    paths = {_path(kernel.lower(), machine.spec, w4a4) for kernel in nvfp4_kernels}
    return paths.pop() if len(paths) == 1 else None


def _path(kernel: str, spec: GpuSpec, w4a4: bool) -> KernelPath:
    if re.search("emulation|cpu", kernel):
        return "emulated"
    if re.search("marlin|a16|a=none", kernel) or not spec.native_fp4:
        return "weights-only"
    if re.search("a=(nvfp4|float4)|flashinferb12xexperts|hadamard", kernel):  # Whatever the checkpoint has.
        return "native"
    # Humming's experts keep 16-bit activations, and so do its linear layers before sm_120.
    declined = "humming" in kernel and ("experts" in kernel or spec.compute_capability < 12)
    return "native" if w4a4 and not declined else "weights-only"


def judge_path(
    seen: KernelPath | None, wanted: KernelPath | None, production: str, accepted: Sequence[str]
) -> Iterator[Finding]:
    if (seen and seen == wanted) or seen in accepted:
        yield note("kernel-path", f"NVFP4 ran on {DESCRIBED[seen]}; {production} will use {DESCRIBED[wanted]}.")
        return
    where = {"native": "a Blackwell GPU", "weights-only": "Hopper, or Blackwell with Marlin", "emulated": "a CPU"}
    fix = f"Evaluate it on {where[wanted]}" if wanted else "Evaluate it on production's GPU"
    yield hold(
        "kernel-path",
        f"NVFP4 ran on {DESCRIBED[seen]}, and {production} will use {DESCRIBED[wanted]}, which answers differently.",
        f"{fix}, or list the path under the slot's policy.accept_paths.",
    )
