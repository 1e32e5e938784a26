"""What a triage will cost, and what it may."""

import json

import pytest

from dropgate.config.site import Slot
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.runner.cost import likeness, seconds_for
from dropgate.evaluation.runner.pace import Pace, Spent
from dropgate.evaluation.suite import Suite
from dropgate.pipeline.stages.fitting import fit
from dropgate.pipeline.stages.inspection import inspect, resolve
from dropgate.pipeline.stages.preparation import prepare
from tests.support.command import codes, run_json
from tests.support.jobs import job_for
from tests.support.scripted import on_fake_engine, scripted_model, scripted_slot


@pytest.mark.parametrize("written", [1.5, "1.5", "1.5h", "1.5 hours", "90m", "1h 30min"])
def test_a_budget_is_in_hours(written):
    assert Slot(budget=written).budget == 1.5


def test_hours_follow_the_tokens_the_weights_and_the_thinking():
    workload = build_workload(Suite(tasks=["smoke_arithmetic"]), chat=True, context_tokens=512).measured(lambda _: 0, 0)

    def pace(reply_tokens, reasons):
        spent = Spent(requests=12, prompt_tokens=0, reply_tokens=reply_tokens)
        return Pace(seconds=reply_tokens / 10, reasons=reasons, weights_gib=60, tasks={"smoke_arithmetic": spent})

    plain, thinking = pace(120, False), pace(12_000, True)
    assert [seconds_for(workload, 0, gib, [plain, thinking]) for gib in (60, 120)] == [48, 96]
    assert seconds_for(workload, 16_384, 60, [thinking, plain]) == 4800
    assert seconds_for(workload, 3968, 60, [plain]) == 4800  # A quarter of the limit.
    assert max((thinking, plain), key=lambda each: likeness(each, reasons=False, weights_gib=60)) is plain


def test_long_retrieval_leaves_a_reasoning_model_its_budget(tmp_path, site):
    model = scripted_model(tmp_path / "model")
    model.edit("config.json", max_position_embeddings=32_768)
    (tmp_path / "suite.yaml").write_text("tasks: [{name: long_retrieval, items: 1}]")
    slot = {"needs": {"context": 32_768}, "suite": str(tmp_path / "suite.yaml")}
    site(json.dumps({"slots": {"default": slot}}))
    job = job_for(str(model.folder))
    inspection = inspect(resolve(job.model_ref).value, job.settings).value
    prompt = (
        prepare(job, inspection, fit(inspection, job.settings).value)
        .value.tasks["long_retrieval"]
        .items[0]
        .requests[0]
        .prompt
    )
    tokens = len(prompt.split()) + prompt.count(".")
    assert inspection.sampling.thinking_tokens == 16_384 and 13_000 < tokens < 32_768 - 16_384 - 256


@pytest.mark.slow
def test_a_dry_run_boots_nothing_and_a_run_past_its_budget_is_resumed(tiny, home, site, hub):
    tiny.edit("generation_config.json", item_seconds=0.3)
    slot = scripted_slot(home, vllm_args="--max-num-seqs 2", **on_fake_engine(home))
    site(json.dumps({"slots": {"default": slot | {"budget": "1s"}}}))
    hub.publish("org/tiny", tiny.folder)
    before = run_json("triage", "org/tiny", "--dry-run", code=0)
    assert (before["items"], before["hours"]) == (30, None)
    assert before["download_gib"] * 2**30 == (tiny.folder / "model.safetensors").stat().st_size
    assert not list(home.rglob("*.log")) and run_json("status", code=0)["recent"] == []

    cut_short = run_json("triage", "org/tiny", code=3)
    assert (codes(cut_short, "hold"), cut_short["promoted"]) == ({"over-budget"}, False)
    assert 0 < cut_short["tasks"][0]["items_used"] < 30
    after = run_json("triage", "org/tiny", "--dry-run", code=0)
    assert (after["download_gib"], after["paced_by"]) == (0, cut_short["run_id"])
    assert codes(after, "warn") == {"over-budget", "cannot-see-drop"}

    site(json.dumps({"slots": {"default": slot | {"budget": 1}}}))
    resumed = run_json("triage", "org/tiny", code=0)
    assert (
        resumed["promoted"] and resumed["pace"]["tasks"]["sums"]["requests"] <= 30 - cut_short["tasks"][0]["items_used"]
    )
