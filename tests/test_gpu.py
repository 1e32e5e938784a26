"""For owners of an NVIDIA card: `make test-gpu`. They install the makers' vLLM and the converter."""

import json

import pytest

from dropgate.hardware.nvml import read_sensors, visible_devices
from tests.support.command import codes, run, run_json
from tests.support.real import SMALL

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not visible_devices(), reason="there is no NVIDIA GPU"),
]


def test_nvml_agrees_with_the_catalogue():
    assert "card-differs" not in codes(run_json("doctor", code=0))
    assert all(reading.temperature_c > 0 for reading in read_sensors([each.index for each in visible_devices()]))


def test_the_dry_boot_foretells_the_real_one():
    boot = run_json("doctor", "--boot", code=0)["boot"]
    assert boot["plan"]["exact"]
    assert boot["logged"]["weights_gib"] == pytest.approx(boot["plan"]["weights_gib"], abs=0.02)


def test_a_triage_matches_its_plan_and_rehearsals_tell_noise_from_a_fault():
    first = run_json("triage", SMALL, code=0)
    assert first["engine"].startswith("vllm ") and first["health"]["samples"] and first["boot"]["kernels"]
    assert first["boot"]["kv_tokens"] == pytest.approx(first["fit"][0]["kv_tokens"], rel=0.05)
    assert run_json("rehearse", "default", "--soak", "1m", code=0)["soak"]["errors"] == 0
    rope = '--vllm-arg=--hf-overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}'
    assert codes(run_json("rehearse", "default", rope, code=1), "block") == {"drift"}
    assert not any(level["failed"] for level in run_json("loadtest", "default", "--duration", "30s", code=0)["levels"])


def test_nvfp4_runs_on_the_kernels_of_this_gpu():
    answer = json.loads(run("triage", SMALL, "--quantize", "nvfp4", "--json").stdout)
    assert answer["kernel_path"] == ("native" if visible_devices()[0].compute_capability >= 10 else "weights-only")
    assert answer["drift"]["top1_agreement"] > 0.4
