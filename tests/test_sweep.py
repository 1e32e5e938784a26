"""The real sweep and gc commands, with the real converter and the stand-in for vLLM."""

import json

import pytest
from huggingface_hub import ModelCard

from dropgate.checkpoint.metadata import read_checkpoint, read_folder, resolve
from dropgate.checkpoint.pull import pull
from dropgate.checkpoint.scan import scan
from dropgate.checkpoint.source import parse_model_ref
from dropgate.pipeline.sweep.variants import plan_variants
from dropgate.registry.store import Registry
from dropgate.storage.gc import collect
from tests.support.command import run, run_json
from tests.support.scripted import on_fake_engine, scripted_slot
from tests.support.tiny import Tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The site lies outside the home, since a sweep knows its variants by the paths of their items."""
    root, home = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("sweep")
    Tiny(root / "broken").remove("model.safetensors")
    slot = scripted_slot(root, policy={"sweep_promotes": True}, **on_fake_engine(root))
    models = [str(root / "gone"), str(root / "broken"), str(Tiny(root / "model"))]
    sweep = {"models": models, "recipes": ["fp8", "nvfp4a16"]}
    (site := root / "site.yaml").write_text(json.dumps({"slots": {"default": slot}, "sweep": sweep}))
    return home, run_json("sweep", code=4, env={"DROPGATE_HOME": home, "DROPGATE_SITE": site}), root / "model"


@pytest.fixture(autouse=True)
def after_the_sweep(swept, copy_home, monkeypatch):
    copy_home(swept[0])
    monkeypatch.setenv("DROPGATE_SITE", str(swept[2].with_name("site.yaml")))


@pytest.fixture
def licensed(swept):
    files = {"LICENSE.txt": "The terms.", "README.md": "---\nlicense: other\nlicense_name: acme-1\n---\n"}
    for name, text in files.items():
        (swept[2] / name).write_text(text)
    yield
    for name in files:
        (swept[2] / name).unlink()


def all_runs(client):
    return client.search_runs([client.get_experiment_by_name("dropgate").experiment_id])


def test_it_carries_on_past_failures_and_promotes_the_smallest_that_passed(swept):
    results = swept[1]["results"]
    assert [result["verdict"] for result in results] == ["error"] * 2 + ["fail"] * 2 + ["pass"] * 2, results
    assert [(r["recipe"], r["promoted"]) for r in results if r["recommended"]] == [("nvfp4a16", True)]
    assert results[5]["size_gib"] < results[4]["size_gib"] < results[4]["source_gib"]
    assert Registry().models.candidate(Registry().models.incumbent("default")).conversion.recipe == "nvfp4a16"


def test_one_parent_holds_a_child_each_and_the_source_is_booted_once(swept, client):
    parent = swept[1]["run_id"]
    children = [each.info.run_id for each in all_runs(client) if each.data.tags.get("mlflow.parentRunId") == parent]
    assert {result["run_id"] for result in swept[1]["results"][2:]} <= set(children)
    assert [file.path for child in children for file in client.list_artifacts(child)].count("source_engine.log") == 1
    assert {file.path for file in client.list_artifacts(parent)} == {
        "sweep.json",
        "quality-against-size.png",
        "run.log",
    }
    assert "nvfp4a16 is the smallest that passed" in client.get_run(parent).data.tags["mlflow.note.content"]


def test_a_second_sweep_does_nothing(swept, client, home):
    before = len(all_runs(client))
    again = run_json("sweep", code=4)
    assert all(result["skipped"] for result in again["results"][2:])
    assert (again["run_id"], len(all_runs(client))) == (swept[1]["run_id"], before)


def test_by_default_it_takes_every_slots_incumbent(swept, tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text("slots: {default: {}, empty: {}}")
    monkeypatch.setenv("DROPGATE_SITE", str(tmp_path / "site.yaml"))
    variants = plan_variants(Registry(), None, ["fp8"], None)
    assert [(variant.model, variant.slot, variant.promotes) for variant in variants] == [
        (str(swept[2]), "default", False)
    ]


def test_the_winner_is_exported_with_a_card_that_the_hub_reads(swept, licensed, tmp_path):
    winner, folder = swept[1]["results"][5], tmp_path / "to upload"
    run_json("export", winner["run_id"], folder, "--repo", "acme/small", code=0)
    outcome = Registry().runs.outcome(winner["run_id"])
    assert scan(read_folder(folder)).value == outcome.digest
    assert ((folder / "LICENSE.txt").read_text(), (folder / "dropgate.json").exists()) == ("The terms.", False)
    card = ModelCard.load(folder / "README.md")
    assert (card.data.license, card.data.license_name, "nvfp4" in card.data.tags) == ("other", "acme-1", True)
    for said in ("**pass**", "nvfp4a16", "emulated arithmetic", "| sums |", "100.0% |", "vllm serve acme/small --"):
        assert said in card.text
    assert str(tmp_path.parent) not in card.content
    refused = [run("export", *words) for words in ((winner["run_id"], folder), (swept[1]["results"][2]["run_id"], "x"))]
    assert [(each.returncode, "Traceback" in each.stderr) for each in refused] == [(2, False)] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "to upload"]


def test_gc_frees_down_to_the_budget_but_never_what_a_slot_needs(home, hub, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("DROPGATE_CACHE", str(tmp_path / "cache"))
    hub.publish("acme/tiny", tiny.folder)
    checkpoint = read_checkpoint(resolve(parse_model_ref("acme/tiny")))
    pull(checkpoint)
    total = sum(holding.size_bytes for holding in collect(Registry(), 0, dry_run=True))
    assert [h.name.split()[-1] for h in collect(Registry(), total - 1, dry_run=True) if h.freed] == ["fp8"]
    assert run("gc", "--budget", "500").returncode == 2
    left = [holding for holding in run_json("gc", "--budget", "0", code=0)["holdings"] if not holding["freed"]]
    assert [folder.name for folder in (home / "conversions").iterdir() if folder.is_dir()] == [left[0]["id"]]
    assert [holding["kind"] for holding in left] == ["conversion", "published"]
    assert (left[0]["name"].endswith("nvfp4a16"), checkpoint.folder.exists()) == (True, False)
