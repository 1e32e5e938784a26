"""`doctor --boot`."""

import json
from pathlib import Path

import pytest

from tests.support.command import codes, run_json
from tests.support.scripted import on_fake_engine

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_a_sound_host_works_whatever_its_slots_ask_for(site):
    site("slots: {default: {needs: {tools: true, context: 128k}, vllm_args: [--quantization, fp8]}}")
    answer = run_json("doctor", "--boot", code=0)
    report = json.loads(Path(answer["report"]).read_text())["boot"]
    assert report["works"] and [stage["name"] for stage in report["stages"]][-3:] == ["boot", "probe", "evaluate"]
    assert report["logged"]["kv_tokens"] == report["plan"]["kv_tokens"]
    assert len(report["tasks"]) == 2 and "Application startup complete" in report["engine_log"]


def test_a_host_where_nothing_boots_gets_a_report_without_its_token(site, home):
    site(json.dumps({"slots": {"default": on_fake_engine(home)}}))
    token = "hf_" + "a" * 34
    answer = run_json("doctor", "--boot", code=4, env={"BOOT_ERROR": f"OSError: libcuda.so.1 is missing, {token}"})
    written = Path(answer["report"]).read_text()
    assert (answer["boot"]["works"], codes(answer, "block")) == (False, {"our-fault"})
    assert "libcuda.so.1" in json.loads(written)["boot"]["engine_log"] and token not in written
