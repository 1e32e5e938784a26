"""What is decided about a conversion before it is made: its recipe, its layout, its data, and whether it can be."""

import json
from dataclasses import replace

import datasets
import numpy as np
import pytest

from dropgate import InputError, Verdict
from dropgate.config.catalogue import Catalogue
from dropgate.conversion import calibration
from dropgate.conversion.layout import Layout, planned
from dropgate.conversion.matrices import Plain
from dropgate.conversion.mixing import Cost, Sensitivity, Unit, choose, target_of
from dropgate.conversion.recipe import is_ignored, load_recipe
from dropgate.export.model_card import recovered
from dropgate.gate.task import TaskResult
from dropgate.pipeline.settings import load_settings
from dropgate.pipeline.stages import calibrating
from dropgate.pipeline.stages.fitting import fit
from dropgate.pipeline.stages.inspection import inspect
from tests.support.command import run_json
from tests.support.quantised import Quantised
from tests.support.real import staged
from tests.support.tiny import tiny_moe

STACK = "model.layers.0.mlp.experts"


@pytest.fixture
def own(home):
    def write(modifiers, before=""):
        (home / "recipes").mkdir(exist_ok=True)
        (home / "recipes/own.yaml").write_text(f"{before}\nstage: {{quant_modifiers: {{{modifiers}}}}}")
        return "own"

    return write


def stacked(folder, gate_up, down, **more):
    model = tiny_moe(folder)
    shapes = {"gate_up_proj": gate_up, "down_proj": down} | more
    stacks = {f"{STACK}.{name}": np.ones(shape, np.float16) for name, shape in shapes.items() if shape}
    model.retensor({name: None for name in model.tensors() if name.startswith(STACK)} | stacks)
    return model


def refusals(model, recipe):
    settings = load_settings(quantize=recipe)
    found = fit(inspect(model.read().source, settings).value, settings).findings
    return " ".join(finding.message for finding in found if finding.code == "cannot-convert")


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_are_read_the_right_way_round_though_one_of_the_two_is_square(tmp_path, width, transposed):
    shapes = ((4, 64, 2 * width), (4, width, 64)) if transposed else ((4, 2 * width, 64), (4, 64, width))
    matrices = Plain(stacked(tmp_path / "m", *shapes).read()).matrices
    up, down = matrices[f"{STACK}.3.up_proj"], matrices[f"{STACK}.3.down_proj"]
    assert (up.shape, up.first_row, up.transposed, down.shape, down.expert) == (
        (width, 64),
        width,
        transposed,
        (64, width),
        3,
    )


@pytest.mark.parametrize(
    "shapes",
    [
        {"gate_up": (4, 64, 256), "down": (4, 128, 64), "gate_up_proj_bias": (4, 256)},  # gpt-oss
        {"gate_up": None, "down": None, "input_linear.weight": (4, 256, 64), "output_linear.weight": (4, 64, 128)},
        {"gate_up": None, "down": None, "mlp.w1": (512, 64), "mlp.v1": (512, 64), "mlp.w2": (512, 64)},  # DBRX
        {"gate_up": (4, 100, 64), "down": (4, 64, 128)},
    ],
)
def test_experts_in_another_form_are_refused_before_the_work(tmp_path, shapes):
    assert "cannot take apart" in refusals(stacked(tmp_path / "m", **shapes), "nvfp4a16")


@pytest.mark.parametrize(
    ("modifier", "reason"),
    [
        ("scheme: {FP8_DYNAMIC: ['re:.*v_proj'], NVFP4: [Linear]}", "treats the parts unlike"),
        ("scheme: NVFP4, ignore: ['re:.*experts.*down_proj']", "treats the parts unlike"),
        ("scheme: NVFP4, targets: ['re:.*nothing']", "targets none"),
        ("scheme: FP8_BLOCK", "multiples of 128"),
        ("scheme: {FP8_DYNAMIC: ['re:.*self_attn.*'], NVFP4: [Linear]}", ""),
    ],
)
def test_a_recipe_that_vllm_could_not_load_is_refused_before_the_work(tmp_path, own, modifier, reason):
    said = refusals(tiny_moe(tmp_path / "m"), own(f"QuantizationModifier: {{{modifier}}}"))
    assert reason in said and bool(said) == bool(reason)


@pytest.mark.parametrize(
    ("modifier", "before", "name", "message"),
    [
        ("scheme: W4A16", "", "own", "W4A16 cannot be verified"),
        ("config_groups: {a: {targets: [Linear], weights: {num_bits: 3}}}", "", "own", "cannot be verified"),
        ("scheme: NVFP4, ignore: ['re:(']", "", "own", "not an llm-compressor recipe"),
        ("scheme: NVFP4", "extra_bytes_percent: lots", "own", "'lots' is not a percentage"),
        ("scheme: NVFP4", "", "own@-1", "not a percentage"),
        ("scheme: FP8_DYNAMIC", "", "own@5", "needs a recipe with one NVFP4 scheme"),
    ],
)
def test_a_bad_recipe_is_named(own, modifier, before, name, message):
    own(f"QuantizationModifier: {{{modifier}}}", before)
    with pytest.raises(InputError, match=message):
        load_recipe(name)


def test_schemes_may_be_written_out(own):
    weights = "{num_bits: 4, type: float, strategy: tensor_group, group_size: 16, observer: mse}"
    recipe = load_recipe(
        own(f"QuantizationModifier: {{config_groups: {{a: {{targets: [Linear], weights: {weights}}}}}}}")
    )
    assert (recipe.scheme, recipe.calibrated) == ("NVFP4A16", False)
    assert (load_recipe("NVFP4-Mixed@2.50%").name, load_recipe("nvfp4-mixed").extra_percent) == ("nvfp4-mixed@2.5", 10)


@pytest.mark.parametrize("form", ["block fp8", "static fp8", "channel fp8"])
def test_an_fp8_release_is_planned_as_its_original_would_be(tmp_path, tiny, form):
    release, recipe = Quantised(tmp_path / "fp8", form).saved(), load_recipe("nvfp4")
    plans = [planned(model.read(), recipe, recipe.ignoring(model.read().tensors, 2)) for model in (release, tiny)]
    ours, theirs = ({name: tensor[:2] for name, tensor in plan.tensors.items()} for plan in plans)
    assert (ours, plans[0].config) == (theirs, plans[1].config)
    assert not refusals(release, "nvfp4")
    with pytest.raises(InputError, match="already quantised"):
        refusals(release, "fp8")


def test_fit_plans_for_the_conversion_of_an_fp8_release(tmp_path):
    answer = run_json(
        "fit", Quantised(tmp_path / "m", "block fp8").saved(), "--gpu=h100-nvl", "--quantize=nvfp4", code=0
    )
    assert answer["precision"] == "nvfp4"


def test_the_budget_goes_by_kl_saved_for_each_byte():
    sizes = {"small": 10, "large": 100, "awful": 10, "harmless": 10}
    kl = {"small": (2, 0.1), "large": (10, 0.5), "awful": (50, 20), "harmless": (0, 0)}
    units = [Unit((name,), size, 2 * size, 4 * size) for name, size in sizes.items()]
    measured = Sensitivity(kl={name: Cost(nvfp4=four, fp8=eight) for name, (four, eight) in kl.items()})

    def kept(budget):
        return [[unit.modules[0] for unit in each] for each in choose(units, measured, budget)]

    assert [kept(budget) for budget in (9, 20, 40)] == [[[], []], [["small", "awful"], []], [["small"], ["awful"]]]
    assert kept(10_000) == [[], ["small", "large", "awful"]]


@pytest.mark.parametrize("percent", [1, 5, 10, 40])
def test_a_plan_stays_within_the_budget_and_never_parts_what_vllm_fuses(tmp_path, percent):
    source, recipe = tiny_moe(tmp_path / "m").read(), load_recipe(f"nvfp4@{percent}")
    plain = Layout(source, recipe, recipe.ignoring(source.tensors, 2))
    assert plain.size_bytes <= (mixed := plain.mixed()).size_bytes <= plain.size_bytes * (1 + percent / 100)
    for layer in ("model.layers.0", "model.layers.1"):
        assert len({mixed.scheme_of(f"{layer}.self_attn.{name}_proj") for name in "qkv"}) == 1
        assert len({mixed.scheme_of(name) for name in mixed.plain.matrices if f"{layer}.mlp.experts" in name}) == 1


def test_a_budget_that_leaves_nothing_in_nvfp4_declares_none(tiny):
    """Its run would otherwise wait for an NVFP4 kernel to show in the log."""
    source, recipe = tiny.read(), load_recipe("nvfp4@30")
    block = planned(source, recipe, recipe.ignoring(source.tensors, 2)).config["quantization_config"]
    assert block["format"] == "float-quantized" and "nvfp4" not in json.dumps(block)


def test_a_kept_layer_is_named_under_any_wrapper_and_no_other_is():
    experts = target_of(Unit(("model.language_model.layers.1.mlp.experts.0.up_proj",), 0, 0, 0))
    named = ["language_model.model.layers.1.mlp.experts.7.down_proj", "model.layers.1.experts.0.w1"]
    others = ["model.layers.11.mlp.experts.0.up_proj", "model.layers.1.mlp.shared_experts.up_proj"]
    assert [name for name in named + others if is_ignored(name, [experts])] == named


def test_a_gpu_host_calibrates_on_the_public_set_and_offline_on_the_sources_writing(tiny, tmp_path, monkeypatch):
    job, _, workload, launch = staged(tiny)
    gpu = job.settings.machine.model_copy(update={"spec": Catalogue.shipped().gpus["h100-nvl"]})
    on_gpu = replace(job, settings=replace(job.settings, machine=gpu))
    written = [[{"role": "user", "content": "Its own"}]]
    monkeypatch.setattr(calibrating, "_written_by", lambda *_: written)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setitem(calibration.PUBLIC, "dataset", str(public := tmp_path / "public"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def chosen(job):
        return calibrating.calibration_for(job, launch, workload, None)

    assert (chosen(job).built_in, chosen(on_gpu).conversations) == (True, written)
    public.mkdir()
    rows = (json.dumps({"messages": [{"role": "user", "content": f"Row {n}"}]}) for n in range(600))
    (public / "train_sft.jsonl").write_text("\n".join(rows))
    (public / "README.md").write_text(
        "---\nconfigs: [{config_name: default, data_files: [{split: train_sft, path: train_sft.jsonl}]}]\n---\n"
    )
    fetched = chosen(on_gpu)
    assert (fetched.name, len(fetched.conversations)) == (str(public), 256)
    (public / "train_sft.jsonl").unlink()
    assert chosen(on_gpu) == fetched


@pytest.mark.parametrize(
    ("rule", "score", "source", "difference"),
    [({}, 0.6, 0.8, -20), ({"relative": True, "higher_is_better": False}, 1.25, 1.0, -25)],
)
def test_a_cards_interval_is_on_the_scale_of_its_recovery(rule, score, source, difference):
    task = TaskResult(
        name="t", items=9, items_used=9, margin=2, verdict=Verdict.PASS, score=score, baseline_score=source, **rule
    )
    assert recovered(task, source, difference) == pytest.approx(task.recovery_percent)
