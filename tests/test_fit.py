import json

import pytest

from benchmarks import fit_error
from dropgate.checkpoint.config import BadConfigError, shipped_defaults
from dropgate.checkpoint.headers import Tensor
from dropgate.config.catalogue import Catalogue
from dropgate.config.flags import Flags
from dropgate.fit.advice import smallest_changes
from dropgate.fit.families import transformers_defaults
from dropgate.fit.plan import make_plan
from dropgate.fit.releases import Release
from dropgate.fit.setup import Model, Setup
from dropgate.fit.sizing import options
from tests.support.command import codes
from tests.support.sizes import (
    DEEPSEEK_V3,
    GEMMA_3_27B,
    LLAMA_4_SCOUT,
    LLAMA_8B,
    LLAMA_70B,
    LLAMA_405B,
    TWO_SEARCHED_LAYERS,
)
from tests.support.tiny import llama_shapes

GPUS = Catalogue.shipped().gpus
needs_cases = pytest.mark.skipif(not fit_error.CASES.exists(), reason="the logged cases in ../shared/fit are absent")


def setup(config, gpu="h100-nvl", flags="", tensors=None, release=(0, 35), **more):
    parsed = Flags.parse([flags])
    return Setup(
        Model.read({"config.json": config}, tensors or {}, parsed), gpu, GPUS[gpu], Release(release), parsed, **more
    )


def plan(*args, **options):
    return make_plan(setup(*args, **options))


def test_llama_70b_takes_320_kib_a_token():
    assert plan(LLAMA_70B).needed_kv_gib == 131072 * 320 / 2**20 == 40
    assert plan(LLAMA_70B, flags="--kv-cache-dtype fp8").needed_kv_gib == 20


@pytest.mark.parametrize(
    ("config", "gpu", "flags", "answer"),
    [
        (LLAMA_70B, "h100-nvl", "-q fp8 --max-model-len 32K", "fits"),
        (LLAMA_70B, "rtx-pro-6000", "-q fp8 --max-model-len 32K", "fits"),
        (LLAMA_70B, "h200", "-q fp8 --max-model-len 32K", "fits"),
        (LLAMA_70B, "h100-nvl", "--max-model-len 32K", "does-not-fit"),
        (LLAMA_70B, "rtx-pro-6000", "--max-model-len 32K", "does-not-fit"),
        (LLAMA_70B, "h100-nvl", "-q fp8 --max-model-len 45k", "marginal"),
        (DEEPSEEK_V3, "h100-sxm", "-tp 8", "does-not-fit"),
        (DEEPSEEK_V3, "h200", "-tp 8", "fits"),
        (LLAMA_405B, "h100-sxm", "-tp 8 -q fp8", "fits"),
    ],
)
def test_known_answers(config, gpu, flags, answer):
    assert plan(config, gpu, flags).answer == answer


def test_an_h200_has_50_to_60_gib_left_beside_70b_in_fp8():
    assert 50 < plan(LLAMA_70B, "h200", "-q fp8 --max-model-len 32K").available_kv_gib < 60


@pytest.mark.parametrize(
    ("config", "billions", "rotary_gib"),
    [
        (LLAMA_8B, 8.03, 1 / 32),
        (GEMMA_3_27B, 27.43, 9 / 32),
        (LLAMA_4_SCOUT, 108.6, 2.5),
        (TWO_SEARCHED_LAYERS, 2.957, 1 / 32),
    ],
)
def test_weights_from_a_config_are_the_parameters_and_the_rotary_table(config, billions, rotary_gib):
    assert plan(config).weights_gib == pytest.approx(billions * 2e9 / 2**30 + rotary_gib, rel=0.003)


def headers(config, dtype="BF16"):
    return {name: Tensor(dtype, shape) for name, shape in llama_shapes(config).items()}


@pytest.mark.parametrize("flags", ["", "-tp 16", "-pp 3", "-q fp8 -tp 2", "--dtype float32"])
@pytest.mark.parametrize("dtype", ["BF16", "F32"])
def test_headers_and_config_agree(flags, dtype):
    from_headers = plan(LLAMA_70B, flags=flags, tensors=headers(LLAMA_70B, dtype))
    assert from_headers.weights_gib == pytest.approx(plan(LLAMA_70B, flags=flags).weights_gib)


NVFP4 = {"weights": {"num_bits": 4, "type": "float", "group_size": 16}, "targets": ["Linear"]}


@pytest.mark.parametrize(
    ("block", "pack"),
    [
        ({"quant_method": "fp8"}, lambda out, inner: {"weight": Tensor("F8_E4M3", (out, inner))}),
        (
            {"quant_method": "awq", "bits": 4, "group_size": 128},
            lambda out, inner: {
                "qweight": Tensor("I32", (inner, out // 8)),
                "qzeros": Tensor("I32", (inner // 128, out // 8)),
                "scales": Tensor("F16", (inner // 128, out)),
            },
        ),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": NVFP4}, "ignore": ["re:.*lm_head$"]},
            lambda out, inner: {
                "weight_packed": Tensor("U8", (out, inner // 2)),
                "weight_scale": Tensor("F8_E4M3", (out, inner // 16)),
            },
        ),
    ],
)
def test_a_stored_quantisation_weighs_the_same_from_headers_and_from_config(block, pack):
    tensors = {}
    for name, tensor in headers(LLAMA_8B).items():
        parts = pack(*tensor.shape) if "_proj" in name else {"weight": tensor}
        tensors |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    config = LLAMA_8B | {"quantization_config": block}
    exact = sum(tensor.size_bytes for tensor in tensors.values()) / 2**30 + 1 / 32
    assert plan(config, tensors=tensors).weights_gib == pytest.approx(exact)
    assert plan(config).weights_gib == pytest.approx(exact)


def test_tensors_that_vllm_does_not_load_are_not_counted():
    unused = {name: Tensor("BF16", (9999, 9999)) for name in ("model.layers.32.eh_proj.weight", "mtp.fc.weight")}
    tied = LLAMA_8B | {"tie_word_embeddings": True}
    assert plan(tied, tensors=headers(LLAMA_8B) | unused).weights_gib == pytest.approx(plan(tied).weights_gib)


def test_kv_heads_split_no_further_than_one_a_gpu_and_mla_not_at_all():
    assert plan(LLAMA_70B, flags="-tp 16").needed_kv_gib == plan(LLAMA_70B, flags="-tp 8").needed_kv_gib == 5
    assert plan(DEEPSEEK_V3, flags="-tp 8").needed_kv_gib == plan(DEEPSEEK_V3).needed_kv_gib


@pytest.mark.parametrize(
    ("config", "gpu", "flags", "code"),
    [
        (LLAMA_8B, "h200", "-tp 3", "impossible-layout"),
        (LLAMA_8B, "h200", "-pp 33", "impossible-layout"),
        (DEEPSEEK_V3, "b300", "-tp 32", "impossible-layout"),
        (LLAMA_8B, "h200", "--max-model-len 200k", "context-too-short"),
        (LLAMA_8B, "h200", "--kv-cache-dtype nvfp4", "impossible-format"),
        (LLAMA_8B, "h200", "-q awq", "impossible-format"),
    ],
)
def test_what_vllm_refuses_is_named(config, gpu, flags, code):
    result = plan(config, gpu, flags)
    assert (result.answer, result.fits, codes(result.findings, "block")) == ("impossible", False, {code})


def test_tensor_parallelism_without_nvlink_draws_a_warning():
    assert "no-nvlink" in codes(plan(LLAMA_8B, "rtx-pro-6000", "-tp 2").findings, "warn")
    assert not plan(LLAMA_8B, "h100-nvl", "-tp 2 --gpu-memory-utilization 0.92").findings


def test_an_unknown_architecture_is_marked_and_never_surely_refused_for_its_cache():
    unknown = LLAMA_8B | {"model_type": "novel", "sliding_window": 128, "layer_types": ["sliding_attention"] * 32}
    result = plan(unknown, "l4", tensors=headers(LLAMA_8B))
    assert (result.estimate, result.fits, result.answer) == (True, False, "marginal")
    assert result.needed_kv_gib == plan(LLAMA_8B).needed_kv_gib
    assert plan(LLAMA_70B | {"model_type": "novel"}, "l4", tensors=headers(LLAMA_70B)).answer == "does-not-fit"


def test_the_largest_length_is_the_last_that_fits():
    for config, flags in ((LLAMA_70B, "-q fp8"), (GEMMA_3_27B, "--gpu-memory-utilization 0.7")):
        largest = plan(config, flags=flags).largest_max_model_len
        assert plan(config, flags=f"{flags} --max-model-len {largest}").fits
        assert not plan(config, flags=f"{flags} --max-model-len {largest + 1}").fits


def test_every_suggested_change_really_fits():
    changes = [change.flags for change in smallest_changes(setup(LLAMA_70B))]
    assert changes[0].startswith("--quantization fp8 --max-model-len")
    assert "NVFP4 weights --kv-cache-dtype fp8" in changes
    for flags in changes:
        convert = "nvfp4" if "NVFP4" in flags else None
        assert plan(LLAMA_70B, flags=flags.replace("NVFP4 weights", "").strip(), convert=convert).answer == "fits"


def test_sizing_takes_the_fewest_gpus_that_hold_the_load_and_its_headroom():
    found = options(setup(LLAMA_70B, flags="--max-model-len 32k"), GPUS, {"h200": 3.5}, 8, 0.2)
    assert [option.memory_gib for option in found] == sorted(option.memory_gib for option in found)
    assert all(option.max_concurrency >= 9.6 for option in found)
    (fp8,) = (option for option in found if (option.gpu, option.precision) == ("h200", "fp8"))
    assert (fp8.count, fp8.link, fp8.cost_per_hour, fp8.power_w) == (2, "NVLink", 7, 1400)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": "wide"},
        {"num_attention_heads": 0},
        {"num_hidden_layers": 10**9},
        {"layer_types": ["full"]},
        {"rope_scaling": {"type": "yarn", "factor": "x"}},
    ],
)
def test_nonsense_in_a_config_is_one_kind_of_error(change):
    with pytest.raises(BadConfigError):
        plan(LLAMA_8B | change)


@pytest.mark.slow
def test_the_shipped_defaults_are_those_of_transformers():
    assert shipped_defaults() == json.loads(json.dumps(transformers_defaults()))


@needs_cases
def test_the_logged_cases_are_met_on_average():
    results = fit_error.measure(fit_error.load_cases()).values()
    for figure, limit_percent in zip(fit_error.FIGURES, (1, 2, 3), strict=True):
        errors = [abs(result[figure]) for result in results if figure in result]
        assert len(errors) > 20
        assert sum(errors) / len(errors) < limit_percent


@needs_cases
def test_given_the_logged_memory_the_cache_arithmetic_gives_the_logged_tokens():
    """Logs round memory to 0.01 GiB. Where no release is logged, or stages differ, the log does not say enough."""
    checked = 0
    for case in fit_error.load_cases():
        logged, base = case["logged"], fit_error.setup_of(case)
        if (logged["available_kv_gib"] or 0) <= 0 or not case.get("vllm_version") or base.pipeline_parallel > 1:
            continue
        if case["id"] == "gptoss-120b-len98k":  # Its concurrency is that of 8,192 batched tokens, not the 2,048 noted.
            base = base.with_flags(max_num_batched_tokens=8192)
        roomy = Setup(base.model, base.gpu, base.spec.model_copy(update={"memory_gib": 999}), base.release, base.flags)
        result = make_plan(roomy.with_flags(kv_cache_memory_bytes=int(logged["available_kv_gib"] * 2**30)))
        ours = {"kv_needed_gib": result.needed_kv_gib, "estimated_max_len": result.largest_max_model_len}
        for name, value in (result.model_dump() | ours).items():
            if name in (*ours, "kv_tokens", "max_concurrency") and logged[name]:
                assert value == pytest.approx(logged[name], rel=0.005), (case["id"], name)
                checked += 1
    assert checked > 45
