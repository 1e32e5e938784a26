"""The fit stage on the design's fleet, with faked cards, and the commands that plan."""

import json
import subprocess
import sys

import pytest

from dropgate.checkpoint.metadata import read_checkpoint, resolve
from dropgate.checkpoint.source import parse_reference
from dropgate.engine.log import BootFigures
from dropgate.fit.setup import Model
from dropgate.pipeline.fitting import fit, gaps, with_room_to_score
from dropgate.pipeline.inspection import Inspection
from dropgate.pipeline.job import plan_brief
from dropgate.template.rendering import Rendering
from tests.support.command import codes, run, run_json
from tests.support.nvml import fake_cards
from tests.support.sizes import LLAMA_70B
from tests.support.tiny import hollow_llama_70b


@pytest.fixture
def fitted(tmp_path, site, monkeypatch):
    fake_cards(monkeypatch, "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 1, 97887, (12, 0), nvlink=False)
    checkpoint = hollow_llama_70b(tmp_path / "70b").read()

    def stage(slot, production="gpu: h100-nvl, cards: 2, link: nvlink", flags=()):
        site(f"hosts: {{prod: {{role: production, {production}}}}}\nslots: {{chat: {{{slot}}}}}")
        brief = plan_brief(vllm_args=flags)
        model = Model.read(checkpoint.documents, checkpoint.tensors, brief.flags)
        return fit(Inspection(checkpoint, Rendering(), brief.flags, model), brief)

    return stage


def test_a_model_that_needs_the_pair_is_held_and_not_failed(fitted):
    staged = fitted("needs: {context: 32K}")
    assert codes(staged.findings) == codes(staged.findings, "hold") == {"needs-production-cards"}
    assert [(plan.where, plan.fits) for plan in staged.record["fit"]] == [
        ("rtx-pro-6000", False),
        ("2 x h100-nvl", True),
    ]


def test_the_first_fallback_that_fits_both_is_taken_and_recorded(fitted):
    staged = fitted("needs: {context: 32K}, fallbacks: [--quantization fp8, {min_context: 8k}]")
    assert (str(staged.value.flags), codes(staged.findings)) == (
        "--max-model-len 32768 --quantization fp8",
        {"fallback-taken"},
    )


def test_the_context_is_shortened_as_far_as_needed_and_no_further_than_allowed(fitted):
    staged = fitted("needs: {context: 128K}, fallbacks: [--quantization fp8, {min_context: 16k}]")
    assert 32000 < staged.value.flags.count("--max-model-len") <= staged.value.plan.safe_max_model_len
    assert staged.value.plan.answer == "fits"
    assert "needs-production-cards" in codes(
        fitted("needs: {context: 128K}, fallbacks: [-q fp8, {min_context: 100k}]").findings
    )


def test_fitting_the_bench_is_not_fitting_production(fitted):
    (finding,) = fitted("needs: {context: 32K}, vllm_args: -q fp8", "gpu: h100-sxm").findings
    assert (finding.code, "It would fit the bench" in finding.message) == ("does-not-fit", True)
    assert "Fits with" in finding.fix


def test_fitting_production_is_not_fitting_the_bench(fitted):
    assert codes(fitted("needs: {context: 32K}", "gpu: b200").findings, "hold") == {"bench-too-small"}


def test_the_boot_decides_a_marginal_fit_only_on_its_own_card(fitted):
    assert codes(fitted("needs: {context: 51k}, vllm_args: -q fp8").findings) == {"marginal-fit"}
    held = fitted("needs: {context: 44k}, vllm_args: -q fp8", "gpu: h100-nvl").findings
    assert codes(held, "hold") == {"marginal-in-production"}


def test_productions_layout_stays_out_of_the_candidate_and_off_the_bench(fitted):
    value = fitted("needs: {context: 8k}, vllm_args: -q fp8 -tp 2").value
    assert "parallel" not in f"{value.flags} {value.placement}"


def test_flags_cannot_undercut_the_slots_context(fitted):
    assert "context-too-short" in codes(
        fitted("needs: {context: 32K}", flags=["-q fp8 --max-model-len 4k"]).findings, "block"
    )


def test_a_gap_over_5_percent_is_a_finding(fitted):
    plan = fitted("vllm_args: -q fp8").value.plan
    assert not list(gaps(plan, BootFigures(weights_gib=plan.weights_gib * 1.04, kv_tokens=plan.kv_tokens)))
    assert codes(gaps(plan, BootFigures(available_kv_gib=plan.available_kv_gib * 0.9))) == {"fit-gap"}


def test_long_likelihood_texts_get_batches_whose_logits_fit_beside_vllm(fitted, tmp_path):
    value, checkpoint = (
        fitted("vllm_args: -q fp8").value,
        read_checkpoint(resolve(parse_reference(str(tmp_path / "70b")))),
    )
    assert with_room_to_score(value, checkpoint, plan_brief(), 500) == value
    guarded = with_room_to_score(value, checkpoint, plan_brief(), 8000)
    tokens = guarded.placement.count("--max-num-batched-tokens")
    assert (guarded.flags, tokens * 128256 * 12 / 2**30 < 0.08 * 94.97) == (value.flags, True)


@pytest.fixture
def config_only(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


def test_fit_answers_from_a_config_alone(config_only):
    answer = run_json("fit", config_only, "--gpu", "H100 NVL", "-tp", "2", "--max-model-len=32k", code=0)
    assert (answer["fits"], answer["max_model_len"], round(answer["weights_gib"])) == (True, 32000, 66)
    assert {"available_kv_gib", "kv_tokens", "max_concurrency", "largest_max_model_len"} <= answer.keys()
    drawn = run("fit", config_only, "--gpu=h100-nvl", "-q", "fp8")
    assert drawn.returncode == 1
    assert all(text in drawn.stdout for text in ("█", "DOES NOT FIT", "Needs 40.0 GiB", "--kv-cache-dtype fp8"))
    assert (
        "only after the conversion"
        in run("fit", config_only, "--gpu=h100-nvl", "--quantize=nvfp4", "--max-model-len=8k").stdout
    )


def test_a_misspelt_flag_is_not_ignored(config_only):
    assert (
        "Did you mean --max-model-len" in run_json("fit", config_only, "--gpu=l4", "--max-modle-len=9", code=2)["fix"]
    )


def test_fit_imports_nothing_heavy(tiny):
    script = "import sys, dropgate.cli as c\ntry: c.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    loaded = subprocess.run(
        [sys.executable, "-c", script, "fit", str(tiny), "--gpu=l4"], capture_output=True, text=True, check=True
    )
    assert "dropgate.fit.plan" in loaded.stderr.split()
    assert not {"prefect", "mlflow", "transformers", "torch", "numpy", "huggingface_hub"} & set(loaded.stderr.split())


def test_size_lists_options_with_the_sites_prices(config_only, site):
    site("prices_per_hour: {B200: 6}")
    found = run_json("size", config_only, "--max-model-len", "32k", "--concurrency", "4", code=0)["options"]
    assert {option["cost_per_hour"] for option in found if (option["gpu"], option["count"]) == ("b200", 1)} == {6}
