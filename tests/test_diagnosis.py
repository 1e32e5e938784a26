"""Messages are written from the places where vLLM and its libraries raise them."""

import json

import pytest

from dropgate.engine.diagnosis.root_cause import root_cause
from tests.support.command import SHARED, run, run_json

FAILURES = SHARED / "boot-failures/failures.jsonl"
CORE = "(EngineCore pid=12) ERROR 12-25 10:00:03 [core.py:900] "
ENDING = "(APIServer pid=9) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s)"
MISSING = "ValueError: Following weights were not initialized from checkpoint: {'lm_head.weight'}"
CAUSES = {
    "host": [
        "ValueError: Free memory on device cuda:0 (3.1/79.19 GiB) on startup is less than desired",
        "OSError: [Errno 28] No space left on device",
        "RuntimeError: The NVIDIA driver on your system is too old",
        "ImportError: cannot import name 'weight_utils'",
        "RuntimeError: Failed to find C compiler. Please specify via CC environment variable.",
        "AssertionError: Error in memory profiling. Initial free memory 78 GiB, current free memory 79 GiB.",
        "ValueError: Model architectures ['Qwen3ForCausalLM'] failed to be inspected. Please check the logs",
        "AttributeError: module 'triton.language' has no attribute 'target_info'",
        "safetensors_rust.SafetensorError: Error while deserializing header: Input/output error",
    ],
    "card": [
        "ptxas /tmp/a.ptx, line 8; error : Instruction 'tcgen05.mma' not supported on .target 'sm_120'",
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
        "ValueError: No NvFp4 MoE backend supports the deployment configuration.",
        "ValueError: Failed to find a kernel that can implement the ScaledMM linear layer. Reasons: block size",
        "ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0.",
        "RuntimeError: ('Quantization scheme is not supported for the current GPU. Required capability: 89.')",
    ],
    "flags": [
        "ValueError: To serve at least one request with the model's max seq len (9), (40 GiB KV cache is needed",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "vllm: error: unrecognized arguments: --max-modle-len 3",
        "ValueError: Total number of attention heads (28) must be divisible by tensor parallel size (3).",
        "ValueError: Weight input_size_per_partition = 14784 is not divisible by min_thread_k = 128.",
        "ValueError: Quantization method specified in the model config (fp8) does not match the quantization method",
        "ValueError: The model type 'gemma2' does not support float16. Reason: Numerical instability.",
        "NotImplementedError: Pipeline parallelism is not supported for this model.",
        "ValueError: LoRA rank 64 is greater than max_lora_rank 16.",
    ],
    "model": [
        MISSING,
        "ValueError: Following weights were not initialized from checkpoint: {'model.draft.nvcc_offload.weight'}",
        "KeyError: 'layers.3.mlp.experts.w2_weight_scale_inv'",
        "ValueError: Model architectures ['NovelForCausalLM'] are not supported for now.",
        "ValueError: Unknown RoPE scaling type novel",
        "AssertionError: Attempted to load weight (torch.Size([8])) into parameter (torch.Size([4]))",
        "Exception: data did not match any variant of untagged enum ModelWrapper at line 9 column 3",
    ],
    "unknown": [
        "RuntimeError: something that nobody has seen before",
        "RuntimeError: the weight has an unsupported shape in its config",
        "KeyError: 'head_dim'",
        "FileNotFoundError: [Errno 2] No such file or directory: 'model.safetensors'",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
    ],
}


def traceback(line, frame="gpu_worker.py", before=""):
    lines = ["Traceback (most recent call last):", f'  File "/vllm/{frame}", line 1, in run', "    run()", line]
    return before + "".join(f"{CORE}{each}\n" for each in lines)


@pytest.mark.parametrize(("fault", "line"), [(fault, line) for fault, lines in CAUSES.items() for line in lines])
def test_the_root_cause_is_quoted_and_blamed_on_the_right_side(line, fault):
    cause = root_cause(traceback(line) + ENDING, 1)
    assert (cause.fault, cause.text, bool(cause.fix)) == (fault, line, True)


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "vllm-1  | (EngineCore_DP0 pid=5) ",
        "2026-12-25T10:00:03.123456789Z \x1b[1;36m(Worker_TP1 pid=7)\x1b[0;0m ERROR 12-25 10:00:03 [a.py:1] ",
        "Dec 25 10:00:03 bench vllm[311]: [rank0]: ",
        "(VllmWorker rank=1 pid=8) ERROR 12-25 10:00:03 [a.py:3] ",
        "(RayWorkerWrapper pid=8, ip=127.0.0.1) ERROR 12-25 10:00:03 worker_base.py:3] ",
    ],
)
def test_what_stands_before_a_line_makes_no_difference(prefix):
    assert root_cause(f"{prefix}    raise ValueError(\r\n{prefix}{MISSING}\r\n").text == MISSING


@pytest.mark.parametrize(
    ("log", "fault"),
    [
        (traceback(MISSING, before="INFO 12-25 10:00:00 [a.py:1] Loading drafter model...\n"), "flags"),
        (traceback(MISSING, frame="v1/spec_decode/eagle.py"), "flags"),
        (traceback(MISSING, before="INFO 12-25 10:00:00 [a.py:1] non-default args: {'hf_overrides': {}}\n"), "unknown"),
        (traceback(MISSING) + traceback("OSError: [Errno 5] Input/output error"), "host"),
        (
            traceback("ImportError: no a", before=f"{CORE}Failed to import Triton kernels\n") + traceback(MISSING),
            "model",
        ),
        (f"WARNING 12-25 10:00:00 [a.py:1] ImportError: no triton\n{traceback(MISSING)}", "model"),
        ("[rank0]:[W1225 10:00:03.1 ProcessGroupNCCL.cpp:9] Warning: NCCL was not shut down\n", "unknown"),
        (f"    assert heads % tp_size == 0\n{CORE}AssertionError\n", "flags"),
        (
            "pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "  Value error, Unknown quantization method: x.",
            "model",
        ),
        ("INFO 12-25 10:00:00 [a.py:1] Using nvcc 13\nINFO:     Application startup complete.\n", "unknown"),
    ],
)
def test_the_rest_of_the_log_is_weighed(log, fault):
    assert root_cause(log).fault == fault


def test_a_gpu_that_would_do_is_named():
    assert "8.9 or more, such as l40s" in root_cause(CAUSES["card"][-1]).fix


def test_a_killed_engine_is_the_hosts_fault():
    assert root_cause("Loading weights\n", 137).fault == "host"


@pytest.mark.skipif(not FAILURES.exists(), reason="the real failures of ../shared are absent")
def test_real_failures_get_their_cause():
    cases = [json.loads(line) for line in FAILURES.read_text().splitlines()]
    assert cases and {each["id"]: root_cause(each["log"]).fault for each in cases} == {
        each["id"]: each["cause"] for each in cases
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_diagnose_reads_a_log_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "log").write_text(traceback(MISSING, before="Größe\n"), encoding=encoding)
    answer = run_json("diagnose", tmp_path / "log", code=0)
    assert (answer["cause"], answer["line"], bool(answer["fix"])) == ("model", MISSING, True)


def test_diagnose_reads_the_end_of_a_huge_log_and_refuses_what_is_no_log(tmp_path):
    (tmp_path / "log").write_text("INFO 12-25 10:00:00 [a.py:1] " + "x" * 2**25 + "\n" + traceback(MISSING))
    assert run("diagnose", tmp_path / "log").stdout.startswith("MODEL")
    (tmp_path / "empty").touch()
    assert [run("diagnose", tmp_path / name).returncode for name in ("empty", "absent", ".")] == [2, 2, 2]


@pytest.mark.parametrize(
    ("line", "raised"),
    [
        ("RuntimeError: CUDA error: an illegal memory access was encountered", True),
        ("!!!!!!! Segfault encountered !!!!!!!", True),
        ("RuntimeError: Executor failed.", False),
        ("TimeoutError: RPC call to execute_model timed out.", False),
    ],
)
def test_a_crash_is_told_from_the_loss_of_a_worker(line, raised):
    assert root_cause(f"{CORE}{line}\n", 1).raised == raised
