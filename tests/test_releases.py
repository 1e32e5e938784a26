"""What a release stored opens whole. `tests/releases/pin.py` made the homes, with real vLLM."""

import json
import platform

import mlflow
import pytest

from dropgate.evaluation.drift.reference import ReferenceAnswers
from dropgate.evaluation.items import read_items
from dropgate.evaluation.scorers.matches import VERSION
from dropgate.outcome.sweep import Result
from dropgate.registry.store import Registry
from dropgate.serving.service import last_served
from dropgate.status.activity import bring_up_to_date
from tests.releases.archive import unpack
from tests.releases.replay import AS_ITS_OWNER, COMMANDS, answer, as_far_as, fields
from tests.support.command import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="the homes are x86-64's")]
RELEASES = sorted(path.parent for path in (ROOT / "tests/releases").glob("*/home.tar.xz"))
STOPPED = ("compare {first} {failed}", "triage {home}/models/wrong")


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def test_every_command_answers_as_the_release_did_and_no_engine_is_asked(release, home):
    runs, then = unpack(release / "home.tar.xz", home), json.loads((release / "answers.json").read_text())
    # A corrected result: the release still showed a `serve` that had ended as serving.
    then["status --recent 50"]["json"]["slots"][0]["production"]["serving"] = {"bench": "stopped"}
    # Another: what an earlier grader marked is judged again from its stored replies, so a waiting pass gets a new run,
    # which asks nothing.
    for command in (each for each in then if each.startswith(("triage", "promote {waiting}"))):
        for task in (*then[command]["json"]["tasks"], *then[command]["json"]["against_source"]):
            if "grader" in task:
                task["grader"] = f"contains-{VERSION}"
                then[command]["json"] |= {"run_id": "another", "pace": None, "reused": True}
    # After a stop, an interval now allows for it, and `compare` gives the task's size. A pass states what it has shown.
    (compared,), (wrong,) = (then[each]["json"]["tasks"] for each in STOPPED)
    compared["items"] = then[STOPPED[0]]["json"]["items"] = 30
    del compared["interval"], wrong["interval"]
    compared.pop("detectable_drop", None)
    del then["sweep {home}/models/first --recipe fp8"]["json"]["results"][0]["reason"]
    logs = set(home.rglob("*engine.log"))
    for command, was in then.items():
        now = answer(command, home, runs)
        assert (command, now["exit_code"]) == (command, was["exit_code"]), now
        assert fields(was["json"]) - fields(now["json"]) == set(), command
        for name in COMMANDS[command]:
            assert as_far_as(was["json"][name], now["json"][name]) == was["json"][name], (command, name)
    assert [was["json"]["reused"] for command, was in then.items() if command.startswith("triage")] == [True] * 3
    assert set(home.rglob("*engine.log")) == logs
    assert not [path for path in (home / "outbox").iterdir() if path.is_dir()]
    assert "Answers that flipped" in (home / "report.html").read_text()


def test_every_stored_document_is_read_in_a_home_that_was_moved(release, home, monkeypatch, tmp_path):
    runs = unpack(release / "home.tar.xz", tmp_path / "elsewhere")
    (tmp_path / "elsewhere").replace(home)
    monkeypatch.setenv("DROPGATE_HOST", AS_ITS_OWNER["DROPGATE_HOST"])
    registry, artifacts = Registry(), home / "artifacts"
    for path in artifacts.glob("*/artifacts/outcome.json"):
        stored = json.loads(path.read_text())
        assert as_far_as(stored, registry.runs.outcome(stored["run_id"]).model_dump(mode="json")) == stored
    assert {len(list(read_items(path))) for path in artifacts.rglob("source_items.jsonl")} == {30}
    assert {ReferenceAnswers.model_validate_json(p.read_bytes()).format for p in artifacts.rglob("reference.json")} == {
        1
    }
    sweep = json.loads((artifacts / runs["sweep"] / "artifacts/sweep.json").read_text())
    assert [Result(**each).run_id for each in sweep["results"]] == [runs["converted"]]
    assert registry.runs.is_closed(runs["sweep"])
    assert (last_served("chat").release.version, bool(last_served("chat").release.imprint.samples)) == (1, True)
    versions = registry.models.versions("chat")
    assert {each.version: registry.models.candidate(each).id for each in versions} == {
        each.version: each.candidate_id for each in versions
    }
    assert len(versions) == len(mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db").search_model_versions()) == 2


def test_its_runs_and_versions_are_given_their_states(release, home, monkeypatch):
    unpack(release / "home.tar.xz", home)
    monkeypatch.setenv("DROPGATE_HOST", AS_ITS_OWNER["DROPGATE_HOST"])
    bring_up_to_date(registry := Registry())
    assert all(
        run.tags["mlflow.note.content"].startswith(f"**State: {run.state}**") for run in registry.listing.search()
    )
    promoted = {run.tags["version"]: run.state for run in registry.listing.search("tags.promoted = 'true'")}
    held = registry.models.held("chat").version
    assert promoted == {str(held): "in production", str(3 - held): "rolled back"}
    assert registry.connection.client.get_registered_model("chat").description.startswith("**In production:**")
