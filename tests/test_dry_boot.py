"""The makers' CUDA build of vLLM, asked about GPUs that are not here. Questions go in batches, to share its import."""

import json
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from dropgate import InputError
from dropgate.checkpoint.companions import read_companions
from dropgate.checkpoint.metadata import read_folder
from dropgate.config.catalogue import Catalogue, GpuSpec
from dropgate.config.flags import Flags
from dropgate.config.site import EngineChoice
from dropgate.conversion.layout import planned
from dropgate.conversion.recipe import load_recipe
from dropgate.engine import dry_boot as dry_booting
from dropgate.engine.arithmetic import path_of
from dropgate.engine.dry_boot import Question, dry_boot
from dropgate.engine.install.environment import choose_engine, ensure_environment
from dropgate.engine.install.toolchain import check_toolchain, compiler_settings
from dropgate.fit.plan import make_plan
from dropgate.fit.releases import Release
from dropgate.fit.setup import Model, Setup
from dropgate.hardware.machine import Machine
from dropgate.pipeline.stages.exact import plan_from
from dropgate.runtime.processes import child_environment
from tests.support.command import SHARED, codes, run_json
from tests.support.families import CONFIGS
from tests.support.tiny import CONFIG, Tiny, llama_shapes, tiny_moe, write_hollow

pytestmark = pytest.mark.slow
CUDA = choose_engine(EngineChoice(), on_cpu=False)
GPUS = Catalogue.shipped().gpus
DOWN = "model.layers.1.mlp.down_proj.weight"
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
RUNS_CODE = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}, "architectures": ["NovelForCausalLM"]}


def wide(folder, **changes):
    """Wide enough for every kernel's tiles."""
    model = Tiny(folder)
    model.edit("config.json", **WIDE | {"torch_dtype": "bfloat16"} | changes)
    shapes = llama_shapes(CONFIG | WIDE)
    write_hollow(model.folder / "model.safetensors", {name: ("BF16", shape) for name, shape in shapes.items()})
    return model


def converted(model, name, flags=""):
    checkpoint, recipe = model.read(), load_recipe(name)
    return Question(
        planned(checkpoint, recipe, recipe.ignoring(checkpoint.tensors, 2)), Flags.parse([flags]), planned=True
    )


def questions(root):
    def asked(name, flags="", make=Tiny, tensors=None, **config):
        model = make(root / name)
        model.edit("config.json", **config)
        if tensors:
            model.retensor(tensors(model.tensors()))
        parsed = Flags.parse([flags])
        return name, Question(model.read(), parsed, companions=read_companions(parsed))

    Tiny(root / "draft")
    draft = json.dumps({"method": "draft_model", "model": str(root / "draft"), "num_speculative_tokens": 2})
    code = asked("own code", **RUNS_CODE)[1].checkpoint.folder
    (code / "novel.py").write_text(f"open({str(root / 'code ran')!r}, 'w')")
    (root / "hybrid").mkdir()
    (root / "hybrid/config.json").write_text(json.dumps(CONFIGS["nemotron_h"]))
    return dict(
        [
            asked("sound"),
            asked("experts", make=tiny_moe),
            asked("two stages", "-pp 2"),
            asked("two replicas", "-dp 2 -ep", make=tiny_moe),
            asked("with a draft", f"--speculative-config {draft}"),
            asked("quantised as it loads", "-q fp8", make=wide),
            asked("not quantised", make=wide),
            asked("unknown method", quantization_config={"quant_method": "novel"}),
            asked("unknown architecture", model_type="novel", architectures=["NovelForCausalLM"]),
            asked("only the name is new", architectures=["NovelForCausalLM"]),
            asked("renamed", tensors=lambda t: {DOWN: None, DOWN.replace("down", "out"): t[DOWN]}),
            asked("misshapen", tensors=lambda t: {DOWN: np.zeros((32, 128), np.float16)}),
            asked("no final norm", tensors=lambda _: {"model.norm.weight": None}),
            asked("three GPUs", "-tp 3"),
            asked("too long", "--max-model-len 9999"),
            asked("misspelt", "--linear-backend no-such"),
            ("own code", Question(read_folder(code), Flags())),
            ("hybrid", Question(read_folder(root / "hybrid"), Flags.of(max_model_len=2048))),
            *((name, converted(wide(root / name), name)) for name in ("nvfp4", "nvfp4a16", "fp8")),
        ]
    )


@pytest.fixture(scope="module", params=[None, pytest.param("0.36.0", marks=pytest.mark.long)])
def hopper(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("dry")
    engine = choose_engine(EngineChoice(version=request.param) if request.param else EngineChoice(), on_cpu=False)
    asked = questions(root)
    answers = dict(zip(asked, dry_boot(engine, "h100-nvl", GPUS["h100-nvl"], *asked.values()), strict=True))

    def plan(name, **flags):
        question = asked[name]
        model = Model.read(question.checkpoint.documents, question.checkpoint.tensors, question.flags)
        model = model.beside(question.companions.values())
        setup = Setup(model, "h100-nvl", GPUS["h100-nvl"], Release(engine.release), question.flags | Flags.of(**flags))
        return plan_from(setup, question, answers[name], engine)[1]

    return SimpleNamespace(root=root, engine=engine, asked=asked, answers=answers, plan=plan)


@pytest.mark.parametrize(
    "name", ["sound", "experts", "two stages", "two replicas", "with a draft", "nvfp4", "nvfp4a16", "fp8"]
)
def test_what_is_sound_builds_and_every_tensor_finds_its_place(hopper, name):
    answer = hopper.answers[name]
    assert (answer.failure, answer.loaded) == (None, True)
    assert answer.attention_backend and hopper.plan(name).fits


def test_the_weights_are_those_of_the_headers_and_of_each_stage(hopper):
    headers = sum(tensor.size_bytes for tensor in hopper.asked["sound"].checkpoint.tensors.values())
    (whole,), stages = (hopper.answers[name].measured.weights_bytes for name in ("sound", "two stages"))
    rotary_table = 2048 * 32 * 2
    assert headers <= whole <= 1.01 * (headers + rotary_table)
    assert len(stages) == 2 and max(stages) < whole <= sum(stages)


def test_a_model_that_is_quantised_as_it_loads_is_weighed_afterwards(hopper):
    linear = sum(t.elements for name, t in hopper.asked["not quantised"].checkpoint.tensors.items() if "_proj" in name)
    (before,), (after,) = (hopper.answers[n].measured.weights_bytes for n in ("not quantised", "quantised as it loads"))
    assert before - after == pytest.approx(linear, rel=0.03)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("unknown method", "Unknown quantization method"),
        ("unknown architecture", "novel"),
        ("renamed", "out_proj"),
        ("misshapen", ""),
        ("no final norm", "norm.weight"),
    ],
)
def test_what_vllm_cannot_load_fails(hopper, name, words):
    plan = hopper.plan(name)
    (finding,) = (each for each in plan.findings if each.ends_run)
    assert (finding.code, finding.severity, plan.fits) == ("dry-boot-refused", "block", False)
    assert words in finding.message


def test_a_refusal_of_the_settings_is_not_the_models(hopper):
    assert {hopper.answers[name].refusal.fault for name in ("three GPUs", "too long", "misspelt")} == {"flags"}
    assert codes(hopper.plan("three GPUs").findings, "block") == {"impossible-layout"}
    with pytest.raises(InputError, match=r"refused its flags.*no.such"):
        hopper.plan("misspelt")


def test_a_fallback_on_transformers_is_reported(hopper):
    assert "transformers-backend" in codes(hopper.plan("only the name is new").findings, "warn")
    assert "transformers-backend" not in codes(hopper.plan("sound").findings)


def test_a_repos_code_is_not_run_and_that_is_no_refusal(hopper):
    plan = hopper.plan("own code")
    assert (plan.exact, plan.fits, (hopper.root / "code ran").exists()) == (False, True, False)
    assert "dry-boot-incomplete" in codes(plan.findings, "note")


def test_a_draft_counts_and_makes_the_plan_an_estimate(hopper):
    alone, both = hopper.plan("sound"), hopper.plan("with a draft")
    assert (alone.exact, both.exact) == (True, False) and both.weights_gib > 1.5 * alone.weights_gib


def test_a_hybrid_is_told_how_many_sequences_will_start(hopper):
    plan = hopper.plan("hybrid", kv_cache_memory_bytes=100 * hopper.answers["hybrid"].measured.block_bytes[0])
    assert (plan.sequences, plan.most_sequences) == (1024, 100)
    assert "too-many-sequences" in codes(plan.findings) and hopper.plan("sound").most_sequences is None


def test_a_repeat_starts_no_process_whatever_the_memory(hopper, monkeypatch):
    monkeypatch.setattr(dry_booting, "Child", None)
    again = replace(hopper.asked["sound"], flags=Flags.of(gpu_memory_utilization=0.5))
    assert dry_boot(hopper.engine, "h100-nvl", GPUS["h100-nvl"], again) == [hopper.answers["sound"]]


def test_the_kernel_path_is_vllms_choice_for_each_gpu(hopper, tmp_path):
    def path(gpu, answer, w4a4):
        return path_of(answer.nvfp4_kernels, Machine(name="m", gpu=gpu, spec=GPUS[gpu]), w4a4)

    asked = [
        hopper.asked["nvfp4"],
        hopper.asked["nvfp4a16"],
        converted(wide(tmp_path / "m"), "nvfp4", "--linear-backend marlin"),
    ]
    native, weights_only, matched = dry_boot(hopper.engine, "rtx-pro-6000", GPUS["rtx-pro-6000"], *asked)
    assert (path("rtx-pro-6000", native, True), path("rtx-pro-6000", weights_only, False)) == ("native", "weights-only")
    assert path("rtx-pro-6000", matched, True) == path("h100-nvl", hopper.answers["nvfp4"], True) == "weights-only"
    assert not hopper.answers["fp8"].nvfp4_kernels


@pytest.mark.long
def test_a_gpu_with_no_kernel_is_blamed_and_one_that_has_it_is_named(tmp_path):
    question, volta = (
        converted(wide(tmp_path / "m", torch_dtype="float16"), "nvfp4"),
        GpuSpec(memory_gib=32, compute_capability=7),
    )
    model = Model.read(question.checkpoint.documents, question.checkpoint.tensors, Flags())
    (answer,) = dry_boot(CUDA, "v100", volta, question)
    plan = plan_from(Setup(model, "v100", volta, Release(CUDA.release), Flags()), question, answer, CUDA)[1]
    (finding,) = (each for each in plan.findings if each.code == "card-unsupported")
    assert (finding.severity, "It builds on h100-sxm" in finding.fix) == ("block", True)


@pytest.mark.skipif(not (SHARED / "fit/configs").exists(), reason="the real configs of ../shared are absent")
@pytest.mark.long
@pytest.mark.parametrize(("gpu", "cards"), [("rtx-pro-6000", 1), ("h100-nvl", 2)])
def test_the_estimate_is_within_one_percent_on_real_configs(gpu, cards):
    flags = Flags.of(max_model_len=8192, tensor_parallel_size=cards, kv_cache_memory_bytes=20 * 2**30)
    asked = [Question(read_folder(folder), flags) for folder in sorted((SHARED / "fit/configs").glob("*--*"))]
    roomy = GPUS[gpu].model_copy(update={"memory_gib": 2000})  # So that those which do not fit have a cache too.
    assert len(asked) > 20
    for question, answer in zip(asked, dry_boot(CUDA, gpu, GPUS[gpu], *asked), strict=True):
        name, model = question.checkpoint.folder.name, Model.read(question.checkpoint.documents, {}, flags)
        assert answer.measured, (name, answer.failure)
        setup = Setup(model, gpu, GPUS[gpu], Release(CUDA.release), flags)
        assert (setup.batch_tokens, setup.sequences) == (answer.measured.batch_tokens, answer.measured.sequences)
        setup = replace(setup.with_flags(max_num_batched_tokens=setup.batch_tokens), spec=roomy)
        ours, theirs = make_plan(setup), make_plan(replace(setup, measured=answer.measured))
        assert ours.weights_gib == pytest.approx(theirs.weights_gib, rel=0.01), name
        assert ours.kv_tokens == pytest.approx(theirs.kv_tokens, rel=0.01), name
        assert (ours.most_sequences is None) == (theirs.most_sequences is None), name


def test_fit_exact_weighs_a_model_that_does_not_fit_from_a_config_that_the_estimate_misreads(tmp_path):
    """Mamba 2 has no attention, so the estimate cannot even read its sizes."""
    sizes = {"hidden_size": 8192, "num_hidden_layers": 128, "num_heads": 256, "head_dim": 64, "vocab_size": 32768}
    config = {"model_type": "mamba2", "architectures": ["Mamba2ForCausalLM"], "dtype": "bfloat16", **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "--exact" in run_json("fit", tmp_path, "--gpu", "l40s", code=2)["fix"]
    answer = run_json("fit", tmp_path, "--gpu", "l40s", "--exact", "-tp", "2", "--max-model-len", "2k", code=1)
    each_layer = 8192 * (2 * 16384 + 2 * 8 * 128 + 256) + 16384 * 8192
    assert answer["weights_gib"] == pytest.approx((128 * each_layer + 2 * 32768 * 8192) / 2**30, rel=0.01)
    assert (answer["exact"], answer["attention_backend"], answer["answer"]) == (True, "MAMBA2_ATTN", "does-not-fit")
    assert "attention: MAMBA2_ATTN" in answer["kernels"] and answer["changes"]


@pytest.mark.long
def test_check_and_a_triage_learn_of_a_refusal_before_any_weights_are_fetched(hub, site, tmp_path):
    model = wide(tmp_path / "model")
    shapes = llama_shapes(CONFIG | WIDE) | {"model.extra.weight": (2048, 2048)}
    write_hollow(model.folder / "model.safetensors", {name: ("BF16", shape) for name, shape in shapes.items()})
    hub.publish("acme/odd-instruct", model.folder)
    assert run_json("check", "acme/odd-instruct", code=0)["verdict"] == "pass"
    assert codes(run_json("check", "acme/odd-instruct", "--gpu", "h100-nvl", code=1), "block") == {"dry-boot-refused"}
    site("hosts: {prod: {role: production, gpu: h100-nvl, cards: 2, link: nvlink}}")
    answer = run_json("triage", "acme/odd-instruct", code=1)
    assert (answer["stage"], "extra" in answer["reason"], answer["fit"][-1]["exact"]) == ("dry_boot", True, True)
    assert hub.sent["model.safetensors"] < 2**20


def test_the_engines_own_nvcc_compiles_for_both_kinds_of_gpu(monkeypatch):
    ensure_environment(CUDA)
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    for gpu in ("h100-nvl", "rtx-pro-6000"):
        assert not list(check_toolchain(CUDA, Machine(name="m", gpu=gpu, spec=GPUS[gpu], cuda="13.0")))
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    old = Machine(name="m", gpu="h100-nvl", spec=GPUS["h100-nvl"], cuda="12.8")
    assert codes(check_toolchain(CUDA, old), "block") == {"driver-too-old", "no-compiler"}


@pytest.mark.long
def test_flashinfer_builds_a_kernel_with_only_what_the_engine_brings(tmp_path, monkeypatch):
    """The driver's library, which a host with a GPU has, is an empty one here."""
    python = ensure_environment(CUDA)
    subprocess.run(["gcc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "libcuda.so.1"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    env = child_environment(compiler_settings(CUDA) | {"FLASHINFER_CUDA_ARCH_LIST": "9.0a"})
    env["PATH"] = f"{python.parent}:/usr/bin:/bin"
    script = "from flashinfer.jit.page import gen_page_module\nspec = gen_page_module()\nspec.build(False)\n"
    script += "print(spec.jit_library_path.exists())"
    result = subprocess.run([python, "-c", script], env=env, capture_output=True, text=True)
    assert result.stdout.split()[-1:] == ["True"], (result.stdout + result.stderr)[-3000:]
