"""Real llm-compressor on tiny models, and every verification against an output damaged for it."""

import json
import shutil
import struct
import subprocess
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import replace

import psutil
import pytest

from dropgate import InfrastructureError, paths
from dropgate.checkpoint.metadata import read_folder
from dropgate.checkpoint.scan import scan
from dropgate.config.catalogue import Catalogue
from dropgate.config.flags import Flags
from dropgate.config.site import CalibrationChoice, EngineChoice
from dropgate.conversion import store
from dropgate.conversion.calibration import load_calibration
from dropgate.conversion.converter import Order, check_room
from dropgate.conversion.layout import planned
from dropgate.conversion.recipe import load_recipe
from dropgate.conversion.verify import ConversionOutput, verify
from dropgate.engine.dry_boot import Question, dry_boot
from dropgate.engine.install.environment import choose_engine, ensure_environment
from dropgate.runtime.processes import child_environment
from tests.support.command import ROOT, codes
from tests.support.tiny import Tiny, tiny_moe

pytestmark = pytest.mark.slow
ENGINE = choose_engine(EngineChoice(), on_cpu=True)
EXPERT = "model.layers.1.mlp.experts.3"


def order_for(model, name):
    recipe, source = load_recipe(name), model.read()
    data = load_calibration(CalibrationChoice(samples=2, max_tokens=64), ())
    return Order(source, str(model), recipe, recipe.ignoring(source.tensors, 2), data)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    order = order_for(tiny_moe(folder / "source"), "nvfp4")
    return order, store.obtain(order, folder / "log", lambda: "")[0]


@pytest.fixture
def copied(moe, tmp_path):
    return shutil.copytree(moe[1].folder, tmp_path / "copy")


def tensor_bytes(checkpoint, name):
    tensor = checkpoint.tensors[name]
    shard = next(shard.name for shard in checkpoint.shards if name in shard.tensors)
    return (checkpoint.folder / shard).read_bytes()[tensor.start : tensor.start + tensor.size_bytes]


def test_every_expert_is_converted_and_the_router_is_untouched(moe):
    order, output = moe
    assert {f"{EXPERT}.down_proj.{part}" for part in ("weight_packed", "input_global_scale")} <= output.tensors.keys()
    for name in ("model.layers.0.mlp.gate.weight", "lm_head.weight"):
        assert tensor_bytes(output, name) == tensor_bytes(order.source, name)


@pytest.mark.long
@pytest.mark.parametrize("gpu", ["h100-nvl", "rtx-pro-6000"])
def test_the_cuda_build_loads_the_output_and_its_planned_layout_alike(moe, gpu):
    order, output = moe
    layout = planned(order.source, order.recipe, order.ignore)
    assert {name: (t.dtype, t.shape) for name, t in layout.tensors.items()} == {
        name: (t.dtype, t.shape) for name, t in output.tensors.items()
    }
    asked = Question(layout, Flags(), planned=True), Question(output, Flags())
    before, after = dry_boot(choose_engine(EngineChoice(), on_cpu=False), gpu, Catalogue.shipped().gpus[gpu], *asked)
    assert (after.failure, after.loaded, len(after.nvfp4_kernels)) == (None, True, 2)
    assert (before.measured, before.nvfp4_kernels) == (after.measured, after.nvfp4_kernels)


def test_a_conversion_is_made_once_and_another_recipe_or_data_is_another(moe, tmp_path):
    order, output = moe
    shutil.copytree(output.folder, store.folder_of(order.key))
    assert store.obtain(order, tmp_path / "log", lambda: pytest.fail("it took the GPU"))[2] is False
    changes = [
        {"source_digest": "x"},
        {"recipe": load_recipe("nvfp4-gptq")},
        {"calibration": replace(order.calibration, max_tokens=9)},
    ]
    assert len({replace(order, **change).key for change in ({}, *changes)}) == 4


@pytest.mark.parametrize("sound", [True, False])
def test_one_that_the_first_method_made_is_used_only_if_its_values_are_right(moe, tmp_path, sound):
    def take_gpus():
        raise LookupError

    order, output = moe
    old = read_folder(shutil.copytree(output.folder, store.folder_of(order.first_key)))
    if not sound:
        with (old.folder / "model.safetensors").open("r+b") as file:
            file.seek(old.tensors["model.layers.1.self_attn.o_proj.weight_global_scale"].start)
            file.write(struct.pack("<f", 1))
        manifest = json.loads((old.folder / store.MANIFEST).read_text())
        (old.folder / store.MANIFEST).write_text(json.dumps(manifest | {"digest": scan(read_folder(old.folder)).value}))
    with nullcontext() if sound else pytest.raises(LookupError):
        assert store.obtain(order, tmp_path / "log", take_gpus)[0].folder == old.folder


@pytest.mark.long
def test_gptq_converts_too(tmp_path):
    output, _, made = store.obtain(order_for(Tiny(tmp_path / "dense"), "nvfp4-gptq"), tmp_path / "log", lambda: "")
    assert (made, "model.layers.0.mlp.up_proj.weight_packed" in output.tensors) == (True, True)
    assert "GPTQ" in (tmp_path / "log").read_text()


def set_scale(name, value):
    def damage(folder):
        checkpoint = read_folder(folder)
        with (folder / checkpoint.shards[0].name).open("r+b") as file:
            file.seek(checkpoint.tensors[name].start)
            file.write(struct.pack("<f", value))

    return damage


def rename(old, new):
    """Of the same length, so that the header stays valid."""

    def damage(folder):
        path = next(folder.glob("*.safetensors"))
        assert old.encode() in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode(), 1))

    return damage


def edit_quantization(change):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        change(config["quantization_config"])
        (folder / "config.json").write_text(json.dumps(config))

    return damage


DAMAGES = {
    "fused attention scales": (
        set_scale("model.layers.0.self_attn.k_proj.weight_global_scale", 7),
        "conversion-fused-scales",
    ),
    "fused expert scales": (set_scale(f"{EXPERT}.up_proj.weight_global_scale", 7), "conversion-fused-scales"),
    "an expert never calibrated": (set_scale(f"{EXPERT}.down_proj.input_global_scale", 0), "conversion-scales"),
    "an infinite scale": (set_scale(f"{EXPERT}.down_proj.input_global_scale", float("inf")), "conversion-scales"),
    "a missing scale": (rename("o_proj.input_global_scale", "o_proj.other_global_scale"), "conversion-scales"),
    "a layer neither packed nor ignored": (rename("0.mlp.gate.weight", "0.mlp.proj.weight"), "conversion-incomplete"),
    "a packed layer in the ignore list": (
        edit_quantization(lambda block: block["ignore"].append("re:.*o_proj$")),
        "conversion-overreach",
    ),
    "a length cap in the tokenizer": (
        lambda folder: (folder / "tokenizer.json").write_text('{"truncation": {}}'),
        "conversion-changed-files",
    ),
    "a lost file": (lambda folder: (folder / "generation_config.json").unlink(), "conversion-changed-files"),
    "an added template": (lambda folder: (folder / "chat_template.jinja").write_text("x"), "conversion-changed-files"),
    "private weights": (lambda folder: next(folder.glob("*.safetensors")).chmod(0o600), "conversion-unreadable"),
}


@pytest.mark.parametrize("fault", DAMAGES)
def test_a_damaged_output_fails_its_verification(moe, copied, fault):
    order, (damage, code) = moe[0], DAMAGES[fault]
    assert not verify(ConversionOutput(order.source, read_folder(copied), order.recipe, order.ignore))
    damage(copied)
    assert codes(verify(ConversionOutput(order.source, read_folder(copied), order.recipe, order.ignore))) == {code}


def test_an_output_that_was_left_unpacked_is_the_wrong_size_and_is_never_published(moe, tmp_path, monkeypatch):
    order = moe[0]
    monkeypatch.setattr(
        store, "run_converter", lambda _, scratch, *__: shutil.copytree(order.source.folder, scratch / "out")
    )
    with pytest.raises(InfrastructureError, match=r"conversion-incomplete.*conversion-size"):
        store.obtain(order, tmp_path / "log", lambda: "")
    assert not [path for path in paths.home("conversions").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("owner", "function", "what"), [(shutil, "disk_usage", "disk"), (psutil, "virtual_memory", "memory")]
)
def test_room_is_checked_first(moe, tmp_path, monkeypatch, owner, function, what):
    monkeypatch.setattr(owner, function, lambda *_: namedtuple("Usage", "free available")(2**20, 2**20))
    with pytest.raises(InfrastructureError, match=f"GiB of {what}"):
        check_room(moe[0], tmp_path)


@pytest.mark.long
def test_the_cpu_kernel_computes_what_compressed_tensors_does():
    command = [ensure_environment(ENGINE), "-P", ROOT / "tests/support/kernel_check.py"]
    result = subprocess.run(
        command, env=child_environment({"PYTHONPATH": str(ROOT / "quant")}), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-1500:]
    gaps = json.loads(result.stdout.splitlines()[-1])
    assert max(gaps["weights only"], gaps["W4A4"]) < 1e-3 < 0.1 < gaps["one against the other"]
