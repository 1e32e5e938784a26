"""GPU lines are written from the format strings in vLLM's source. The CPU's are tested live."""

import json

import pytest

from dropgate.config.catalogue import GpuSpec
from dropgate.engine.arithmetic import observed_path, rounds_activations
from dropgate.engine.diagnosis.log import boot_figures
from dropgate.hardware.machine import Machine
from tests.support.command import SHARED

KERNEL_LINES = SHARED / "boot-failures/kernel-lines.jsonl"


def test_figures_are_those_of_the_tightest_gpu():
    figures = boot_figures(
        "(Worker_TP0 pid=5) INFO 12-25 10:00:01 [cuda.py:40] Using FLASH_ATTN attention backend out of these: [].\n"
        "(Worker_TP0 pid=5) INFO 12-25 10:00:01 [nvfp4.py:8] Using MarlinNvFp4LinearKernel for NVFP4 GEMM\n"
        "(Worker_TP0 pid=5) INFO 12-25 10:00:02 [runner.py:4] Model loading took 33.88 GiB memory and 9.1 seconds\n"
        "(Worker_TP0 pid=5) INFO 12-25 10:00:03 [gpu_worker.py:4] Available KV cache memory: 37.28 GiB\n"
        "(Worker_TP1 pid=6) INFO 12-25 10:00:03 [gpu_worker.py:4] Available KV cache memory: 37.21 GiB\n"
        "(EngineCore pid=4) INFO 12-25 10:00:04 [kv.py:2] GPU KV cache size: 244,304 tokens, "
        "Maximum concurrency for 8,192 tokens per request: 29.82x\n"
    )
    assert (figures.weights_gib, figures.available_kv_gib) == (33.88, 37.21)
    assert (figures.kv_tokens, figures.max_concurrency) == (244304, 29.82)
    assert figures.kernels == ("Using FLASH_ATTN attention backend", "Using MarlinNvFp4LinearKernel for NVFP4 GEMM")


def test_kernels_are_read_from_the_table_of_later_releases():
    rows = (
        "layer     | count | backend                         | modules",
        "attention |    32 | FLASH_ATTN                      | a",
        "moe       |    32 | MarlinExperts [w=nvfp4, a=none] | b",
    )
    log = "".join(f"(EngineCore pid=4) INFO 12-25 10:00:04 [utils.py:2]   {row}\n" for row in rows)
    assert boot_figures(log).kernels == ("attention: FLASH_ATTN", "moe: MarlinExperts [w=nvfp4, a=none]")


def machine(capability):
    return Machine(name="m", gpu="g", spec=GpuSpec(memory_gib=80, compute_capability=capability))


@pytest.mark.parametrize(
    ("kernels", "capability", "w4a4", "path"),
    [
        (["moe: HummingIndexedExperts [w=float4e2m1, a=none]"], 9, True, "weights-only"),
        (["moe: HummingGroupedExperts [w=float4e2m1, a=none]"], 12, True, "weights-only"),
        (["linear: HummingNvFp4LinearKernel"], 10, True, "weights-only"),
        (["linear: HummingNvFp4LinearKernel"], 12, True, "native"),
        (["linear: HummingNvFp4LinearKernel"], 12, False, "weights-only"),
        (["moe: FlashInferB12xExperts [w=nvfp4, a=nvfp4]"], 12, False, "native"),
        (["attention: FLASHINFER [kv_cache=nvfp4]", "linear: MarlinNvFp4LinearKernel"], 10, True, "weights-only"),
        (["linear: CutlassNvFp4LinearKernel", "moe: HummingIndexedExperts [w=float4e2m1, a=none]"], 12, True, None),
    ],
)
def test_the_arithmetic_follows_from_the_kernel_the_gpu_and_the_checkpoint(kernels, capability, w4a4, path):
    assert observed_path(kernels, machine(capability), w4a4) == path


def test_the_input_scale_of_an_fp8_layer_does_not_make_a_checkpoint_w4a4():
    assert rounds_activations(["a.input_scale", "a.weight_scale_2"]) and rounds_activations(["a.input_global_scale"])
    assert not rounds_activations(["a.input_scale", "a.weight_scale", "b.weight_scale_2"])


@pytest.mark.skipif(not KERNEL_LINES.exists(), reason="the kernel lines of ../shared are absent")
def test_every_nvfp4_kernel_of_vllm_is_read():
    cases = [json.loads(line) for line in KERNEL_LINES.read_text().splitlines()]
    read = [
        observed_path(
            boot_figures(each["log"]).kernels, machine(each["compute_capability"]), each["checkpoint"] == "W4A4"
        )
        for each in cases
    ]
    assert cases and read == [each["arithmetic"] for each in cases]
