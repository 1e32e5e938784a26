"""Checkpoints that somebody else quantised: each fault, and the healthy ones that look like it."""

import json
import re

import numpy as np
import pytest

from dropgate.checkpoint import stream
from dropgate.checkpoint.config import ModelConfig
from dropgate.checks.quantisation import QuantisedLayers, check_quantisation
from dropgate.config.flags import Flags
from dropgate.engine.install.support import shipped_support
from tests.support.checking import checked, serious
from tests.support.command import SHARED
from tests.support.quantised import FORMATS, FP8, Quantised, full

MISMATCH, MISSING, BAD = "block quantisation-mismatch", "block missing-tensors", "block bad-scale"
DOWN, UP = "model.layers.1.mlp.down_proj", "model.layers.1.mlp.up_proj"


def declare(**settings):
    return lambda model: model.settings.update(settings)


def drop(pattern):
    return lambda model: [model.tensors.pop(name) for name in list(model.tensors) if re.search(pattern, name)]


def value(name, number, count=1):
    def change(model):
        model.tensors[name][1].reshape(-1)[:count] = number

    return change


def cache(scale=0.02, layers=(0, 1), **settings):
    def change(model):
        model.settings.update(settings or {"kv_cache_scheme": FP8})
        model.tensors |= {f"model.layers.{n}.self_attn.{k}_scale": full("F32", scale, 1) for n in layers for k in "kv"}

    return change


def stacked(dead):
    def change(model):
        model.tensors["model.layers.0.mlp.experts.down_proj_weight_scale"] = scales = full("F8_E4M3", 0x50, 4, 64, 8)
        scales[1][dead] = 0

    return change


def mixed(algorithm):
    return declare(quant_algo="MIXED_PRECISION", quantized_layers={DOWN: {"quant_algo": algorithm}})


def nothing(_):
    pass


CASES = {
    "an unknown method": ("gptq", declare(quant_method="hqq"), {}, "block quantisation-unsupported"),
    "a deprecated one": ("channel fp8", declare(quant_method="fbgemm_fp8"), {}, "block quantisation-unsupported"),
    "one under another name": ("gptq", declare(quant_method="auto-round"), {}, None),
    "an unknown algorithm": ("modelopt", declare(quant_algo="W4A8_AWQ"), {}, "block quantisation-unsupported"),
    "no method": ("nvfp4", lambda model: model.settings.clear(), {}, "block quantisation-undeclared"),
    "nothing quantised": ("awq", nothing, {"plain": "_proj"}, MISMATCH),
    "another format": ("channel fp8", declare(**FORMATS["nvfp4"][0]), {}, MISMATCH),
    "plain, not listed": ("block fp8", nothing, {"plain": "o_proj"}, MISMATCH),
    "plain, found by its type": ("gptq", nothing, {"plain": "o_proj"}, None),
    "plain, listed": ("nvfp4", declare(ignore=["re:.*o_proj$"]), {"plain": "o_proj"}, None),
    "a pattern that is not anchored": ("nvfp4", declare(ignore=["re:o_proj"]), {"plain": "o_proj"}, MISMATCH),
    "a glob where vLLM takes none": ("nvfp4", declare(ignore=["*o_proj"]), {"plain": "o_proj"}, MISMATCH),
    "a glob where it does": ("modelopt", declare(ignore=["*.self_attn*"]), {"plain": "self_attn"}, None),
    "a broken pattern": ("nvfp4", declare(ignore=["re:("]), {}, "block bad-config"),
    "quantised, yet listed": ("modelopt", declare(ignore=["model.layers.0*"]), {}, MISMATCH),
    "the router's name begins another's": ("block fp8", declare(modules_to_not_convert=["gate"]), {}, None),
    "half of a fused layer": ("nvfp4", declare(ignore=["re:.*q_proj$"]), {"plain": "q_proj"}, MISMATCH),
    "one plain expert": ("gptq", nothing, {"experts": True, "plain": "experts.2"}, MISMATCH),
    "no global scale": ("nvfp4", drop(f"{DOWN}.weight_global"), {}, MISSING),
    "no input scales at all": ("static fp8", drop("input_scale"), {}, MISSING),
    "weights alone, as declared": (
        "modelopt",
        lambda m: (drop("input_")(m), declare(quant_algo="W4A16_NVFP4")(m)),
        {},
        None,
    ),
    "an expert never reached": ("nvfp4", drop(r"experts\.3.*input_global"), {"experts": True}, MISSING),
    "no zero points": ("awq", drop(f"{DOWN}.qzeros"), {}, MISSING),
    "other blocks": ("block fp8", declare(weight_block_size=[16, 16]), {}, "block misshapen-tensors"),
    "other groups": ("awq", declare(group_size=64), {}, "block misshapen-tensors"),
    "other bits": ("gptq", declare(bits=8), {}, "block misshapen-tensors"),
    "a router in AWQ's list": ("awq", declare(modules_to_not_convert=["gate"]), {"experts": True}, None),
    "listed by its fused name": ("nvfp4", declare(ignore=["re:.*qkv_proj"]), {}, MISMATCH),
    "one static layer without": (
        "static fp8",
        lambda m: (declare(quant_method="modelopt", quant_algo="FP8")(m), drop(f"{DOWN}.input")(m)),
        {},
        MISSING,
    ),
    "a mix": ("modelopt", mixed("NVFP4"), {}, None),
    "a mix that is not so": ("modelopt", mixed("FP8"), {}, MISMATCH),
    "a negative scale": ("block fp8", value(f"{DOWN}.weight_scale_inv", -1e-4), {}, BAD),
    "a negative FP8 scale": ("nvfp4", value(f"{DOWN}.weight_scale", 0xD0), {}, BAD),
    "AutoRound's signs": ("gptq", value(f"{DOWN}.scales", -0.01, 40), {}, None),
    "a zero among a layer's scales": ("channel fp8", value(f"{DOWN}.weight_scale", 0), {}, BAD),
    "a block that underflowed": ("nvfp4", value(f"{DOWN}.weight_scale", 0, 9), {}, None),
    "most blocks did": ("nvfp4", value(f"{DOWN}.weight_scale", 0, 400), {}, BAD),
    "one of stacked experts": ("block fp8", stacked(2), {}, BAD),
    "a row of stacked experts": ("block fp8", stacked(np.s_[2, 5]), {}, None),
    "a denormal scale": ("modelopt", value(f"{DOWN}.input_scale", 1e-42), {}, BAD),
    "a dead row's": ("channel fp8", value(f"{DOWN}.weight_scale", 1e-42), {}, "warn bad-scale"),
    "an infinite one": ("modelopt", value(f"{DOWN}.weight_scale_2", np.inf), {}, "block non-finite-weights"),
    "fused scales": ("modelopt", value(f"{UP}.weight_scale_2", 2e-4), {}, "hold fused-scales-differ"),
    "fused inputs": ("nvfp4", value(f"{UP}.input_global_scale", 800), {}, "warn fused-scales-differ"),
    "scales that are not fused": ("modelopt", value(f"{DOWN}.weight_scale_2", 2e-4), {}, None),
    "a cache's scales": ("channel fp8", cache(), {}, None),
    "negative ones": ("channel fp8", cache(-1), {}, BAD),
    "zero, and not declared": ("channel fp8", cache(0, unused=True), {}, "warn bad-scale"),
    "none for a layer": ("modelopt", cache(layers=[0], kv_cache_quant_algo="FP8"), {}, "block cache-scales-missing"),
    "none from ModelOpt": ("modelopt", cache(layers=[], kv_cache_quant_algo="FP8"), {}, "warn cache-scales-missing"),
}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("experts", [False, True])
def test_a_sound_checkpoint_of_each_format_passes(tmp_path, form, experts):
    assert not serious(checked(Quantised(tmp_path / "m", form, experts=experts).saved()))


@pytest.mark.parametrize("case", CASES)
def test_a_fault_is_found_and_its_look_alike_is_not(tmp_path, monkeypatch, case):
    monkeypatch.setattr(stream, "CHUNK_BYTES", 200)
    form, change, options, finding = CASES[case]
    change(model := Quantised(tmp_path / "m", form, **options))
    assert serious(checked(model.saved())) == {finding} - {None}


def test_a_finding_names_the_file_that_declares_it(tmp_path):
    model = Quantised(tmp_path / "m", "modelopt", plain="o_proj")
    model.settings.clear()
    model.model.edit("hf_quant_config.json", quantization={"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]})
    (finding,) = (each for each in checked(model.saved()) if each.ends_run)
    assert "exclude_modules in hf_quant_config.json" in finding.fix


@pytest.mark.skipif(not (SHARED / "fit").exists(), reason="the real configs in ../shared/fit are absent")
def test_every_real_configs_method_is_one_that_vllm_has(tiny):
    tiny.remove("model.safetensors")
    configs = [ModelConfig(json.loads(path.read_bytes())) for path in (SHARED / "fit/configs").glob("*/config.json")]
    assert sum(bool(config.quantization) for config in configs) > 5
    assert not [
        f
        for c in configs
        for f in check_quantisation(QuantisedLayers(tiny.read(), c, Flags(), shipped_support()[-1], True))
    ]
