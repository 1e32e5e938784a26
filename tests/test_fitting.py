"""The fit stage on the design's fleet, with faked GPUs, and the commands that plan."""

import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dropgate import InputError
from dropgate.config.flags import Flags
from dropgate.engine.arithmetic import expected_path, judge_path, observed_path
from dropgate.engine.candidate import Candidate
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.dry_boot import Answer
from dropgate.engine.server.bench import Bench
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.size import Size
from dropgate.findings import block
from dropgate.fit.measured import Measured
from dropgate.fit.setup import Model
from dropgate.pipeline.request import plan_job
from dropgate.pipeline.settings import load_settings
from dropgate.pipeline.stages import exact
from dropgate.pipeline.stages.converting import reference
from dropgate.pipeline.stages.fitting import dry_boot, fit
from dropgate.pipeline.stages.inspection import Inspection
from dropgate.pipeline.stages.placement import blame_for_memory, gaps, launch_of, place
from dropgate.template.rendering import Rendering
from tests.support.command import codes, run, run_json
from tests.support.nvml import fake_gpus
from tests.support.sizes import LLAMA_70B
from tests.support.tiny import hollow_llama_70b


@pytest.fixture
def large(tmp_path):
    return hollow_llama_70b(tmp_path / "70b").read()


@pytest.fixture
def fitted(large, site, monkeypatch):
    fake_gpus(monkeypatch, "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 1, 97887, (12, 0), nvlink=False)

    def stage(slot, production="gpu: h100-nvl, cards: 2, link: nvlink", flags=()):
        site(f"hosts: {{prod: {{role: production, {production}}}}}\nslots: {{chat: {{{slot}}}}}")
        settings = load_settings(vllm_args=flags)
        return fit(replace(inspection_of(large), flags=settings.flags), settings)

    return stage


def inspection_of(checkpoint):
    flags = load_settings().flags
    return Inspection(checkpoint, Rendering(), flags, Model.read(checkpoint.documents, checkpoint.tensors, flags))


def launched(value, checkpoint, scored_tokens=0):
    settings = load_settings()
    candidate = Candidate(model="m", digest="d", engine=settings.engine, flags=value.flags.shaping())
    workload = SimpleNamespace(size=Size(longest_scored_tokens=scored_tokens))
    return launch_of(candidate, checkpoint, settings, workload, value.flags.placement())


def test_a_model_that_needs_the_pair_is_held_and_not_failed(fitted):
    staged = fitted("needs: {context: 32K}")
    assert codes(staged.findings) == codes(staged.findings, "hold") == {"needs-production-cards"}
    assert [(plan.where, plan.fits) for plan in staged.value.plans] == [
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
    assert 32000 < staged.value.flags.count("--max-model-len") <= staged.value.plans[0].safe_max_model_len
    assert staged.value.plans[0].answer == "fits"
    assert "needs-production-cards" in codes(
        fitted("needs: {context: 128K}, fallbacks: [-q fp8, {min_context: 100k}]").findings
    )


def test_fitting_the_bench_is_not_fitting_production(fitted):
    (finding,) = fitted("needs: {context: 32K}, vllm_args: -q fp8", "gpu: h100-sxm").findings
    assert (finding.code, "It would fit the bench" in finding.message) == ("does-not-fit", True)
    assert "Fits with" in finding.fix


def test_fitting_production_is_not_fitting_the_bench(fitted):
    assert codes(fitted("needs: {context: 32K}", "gpu: b200").findings, "hold") == {"bench-too-small"}


def test_the_boot_decides_a_marginal_fit_only_on_its_own_gpu(fitted):
    assert codes(fitted("needs: {context: 51k}, vllm_args: -q fp8").findings) == {"marginal-fit"}
    held = fitted("needs: {context: 44k}, vllm_args: -q fp8", "gpu: h100-nvl").findings
    assert codes(held, "hold") == {"marginal-in-production"}


def test_productions_layout_stays_out_of_the_candidate_and_off_the_bench(fitted, large):
    launch = launched(fitted("needs: {context: 8k}, vllm_args: -q fp8 -tp 2").value, large)
    assert "parallel" not in f"{launch.candidate.flags} {launch.placement}"


def test_flags_cannot_undercut_the_slots_context(fitted):
    assert "context-too-short" in codes(
        fitted("needs: {context: 32K}", flags=["-q fp8 --max-model-len 4k"]).findings, "block"
    )


def test_a_gap_over_5_percent_is_a_finding(fitted):
    plan = fitted("vllm_args: -q fp8").value.plans[0]
    assert not list(gaps(plan, BootFigures(weights_gib=plan.weights_gib * 1.04, kv_tokens=plan.kv_tokens)))
    assert codes(gaps(plan, BootFigures(available_kv_gib=plan.available_kv_gib * 0.9))) == {"fit-gap"}


def test_long_likelihood_texts_get_batches_whose_logits_fit_beside_vllm(fitted, large):
    value = fitted("vllm_args: -q fp8").value
    assert str(launched(value, large, 500).placement) == "--gpu-memory-utilization 0.92"
    tokens = launched(value, large, 8000).placement.count("--max-num-batched-tokens")
    assert tokens * 128256 * 12 / 2**30 < 0.08 * 94.97


def test_auto_converts_only_if_that_makes_it_fit(fitted):
    staged = fitted("needs: {context: 32K}, quantize: auto", "gpu: rtx-pro-6000")
    assert (staged.value.recipe.name, codes(staged.findings)) == ("nvfp4", {"fits-converted"})
    assert fitted("needs: {context: 32K}, quantize: auto, fallbacks: [-q fp8]").value.recipe is None


def test_for_a_hopper_slot_a_blackwell_bench_computes_what_hopper_will(fitted):
    flags, settings = fitted("quantize: nvfp4").value.flags, load_settings()
    assert flags.text("--linear-backend") == "marlin"
    wanted = expected_path(settings.production, flags, ["a.input_global_scale"])
    assert (
        wanted
        == observed_path(["linear: MarlinNvFp4LinearKernel", "linear: unquantized"], settings.machine)
        == "weights-only"
    )
    assert "--linear-backend" not in fitted("quantize: nvfp4", "gpu: b200").value.flags


@pytest.mark.parametrize(
    ("kernels", "accepted", "severity"),
    [
        (["Using CutlassNvFp4LinearKernel for NVFP4 GEMM"], (), "note"),
        (["Using MarlinNvFp4LinearKernel for NVFP4 GEMM"], (), "hold"),
        (["Using CpuNvFp4LinearKernel for NVFP4 GEMM"], (), "hold"),
        (["Using CpuNvFp4LinearKernel for NVFP4 GEMM"], ("emulated",), "note"),
        (["linear: CutlassNvFp4LinearKernel", "moe: MarlinExperts [w=nvfp4, a=none]"], (), "hold"),
        ([], (), "hold"),
    ],
)
def test_a_pass_on_one_kernel_path_does_not_promote_to_another(fitted, kernels, accepted, severity):
    flags, settings = fitted("quantize: nvfp4", "gpu: b200").value.flags, load_settings()
    wanted = expected_path(settings.production, flags, ["a.input_global_scale"])
    (finding,) = judge_path(observed_path(kernels, settings.machine), wanted, "production", accepted)
    assert (wanted, finding.severity) == ("native", severity)


@pytest.mark.parametrize(
    ("production", "code"), [("gpu: h200", "bench-too-small"), ("gpu: rtx-pro-6000", "boot-failed")]
)
def test_a_boot_short_of_memory_on_another_gpu_says_only_that_the_bench_is_too_small(fitted, production, code):
    fitted("", production)
    assert blame_for_memory(block("boot-failed", "CUDA out of memory"), load_settings()).code == code


def test_a_quantised_source_and_an_odd_width_are_refused_before_the_pull(tiny):
    tiny.retensor(
        {"model.layers.0.mlp.down_proj.weight": tiny.tensors()["model.layers.0.mlp.down_proj.weight"][:, :120].copy()}
    )
    assert "cannot-convert" in codes(fit(inspection_of(tiny.read()), load_settings(quantize="nvfp4")).findings, "block")
    assert not fit(inspection_of(tiny.read()), load_settings(quantize="fp8")).findings
    tiny.edit("config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match="already quantised"):
        fit(inspection_of(tiny.read()), load_settings(quantize="nvfp4"))


def test_a_source_too_large_for_the_bench_is_its_own_reference_in_fp8(fitted, large, tmp_path):
    class Watched(Bench):
        def boot(self, launch, log_name):
            raise LookupError(launch)

    value, job = fitted("quantize: nvfp4").value, plan_job("a/b")
    workload = build_workload(job.suite, chat=True, context_tokens=8192)
    with pytest.raises(LookupError) as asked:
        reference(job, inspection_of(large), launched(value, large), workload, None, Watched(tmp_path))
    assert str(asked.value.args[0].candidate.flags) == "--max-model-len 8192 --quantization fp8"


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


def test_a_hybrid_gets_as_many_sequences_as_it_has_blocks_of_state(site, monkeypatch):
    fake_gpus(monkeypatch, "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 1, 97887, (12, 0), nvlink=False)
    site("hosts: {prod: {role: production, gpu: h100-sxm}}")
    settings, config = load_settings(), {"model_type": "qwen3_5_text", "hidden_size": 5120, "num_hidden_layers": 64}
    config |= {"intermediate_size": 17408, "linear_num_value_heads": 48, "mamba_ssm_dtype": "float32"}
    model, flags = Model.read({"config.json": config}, {}, Flags()), Flags.of(max_model_len=8192)
    for machine in (settings.machine, settings.production):
        placed = place(model, flags, machine, settings)
        assert (
            0.95 * placed.plan.most_sequences < placed.setup.flags.count("--max-num-seqs") <= placed.plan.most_sequences
        )
        assert placed.plan.most_sequences < 1024 and "too-many-sequences" not in codes(placed.plan.findings)
    asked = flags | Flags.of(max_num_seqs=1000)
    assert place(model, asked, settings.machine, settings).plan.sequences < 1000
    assert "too-many-sequences" in codes(place(model, asked, settings.production, settings).plan.findings, "warn")
    assert (
        "--max-num-seqs"
        not in place(model, flags | Flags.of(enforce_eager=True), settings.machine, settings).setup.flags
    )


def test_an_estimate_that_vllm_contradicts_decides_nothing(fitted, large, monkeypatch):
    """The answer is a real one for this model, with the weights halved, as if the estimate had counted them twice."""
    assert "does-not-fit" in codes(fitted("", "gpu: rtx-pro-6000").findings, "block")
    figures = {"block_bytes": (20971520,), "request_blocks": {1: 1, 8192: 128, 131072: 2048}, "length": 8192}
    measured = Measured(
        weights_bytes=(66 * 2**30,), block_a_sequence=False, sequences=1024, batch_tokens=8192, **figures
    )
    monkeypatch.setattr(exact, "dry_boot", lambda *_: [Answer(measured=measured)])
    settings = replace(load_settings(), exact=True)
    assert not fit(inspection_of(large), settings).findings
    staged = dry_boot(inspection_of(large), settings)
    assert not staged.findings and [(plan.exact, plan.answer) for plan in staged.value.plans] == [(True, "fits")] * 2


def test_when_a_dry_boot_breaks_that_is_a_note_and_the_estimate_stands(fitted, large, site, tmp_path):
    (python := tmp_path / "engine/bin/python").parent.mkdir(parents=True)
    for program, text in ((python, "echo 'Segmentation fault'; exit 1"), (python.with_name("vllm"), "echo 0.35.0")):
        program.write_text(f"#!/bin/sh\n{text}\n")
        program.chmod(0o755)
    estimated = fitted(f"vllm_args: -q fp8, engine: {{executable: {python.with_name('vllm')}}}").value
    settings = replace(load_settings(), exact=True)
    staged = dry_boot(inspection_of(large), settings)
    assert codes(staged.findings) == codes(staged.findings, "note") == {"dry-boot-incomplete"}
    assert [(p.exact, p.kv_tokens) for p in staged.value.plans] == [(False, p.kv_tokens) for p in estimated.plans]


def test_a_site_with_only_a_cpu_has_no_dry_boot(site):
    assert not plan_job("a/b").exactly().settings.dry_boots
    site("hosts: {prod: {role: production, gpu: h100-nvl}}")
    assert plan_job("a/b").exactly().settings.dry_boots
