"""The families that people convert, built by transformers' own classes: through every recipe, vLLM's CUDA build for
Blackwell and Hopper, and its CPU build."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from dropgate import InfrastructureError
from dropgate.checkpoint.metadata import read_folder
from dropgate.config.catalogue import Catalogue
from dropgate.config.flags import Flags
from dropgate.config.site import EngineChoice
from dropgate.conversion import converter, store
from dropgate.conversion.layout import planned
from dropgate.conversion.matrices import Plain
from dropgate.conversion.obstacles import obstacles
from dropgate.conversion.verify import ConversionOutput, verify
from dropgate.engine.dry_boot import Question, dry_boot
from dropgate.engine.install.environment import choose_engine
from dropgate.engine.server.bench import Bench
from dropgate.gate.drift import TOP, Trace, measure_drift
from dropgate.pipeline.stages import converting, fitting
from tests.support.command import codes
from tests.support.converting import make_families, order_for, resident_converter, stored_bytes
from tests.support.real import staged

pytestmark = pytest.mark.slow
FAMILIES = ["dense", "qwen3_moe", "mixtral", "llama4", "qwen3_vl_moe", "hybrid", "mla", "glm_mtp", "gemma3"]
IN_FP8 = ["glm_mtp_fp8", "qwen3_vl_moe_fp8"]
MIXED = "nvfp4-mixed@15"
TEXT_ONLY = "--language-model-only"


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    with resident_converter():
        yield tmp_path_factory.mktemp("families")


@pytest.fixture(scope="module")
def families(root):
    return make_families(root)


@pytest.fixture(autouse=True)
def home(root, monkeypatch):
    """One for all, so that each conversion is made once."""
    monkeypatch.setenv("DROPGATE_HOME", str(root / ".home"))
    (root / ".home/recipes").mkdir(parents=True, exist_ok=True)
    return root / ".home"


def converted(folder, recipe):
    order = order_for(folder, recipe)
    return order, store.obtain(order, folder.with_suffix(".log"), lambda: "")[0]


def shapes(tensors):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def cases():
    for family in FAMILIES + IN_FP8:
        yield from ((family, recipe) for recipe in ("nvfp4", "nvfp4a16", MIXED, *["fp8"] * (family in FAMILIES)))
        yield (family, "nvfp4-gptq") if family in ("llama4", "glm_mtp_fp8") else long(family, "nvfp4-gptq")


@pytest.mark.parametrize(("family", "recipe"), list(cases()))
def test_it_converts_to_the_planned_tensors_and_passes_its_verification(families, family, recipe):
    order, output = converted(families[family], recipe)
    assert not list(obstacles(order.source, order.recipe, order.ignore, 1))
    assert shapes(output.tensors) == shapes(order.layout.tensors)
    quantised = {name.split(".")[-2] for name in output.tensors if name.endswith("weight_scale")}
    assert ("w2" if family == "mixtral" else "down_proj") in quantised
    assert "o_proj" in quantised or recipe == MIXED  # Its budget may leave both of them in 16 bits.


@pytest.mark.parametrize("gpu", [long("h100-nvl"), "rtx-pro-6000"])
@pytest.mark.parametrize("recipe", [MIXED, *map(long, ["nvfp4", "nvfp4a16", "nvfp4-gptq", "fp8"])])
def test_the_cuda_build_loads_each_output(families, gpu, recipe):
    names = FAMILIES + IN_FP8 * (recipe != "fp8")
    questions = [Question(converted(families[name], recipe)[1], Flags.parse([TEXT_ONLY])) for name in names]
    order = order_for(families["llama4"], recipe)
    questions.append(replace(questions[0], checkpoint=planned(order.source, order.recipe, order.ignore), planned=True))
    answers = dry_boot(choose_engine(EngineChoice(), on_cpu=False), gpu, Catalogue.shipped().gpus[gpu], *questions)
    seen = {
        name: (a.failure, a.loaded, bool(a.nvfp4_kernels)) for name, a in zip([*names, "plan"], answers, strict=True)
    }
    packed = (any(name.endswith("_packed") for name in each.checkpoint.tensors) for each in questions)
    assert seen == {name: (None, True, has) for name, has in zip(seen, packed, strict=True)}


def served_cases():
    yield "llama4", "nvfp4a16"
    yield from (long(family, MIXED) for family in FAMILIES + IN_FP8)
    yield from (long(*case) for case in (("qwen3_vl_moe", "nvfp4a16"), ("qwen3_moe", "fp8")))


@pytest.mark.parametrize(("family", "recipe"), list(served_cases()))
def test_served_it_predicts_as_transformers_does_for_the_source(families, family, recipe, tmp_path):
    """Far more closely than the source does without its experts, so those are computed and are the right ones."""
    known = json.loads(families[family].with_suffix(".json").read_text())
    flags = [TEXT_ONLY, *["--dtype=bfloat16"] * (family == "hybrid")]  # Its CPU kernel has no other.
    job, inspection, workload, source = staged(families[family], quantize=recipe, vllm_args=flags)
    with Bench(tmp_path) as bench:
        fitted = fitting.fit(inspection, job.settings).value
        assert bench.boot(converting.convert(job, inspection, fitted, source, workload, bench).value) is None
        served = bench.use(lambda client: client.top_logprobs(known["text"], TOP))

    def trace(places):
        return Trace(tokens=known["text"][1:], logprobs=places)

    whole, without = (trace([dict(enumerate(place)) for place in known[side]]) for side in ("whole", "without"))
    assert measure_drift(trace(served), whole).kl < measure_drift(trace(served), without).kl / 4


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4a16", "nvfp4-gptq"])
def test_draft_layers_come_through_untouched_and_are_declared_so(families, recipe):
    order, output = converted(families["glm_mtp"], recipe)
    draft = [name for name in order.source.tensors if name.startswith("model.layers.2.")]
    assert "model.layers.2.eh_proj.weight" in draft
    assert [stored_bytes(output, name) for name in draft] == [stored_bytes(order.source, name) for name in draft]
    assert r"re:.*layers\.2\..*" in output.config["quantization_config"]["ignore"]


def test_an_output_without_its_draft_layer_is_turned_down(families, tmp_path):
    order, output = converted(families["glm_mtp"], "nvfp4a16")
    weights = shutil.copytree(output.folder, tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b"layers.2.enorm", b"layers.2.other"))
    assert codes(verify(ConversionOutput(order.source, read_folder(weights.parent), order.recipe, order.ignore))) == {
        "conversion-lost"
    }


@pytest.mark.parametrize("recipe", ["nvfp4a16", "fp8"])
def test_experts_quantised_along_the_wrong_axis_are_caught_by_their_values(families, recipe, monkeypatch, tmp_path):
    """Llama 4's gate and up together are square here, so names and sizes are all in order."""

    def misread(plain):
        told = reading.fget(plain)
        for module, matrix in told["matrices"].items():
            matrix["transposed"] &= "down_proj" in module
        return told

    reading = Plain.reading
    monkeypatch.setattr(Plain, "reading", property(misread))
    monkeypatch.setenv("DROPGATE_HOME", str(tmp_path))
    with pytest.raises(
        InfrastructureError, match=r"discarded\. \[conversion-values\].*experts\.0\.gate_proj \(off by 14"
    ):
        converted(families["llama4"], recipe)


@pytest.mark.parametrize(
    ("tensor", "change"),
    [
        ("self_attn.o_proj.weight_global_scale", lambda old: (np.frombuffer(old, "<f4") * np.float32(1.1)).tobytes()),
        ("mlp.experts.3.down_proj.weight_packed", lambda old: bytes(byte >> 4 | byte << 4 & 255 for byte in old)),
        ("mlp.experts.3.up_proj.weight_scale", lambda old: old[::-1]),
        ("mlp.gate.weight", lambda old: old[512:] + old[:512]),
        ("input_layernorm.weight", lambda old: b"\x00\x40" * 256),
    ],
)
def test_any_kind_of_tensor_with_other_values_is_caught(families, tmp_path, tensor, change):
    order, output = converted(families["qwen3_moe"], "nvfp4")
    copy, name = read_folder(shutil.copytree(output.folder, tmp_path / "copy")), f"model.layers.1.{tensor}"
    with (copy.folder / "model.safetensors").open("r+b") as file:
        file.seek(copy.tensors[name].start)
        file.write(change(stored_bytes(output, name)))
    assert codes(verify(ConversionOutput(order.source, read_folder(copy.folder), order.recipe, order.ignore))) == {
        "conversion-values"
    }


SEVERAL = {
    "presets": "QuantizationModifier: {scheme: {FP8_BLOCK: ['re:.*self_attn.*'], NVFP4: ['re:.*mlp.*']}}",
    "modifiers": "QuantizationModifier: {scheme: FP8_DYNAMIC, targets: 're:.*[qkv]_proj$'}, "
    "GPTQModifier: {scheme: NVFP4, targets: [Linear], ignore: ['re:.*self_attn.*']}",
}


@pytest.mark.parametrize(("form", "output_projection"), [("presets", "F8_E4M3"), ("modifiers", "BF16")])
def test_a_recipe_may_have_several_schemes(families, home, form, output_projection):
    (home / f"recipes/{form}.yaml").write_text(f"stage: {{quant_modifiers: {{{SEVERAL[form]}}}}}")
    order, output = converted(families["qwen3_moe"], form)
    types = {name.removeprefix("model.layers.0."): tensor.dtype for name, tensor in output.tensors.items()}
    wanted = {"self_attn.k_proj.weight": "F8_E4M3", "self_attn.o_proj.weight": output_projection}
    assert types.items() >= (wanted | {"mlp.experts.0.up_proj.weight_packed": "U8"}).items()
    assert shapes(output.tensors) == shapes(order.layout.tensors)


def test_a_recipe_that_also_smooths_is_converted_by_llm_compressor_alone(families, home):
    modifiers = "SmoothQuantModifier: {smoothing_strength: 0.5}, QuantizationModifier: {scheme: NVFP4}"
    (home / "recipes/smooth.yaml").write_text(f"stage: {{quant_modifiers: {{{modifiers}}}}}")
    order, output = converted(families["dense"], "smooth")
    norm = "model.layers.0.input_layernorm.weight"
    assert stored_bytes(output, norm) != stored_bytes(order.source, norm)


def test_plain_nvfp4_is_what_llm_compressors_own_pipeline_gives(families, home):
    """A scale for the cache sends the recipe through `oneshot`, where every sample runs alone, and twice."""
    cache = "kv_cache_scheme: {num_bits: 8, type: float, strategy: tensor}"
    (home / "recipes/theirs.yaml").write_text(
        f"s: {{q_modifiers: {{QuantizationModifier: {{scheme: NVFP4, {cache}}}}}}}"
    )
    ours, theirs = (converted(families["qwen3_moe"], recipe)[1] for recipe in ("nvfp4", "theirs"))
    inputs = [name for name in ours.tensors if name.endswith("input_global_scale")]
    assert all(stored_bytes(ours, name) == stored_bytes(theirs, name) for name in ours.tensors.keys() - {*inputs})
    scales = [[np.frombuffer(stored_bytes(each, name), "<f4")[0] for name in inputs] for each in (ours, theirs)]
    assert scales[0] == pytest.approx(scales[1], rel=0.02)


def test_the_data_goes_through_the_model_once_for_all_recipes_and_budgets(families, monkeypatch, tmp_path):
    folder, steps, attempt = shutil.copytree(families["dense"], tmp_path / "dense"), [], converter._attempt
    monkeypatch.setattr(converter, "_attempt", lambda job, *rest: steps.extend(job["steps"]) or attempt(job, *rest))
    sizes = [converted(folder, recipe)[0].layout.size_bytes for recipe in ("nvfp4", "nvfp4-mixed@15", "nvfp4@30")]
    assert steps == ["inputs", "round", "sensitivity", "round", "round"]
    assert sizes[0] < sizes[1] <= 1.15 * sizes[0] < sizes[2] <= 1.3 * sizes[0]
    order_for(folder, "nvfp4").inputs_file.write_bytes(b"half a file")
    converted(folder, "nvfp4@20")
    assert steps[5:] == ["inputs", "round"]


def test_the_budget_goes_to_the_layer_that_suffers(families, tmp_path):
    """One matrix is made eight times larger, so that the output rests on it."""
    folder, name = shutil.copytree(families["dense"], tmp_path / "dense"), "model.layers.1.mlp.down_proj.weight"
    values = np.memmap(folder / "model.safetensors", "<u2", "r+", read_folder(folder).tensors[name].start, (256, 256))
    values += 3 << 7
    values.flush()
    output = converted(folder, "nvfp4-mixed@4")[1]
    assert [each for each, t in output.tensors.items() if t.dtype == "F8_E4M3" and "scale" not in each] == [name]


@pytest.mark.parametrize(
    ("family", "recipe"), [("qwen3_moe", MIXED), long("llama4", MIXED), long("mixtral", "nvfp4-gptq")]
)
def test_a_model_that_memory_cannot_hold_is_converted_from_disk_to_the_same_bytes(
    families, family, recipe, monkeypatch, tmp_path
):
    wanted, attempt = converted(families[family], recipe)[1], converter._attempt
    monkeypatch.setattr(converter, "_attempt", lambda job, *rest: attempt(job | {"device_map": "disk"}, *rest))
    output = converted(shutil.copytree(families[family], tmp_path / "copy"), recipe)[1]
    assert all(stored_bytes(output, name) == stored_bytes(wanted, name) for name in wanted.tensors)
