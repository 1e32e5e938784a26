import json
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dropgate.checkpoint import stream
from dropgate.checkpoint.headers import read_shard
from dropgate.checkpoint.scan import scan
from dropgate.engine.install.support import shipped_support
from tests.support.checking import checked, inspected, serious
from tests.support.command import codes
from tests.support.tiny import tiny_moe, write_hollow

INDEX = "model.safetensors.index.json"
UP, HEAD, EMBEDDING = "model.layers.1.mlp.up_proj.weight", "lm_head.weight", "model.embed_tokens.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def config(**changes):
    return lambda tiny: tiny.edit("config.json", **changes)


def tensors(changes):
    return lambda tiny: tiny.retensor(changes)


def without(pattern):
    return lambda tiny: tiny.retensor({name: None for name in tiny.tensors() if re.search(pattern, name)})


def sharded(damage):
    return lambda tiny: (tiny.shard(), damage(tiny))


def reindexed(change):
    def damage(tiny):
        listed = json.loads((tiny.folder / INDEX).read_text())["weight_map"] | change
        tiny.edit(INDEX, weight_map={name: file for name, file in listed.items() if file})

    return sharded(damage)


def resized(change):
    return lambda tiny: (tiny.folder / "model.safetensors").write_bytes(
        change((tiny.folder / "model.safetensors").read_bytes())
    )


def replaced_by(name, text="x"):
    return lambda tiny: (tiny.remove("model.safetensors", "config.json"), tiny.write(name, text))


def holding(value, dtype=np.float16):
    matrix = np.ones((128, 64), dtype)
    matrix[-1, -1] = value
    return tensors({UP: matrix})


FAULTS = {
    "missing shard": (sharded(lambda tiny: tiny.remove("two.safetensors")), "block missing-shard"),
    "missing numbered shard": (
        lambda t: (t.folder / "model.safetensors").rename(t.folder / "model-00001-of-00002.safetensors"),
        "block missing-shard",
    ),
    "index points outside": (reindexed({"x": "../other.safetensors"}), "block missing-shard"),
    "index lists a ghost": (reindexed({"ghost.weight": "one.safetensors"}), "block stale-index"),
    "index names the wrong file": (reindexed({UP: "one.safetensors"}), "block stale-index"),
    "index omits a tensor": (reindexed({UP: None}), "block stale-index"),
    "two saves in one folder": (lambda tiny: tiny.save(tiny.tensors(), "old.safetensors"), "block stale-index"),
    "LFS pointer": (lambda tiny: tiny.write("model.safetensors", POINTER), "block lfs-pointer"),
    "LFS pointer as tokenizer": (lambda tiny: tiny.write("tokenizer.json", POINTER), "block unreadable-file"),
    "cut in the data": (resized(lambda data: data[:-1]), "block cut-shard"),
    "cut in the header": (resized(lambda data: data[:100]), "block cut-shard"),
    "empty file": (resized(lambda _: b""), "block cut-shard"),
    "trailing bytes": (resized(lambda data: data + b"x"), "block malformed-shard"),
    "an error page": (resized(lambda _: b"<html>Too many requests</html>"), "block malformed-shard"),
    "config is not JSON": (lambda tiny: tiny.write("config.json", "{,}"), "block unreadable-file"),
    "no config": (lambda tiny: tiny.remove("config.json"), "block no-config"),
    "no weights": (lambda tiny: tiny.remove("model.safetensors"), "block no-weights"),
    "nonsense size": (config(hidden_size="wide"), "block bad-config"),
    "adapter": (replaced_by("adapter_config.json", '{"base_model_name_or_path": "a/b"}'), "block adapter-only"),
    "GGUF": (replaced_by("model-Q4.gguf"), "block gguf-only"),
    "pickle": (replaced_by("pytorch_model.bin"), "block pickle-weights"),
    "config has more layers": (config(num_hidden_layers=3), "block layer-count"),
    "config has fewer layers": (config(num_hidden_layers=1), "block layer-count"),
    "one matrix missing": (tensors({UP: None}), "block missing-tensors"),
    "a norm missing": (without(r"0\.input_layernorm"), "block missing-tensors"),
    "a matrix missing everywhere": (without("k_proj"), "block missing-tensors"),
    "final norm missing": (without(r"model\.norm"), "block missing-tensors"),
    "transposed": (tensors({UP: np.ones((64, 128), np.float16)}), "block misshapen-tensors"),
    "wrong KV heads": (config(num_key_value_heads=2), "block misshapen-tensors"),
    "vocabulary": (config(vocab_size=400), "block vocabulary-mismatch"),
    "untied with no head": (tensors({HEAD: None}), "block missing-head"),
    "tied with its own head": (config(tie_word_embeddings=True), "warn tied-head-differs"),
    "NaN": (holding(np.nan), "block non-finite-weights"),
    "Inf": (holding(np.inf), "block non-finite-weights"),
    "-Inf in float32": (holding(-np.inf, np.float32), "block non-finite-weights"),
    "outlier": (holding(-1e30, np.float32), "warn outlier-weights"),
    "zeros": (tensors({UP: np.zeros((128, 64), np.float16)}), "warn zero-weights"),
    "dead scale": (tensors({UP + "_scale": np.zeros(1, np.float32)}), "block dead-scale"),
    "RoPE bases disagree": (config(rope_parameters={"rope_type": "default", "rope_theta": 5e5}), "block rope-misread"),
    "RoPE scalings disagree": (
        config(rope_parameters={"rope_type": "default"}, rope_scaling={"type": "linear", "factor": 2}),
        "block rope-misread",
    ),
    "RoPE base misnamed": (config(rope_theta=None, rope_base=5e5), "block rope-misread"),
    "RoPE base is zero": (config(rope_theta=0), "block rope-invalid"),
    "RoPE scaling incomplete": (config(rope_scaling={"rope_type": "llama3", "factor": 8}), "block rope-invalid"),
    "unknown architecture": (
        config(architectures=["NovelForCausalLM"], model_type="novel"),
        "block unsupported-architecture",
    ),
    "an encoder": (config(architectures=["BertModel"], model_type="bert"), "block unsupported-architecture"),
    "surprising sampling": (lambda tiny: tiny.edit("generation_config.json", top_k=1), "warn sampling-defaults"),
}
HEALTHY = {
    "as built": lambda _: None,
    "sharded": sharded(lambda _: None),
    "a file outside the index": sharded(lambda tiny: tiny.save({"x": np.ones(1)}, "spare.safetensors")),
    "tied": lambda tiny: (tiny.retensor({HEAD: None}), tiny.edit("config.json", tie_word_embeddings=True)),
    "tied with a copy": lambda t: (
        t.retensor({HEAD: t.tensors()[EMBEDDING]}),
        t.edit("config.json", tie_word_embeddings=True),
    ),
    "padded embedding": lambda t: (
        t.retensor(dict.fromkeys((HEAD, EMBEDDING), np.ones((448, 64), np.float16))),
        t.edit("config.json", vocab_size=448),
    ),
    "a draft layer": config(num_hidden_layers=1, num_nextn_predict_layers=1),
    "largest finite value": holding(-65504),
    "old buffers and zero biases": tensors(
        {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16), "model.layers.0.mlp.up_proj.bias": np.zeros(128)}
    ),
    "new RoPE keys": config(rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 5e5}),
    "both RoPE keys, agreeing": config(rope_parameters={"rope_type": "default", "rope_theta": 10000}),
    "own code beside native support": config(auto_map={"AutoModelForCausalLM": "modeling_x.X"}),
    "ordinary sampling": lambda tiny: tiny.edit("generation_config.json", temperature=0.7, top_p=0.9),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_and_has_a_fix(tiny, fault):
    damage, finding = FAULTS[fault]
    damage(tiny)
    findings = checked(tiny)
    assert serious(findings) == {finding}
    assert all(found.fix for found in findings if found.severity != "note")


@pytest.mark.parametrize("twin", HEALTHY)
def test_a_healthy_twin_passes(tiny, twin):
    HEALTHY[twin](tiny)
    assert not serious(checked(tiny))


def test_a_missing_expert_is_found(tmp_path):
    model = tiny_moe(tmp_path / "moe")
    assert not serious(checked(model))
    without(r"experts\.1")(model)
    assert serious(checked(model)) == {"block missing-tensors"}


def test_a_tensor_that_its_peers_lack_is_a_warning(tiny):
    third = {name.replace(".1.", ".2."): value for name, value in tiny.tensors().items() if ".1." in name}
    tiny.retensor(third | {"model.layers.2.mlp.lora_A.weight": np.ones((2, 2))})
    tiny.edit("config.json", num_hidden_layers=3)
    assert serious(checked(tiny)) == {"warn extra-tensors"}


def test_packed_weights_need_their_scales(tiny):
    down = UP.replace("up", "down")
    tiny.edit("config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    tiny.retensor({down: None, down.replace("weight", "qweight"): np.ones((8, 128), np.int32)})
    assert serious(checked(tiny)) == {"block missing-tensors"}
    tiny.retensor({down.replace("weight", "scales"): np.ones((1, 128), np.float16)})
    assert not serious(checked(tiny))


def test_an_old_engine_would_misread_new_rope_keys(tiny, site):
    HEALTHY["new RoPE keys"](tiny)
    site("slots: {default: {engine: 0.10.2}}")
    assert serious(checked(tiny)) == {"block rope-misread"}


def test_a_newer_engine_is_suggested(tiny):
    old, new = shipped_support()[0], shipped_support()[-1]
    tiny.edit(
        "config.json",
        model_type="novel",
        architectures=[min(new.architectures - old.architectures - old.through_transformers)],
    )
    (finding,) = checked(tiny)
    assert (finding.code, new.version in finding.fix) == ("unsupported-architecture", True)


def test_remote_code_is_held_until_the_site_allows_those_very_files(tiny, site, tmp_path):
    tiny.edit(
        "config.json",
        model_type="novel",
        architectures=["Novel"],
        auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"},
    )
    assert codes(checked(tiny), "block") == {"remote-code-missing"}
    ran = tmp_path / "ran"
    tiny.write(
        "own.py",
        f"open({str(ran)!r}, 'w')\nfrom transformers import PretrainedConfig\nclass C(PretrainedConfig): pass\n",
    )
    (held,) = (finding for finding in checked(tiny) if finding.ends_run)
    assert (held.code, held.severity, ran.exists()) == ("remote-code", "hold", False)
    site(f"allow: {{remote_code: ['{re.search(r'list (.*) under', held.fix)[1]}']}}")
    assert inspected(tiny).value.trust_remote_code
    tiny.write("own.py", "changed = True")
    assert "remote-code" in codes(checked(tiny), "hold")


def test_float16_for_a_bfloat16_model_is_a_warning(tiny):
    assert not serious(checked(tiny, "--dtype=half"))
    tiny.edit("config.json", torch_dtype="bfloat16")
    assert serious(checked(tiny, "--dtype=half")) == {"warn float16-downcast"}


def test_licence_and_gating_are_held_against_the_sites_list(tiny, hub, site):
    site("allow: {licences: [Apache-2.0], gated: false}")
    hub.publish("acme/closed", tiny.folder, gated="auto", cardData={"license": "other", "license_name": "acme-1"})
    assert serious(checked("acme/closed")) == {"hold licence-not-allowed", "hold gated-not-allowed"}
    tiny.write("README.md", "---\nlicense: apache-2.0\n---\n# Tiny")
    assert not serious(checked(tiny))


def test_a_waiver_lets_a_finding_through_with_its_reason(tiny, site):
    tiny.edit("config.json", rope_theta=0)
    site("slots: {default: {waive: {rope-invalid: it has no positions}}}")
    assert [(finding.severity, finding.waived) for finding in checked(tiny) if finding.waived] == [
        ("note", "it has no positions")
    ]


def test_mistrals_own_layout_is_a_checkpoint(tiny):
    params = {"dim": 64, "n_layers": 2, "hidden_dim": 128, "n_heads": 2, "n_kv_heads": 1, "vocab_size": 384}
    (tiny.folder / "model.safetensors").rename(tiny.folder / "consolidated.safetensors")
    tiny.remove("config.json", "tokenizer.json", "tokenizer_config.json")
    tiny.edit("params.json", **params)
    tiny.write("tekken.json", "{}")
    assert (serious(checked(tiny)), inspected(tiny).value.native) == (set(), True)


@pytest.mark.parametrize(
    ("dtype", "name", "bad", "good"),
    [
        ("BF16", "w", b"\xc0\xff", b"\x7f\xff"),
        ("F8_E4M3", "w", b"\xff", b"\xfe"),
        ("F8_E5M2", "w", b"\x7c", b"\x7b"),
        ("U8", "w_scales", b"\xff", b"\xfe"),
    ],
)
def test_every_float_type_is_scanned_to_its_last_value_in_constant_memory(tmp_path, dtype, name, bad, good):
    path = tmp_path / "big.safetensors"
    write_hollow(path, {name: (dtype, (10 * stream.CHUNK_BYTES + 3,))})
    for last, found in ((bad, (name,)), (good, ())):
        with path.open("r+b") as file:
            file.seek(-len(last), 2)
            file.write(last)
            shard = read_shard("big", file.tell(), lambda start, length: (file.seek(start), file.read(length))[1])
        tracemalloc.start()
        assert stream.scan_file(path, shard.tensors, lambda _: None).non_finite == found
        assert tracemalloc.get_traced_memory()[1] < 3 * stream.CHUNK_BYTES
        tracemalloc.stop()


def test_a_changed_file_is_scanned_again(tiny):
    before = scan(tiny.read())
    holding(np.nan)(tiny)
    after = scan(tiny.read())
    assert (after.value != before.value, codes(after.findings)) == (True, {"non-finite-weights"})


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["F16", "x"]), lambda inner: st.lists(inner, max_size=3)
)


@settings(derandomize=True, deadline=None, database=None)
@given(
    JSON
    | st.fixed_dictionaries(
        {"w": JSON | st.fixed_dictionaries(dict.fromkeys(("dtype", "shape", "data_offsets"), JSON))}
    )
)
def test_no_header_crashes_the_reader(header):
    encoded = json.dumps(header).encode()
    data = len(encoded).to_bytes(8, "little") + encoded + b"\0" * 7
    assert read_shard("x", len(data), lambda start, length: data[start : start + length]).problem


@pytest.mark.parametrize("name", ["mtp.fc.weight", "model.layers.2.eh_proj.weight"])
def test_absent_draft_tensors_block_only_where_that_draft_is_asked_for(tiny, name):
    tiny.shard()
    tiny.edit("config.json", num_nextn_predict_layers=1)
    listed = json.loads((tiny.folder / "model.safetensors.index.json").read_text())["weight_map"]
    tiny.edit("model.safetensors.index.json", weight_map=listed | {name: "one.safetensors"})
    for method, finding in (("ngram", "warn draft-absent"), ("mtp", "block stale-index")):
        assert serious(checked(tiny, f"--speculative-config.method={method}")) == {finding}
