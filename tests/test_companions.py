"""Draft models and LoRA adapters that the flags name."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from dropgate import InputError
from dropgate.checkpoint.companions import at_folders, companions_named, read_companions
from dropgate.config.flags import Flags
from dropgate.engine.server.bench import Bench
from dropgate.pipeline.settings import load_settings
from dropgate.pipeline.stages.placement import launch_of
from tests.support.real import staged
from tests.support.scripted import scripted_model, scripted_slot
from tests.support.tiny import Tiny


def adapter(folder, value=0.001):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"lora_A": (8, 64), "lora_B": (64, 8)}
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {f"{module}.{name}.weight": np.full(shape, value, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (['--speculative-config={"model": "a/draft", "revision": "v2", "num_speculative_tokens": 2}'], ["a/draft"]),
        (["-sc.model a/draft -sc.num_speculative_tokens 2"], ["a/draft"]),
        (["--spec-model a/draft"], ["a/draft"]),
        (['--speculative-config={"model": "ngram"}'], []),
        (['--speculative-config={"method": "mtp"}'], []),
        (["--lora-modules", "sql=a/sql", '{"name": "law", "path": "a/law"}'], ["a/sql", "a/law"]),
    ],
)
def test_every_spelling_is_found_and_pointed_at_its_folder(flags, named):
    parsed = Flags.parse(flags)
    assert companions_named(parsed) == named
    offline = at_folders(parsed, {name: f"/local/{name[2:]}" for name in named})
    assert companions_named(offline) == [f"/local/{name[2:]}" for name in named]
    assert offline.mapping("--speculative-config").keys() == parsed.mapping("--speculative-config").keys() - {
        "revision"
    }


def test_what_cannot_be_served_is_bad_input_and_its_code_is_left_behind(tiny):
    tiny.write("modeling.py", "print()")
    flags = Flags.of(spec_model=tiny)
    assert "modeling.py" not in read_companions(flags)[str(tiny)].files
    (tiny.folder / "model.safetensors").rename(tiny.folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="not a whole checkpoint in safetensors"):
        read_companions(flags)
    with pytest.raises(InputError, match="neither NAME=PATH"):
        companions_named(Flags.parse(["--lora-modules sql"]))


@pytest.mark.slow
def test_they_are_pulled_and_count_in_the_digest_and_the_fit(hub, tiny, tmp_path):
    def launch():
        return staged(tiny, vllm_args=["--spec-model acme/draft", f"--lora-modules sql={tmp_path}/sql"])[3]

    hub.publish("acme/draft", Tiny(tmp_path / "draft", seed=1).folder)
    alone, _, first = staged(tiny)[3], adapter(tmp_path / "sql"), launch()
    assert (first.companions["acme/draft"].folder / "model.safetensors").exists()
    assert first.candidate.checkpoint_digest == alone.candidate.digest != first.candidate.digest
    beside = sum(tensor.size_bytes for each in first.companions.values() for tensor in each.tensors.values())
    assert (first.plan.weights_gib - alone.plan.weights_gib) * 2**30 == pytest.approx(beside)
    hub.publish("acme/draft", Tiny(tmp_path / "newer", seed=2).folder)
    assert launch().candidate.id != first.candidate.id
    assert launch_of(first.candidate, first.checkpoint, load_settings()).companions == first.companions
    adapter(tmp_path / "sql", 0.002)
    with pytest.raises(InputError, match="no longer holds the files that were judged"):
        launch_of(first.candidate, first.checkpoint, load_settings())


@pytest.mark.long
@pytest.mark.slow
def test_real_vllm_loads_an_adapter_from_the_hub_though_it_is_offline(hub, home, site, tmp_path):
    """Only a boot: with adapters on, the CPU build dies when it is asked for a prompt's log-probabilities."""
    site(json.dumps({"slots": {"default": scripted_slot(home)}}))
    hub.publish("acme/sql", adapter(tmp_path / "sql"))
    launch = staged(scripted_model(tmp_path / "model"), vllm_args=["--enable-lora", "--lora-modules=sql=acme/sql"])[-1]
    with Bench(tmp_path) as bench:
        assert bench.boot(launch) is None
    assert "Loaded new LoRA adapter: name 'sql'" in (tmp_path / "engine.log").read_text()
