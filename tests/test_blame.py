"""What a failed boot becomes. But for the last test, the engine is a stand-in that dies as it is told to."""

import json
from dataclasses import replace

import numpy as np
import pytest

from dropgate import InfrastructureError, InputError
from dropgate.config.flags import Flags
from dropgate.engine.candidate import Candidate, Conversion
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.findings import block
from dropgate.pipeline.settings import load_settings
from dropgate.pipeline.stages.placement import blame_for_gpu
from tests.support.command import codes, run_json
from tests.support.nvml import fake_gpus
from tests.support.scripted import on_fake_engine, scripted_slot

NO_PLACE = "ValueError: There is no module or parameter named 'a' in LlamaForCausalLM"
NO_KERNEL = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
IN_THE_LOADER = '  File "/vllm/llama.py", line 4, in load_weights\nRuntimeError: start (0) + length (9) exceeds 8'
TOO_LONG = "ValueError: To serve at least one request with the model's max seq len (9), (4 GiB KV cache is needed"


@pytest.fixture
def boot(home, site, tiny, tmp_path):
    site(json.dumps({"slots": {"default": scripted_slot(home, **on_fake_engine(home))}}))

    def dying_with(error, conversion=None, **changes):
        tiny.edit("generation_config.json", boot_error=error)
        settings = load_settings()
        candidate = Candidate(model="m", digest="d", engine=settings.engine, flags=Flags(), conversion=conversion)
        with Bench(tmp_path) as bench:
            return bench.boot(replace(Launch(candidate, tiny.read(), settings.machine, Flags(), None), **changes))

    return dying_with


@pytest.mark.parametrize(
    ("error", "severity", "controlled"),
    [(NO_PLACE, "block", False), (NO_KERNEL, "block", True), (IN_THE_LOADER, "block", True), (TOO_LONG, "hold", False)],
)
def test_a_finding_needs_a_known_cause_or_a_known_good_model(boot, tmp_path, error, severity, controlled):
    finding = boot(error)
    assert (finding.severity, finding.ends_run) == (severity, True)
    assert (tmp_path / "known_good_engine.log").exists() == controlled


@pytest.mark.parametrize("error", [NO_KERNEL, IN_THE_LOADER])
def test_where_a_known_good_model_dies_too_it_is_the_hosts_fault(boot, monkeypatch, error):
    monkeypatch.setenv("BOOT_ERROR", error)
    with pytest.raises(InfrastructureError, match="does not boot here either"):
        boot(error)


def test_what_is_unexplained_or_contradicted_or_our_own_work_is_an_error(boot):
    with pytest.raises(InfrastructureError, match="A known good model boots here"):
        boot("RuntimeError: never seen before")
    with pytest.raises(InfrastructureError, match="loaded it in a dry boot"):
        boot(NO_PLACE, dry_loaded=True)
    with pytest.raises(InfrastructureError, match="A known good model boots here"):
        boot(IN_THE_LOADER, placement=Flags.of(tensor_parallel_size=2))
    with pytest.raises(InfrastructureError, match="cannot load the conversion"):
        boot(NO_PLACE, Conversion(recipe="r", key="k", source_digest="s", calibration=None, converter="c"))
    with pytest.raises(InputError, match="refused its flags"):
        boot("vllm: error: unrecognized arguments: --no-such")


@pytest.mark.parametrize(("production", "severity"), [("h100-nvl", "hold"), ("rtx-5090", "block")])
def test_a_missing_kernel_counts_only_on_productions_kind_of_gpu(site, monkeypatch, production, severity):
    fake_gpus(monkeypatch, "NVIDIA RTX PRO 6000 Blackwell", 1, 97887, (12, 0), nvlink=False)
    site(f"hosts: {{prod: {{role: production, gpu: {production}}}}}")
    assert blame_for_gpu(block("boot-failed", "no kernel"), load_settings()).severity == severity


def test_the_same_bytes_are_served_from_the_same_path(boot, tmp_path):
    assert boot(None) is boot(None) is None
    first, second = (
        line.split()[1] for line in (tmp_path / "engine.log").read_text().splitlines() if line[:5] == "model"
    )
    assert first == second


@pytest.mark.slow
def test_only_the_models_own_failure_is_kept_for_a_repeat(boot, tiny):
    tiny.edit("generation_config.json", boot_error=TOO_LONG)
    held = [run_json("triage", tiny, code=3) for _ in range(2)]
    tiny.edit("generation_config.json", boot_error=NO_PLACE)
    failed = [run_json("triage", tiny, code=1) for _ in range(2)]
    assert [each["reused"] for each in (*held, *failed)] == [False, False, False, True]
    assert codes(held[1], "hold") == codes(failed[1], "block") == {"boot-failed"}


@pytest.mark.long
@pytest.mark.slow
def test_real_vllm_boots_the_known_good_model_and_then_blames_a_misshapen_tensor(tiny, tmp_path):
    tiny.retensor({"model.layers.1.mlp.down_proj.weight": np.zeros((32, 128), np.float16)})
    settings = load_settings()
    candidate = Candidate(model="m", digest="d", engine=settings.engine, flags=Flags.of(max_model_len=256))
    placement = Flags.of(enforce_eager=True, kv_cache_memory_bytes=2**26)
    with Bench(tmp_path) as bench:
        finding = bench.boot(Launch(candidate, tiny.read(), settings.machine, placement, None))
    assert (finding.code, finding.severity, bench.failure.fault) == ("boot-failed", "block", "model")
    assert "Application startup complete" in (tmp_path / "known_good_engine.log").read_text()
