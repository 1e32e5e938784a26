"""Our own faults, through the real command. None may lose work, leave a process, or become a fail or a pass."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from dropgate.checkpoint import hub as hub_client
from dropgate.checkpoint.source import parse_model_ref
from dropgate.registry.store import Registry
from tests.support.command import FAULTY, HANG, codes, run, run_json, wait_for
from tests.support.fleet import Fleet
from tests.support.scripted import on_fake_engine, scripted_slot, slow_to_boot
from tests.support.tiny import Tiny

pytestmark = pytest.mark.slow
STAGES = "resolve inspect fit prepare pull scan baseline boot probe evaluate record verdict promote"


@pytest.fixture
def model(home, site, tiny):
    site(json.dumps({"slots": {"default": scripted_slot(home, **on_fake_engine(home))}}))
    return tiny


def with_fault(fault, *arguments, **options):
    """Also waits for every process that it started to be gone. Those that rename themselves are found by folder."""
    folder = Path(os.environ["DROPGATE_HOME"], uuid.uuid4().hex)
    folder.mkdir()
    result = run(*arguments, "--json", fault=fault, cwd=folder, **options)

    def left():
        return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]

    wait_for(lambda: not left(), 60)
    return result


def test_kill_9_at_every_stage_and_then_the_same_command(model):
    for stage in STAGES.split():
        kill = f"if moment == '{stage} ends': os.kill(os.getpid(), 9)"
        assert with_fault(kill, "triage", model, cold=stage in ("boot", "promote")).returncode == -9
        assert Registry().models.incumbent("default") is None or stage == "promote"
    answer = run_json("triage", model, code=0, cold=True)
    assert (answer["reused"], answer["version"], len(Registry().models.versions("default"))) == (True, 1, 1)
    verdicts = [(each.verdict, each.stage) for each in reversed(Registry().runs.recent(50))]
    assert verdicts[:-3] == [("error", stage) for stage in STAGES.split()[:-2]]
    assert {verdict for verdict, _ in verdicts[-3:]} == {"pass"}


def test_two_triages_at_once_in_one_home_take_turns_and_the_second_is_judged_against_the_first(model, home):
    with ThreadPoolExecutor() as pool:
        models = [slow_to_boot(home / str(n), n) for n in (1, 2)]
        both = pool.map(lambda each: run_json("triage", each, code=0, cold=True), models)
        assert {(each["version"], each["incumbent_version"]) for each in both} == {(1, None), (2, 1)}


@pytest.mark.long
def test_a_hung_engine_is_restarted_and_a_verdict_waits_for_mlflow(model, tmp_path, monkeypatch):
    with Fleet(tmp_path) as servers:
        servers.start_mlflow()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", servers.mlflow)
        (server,) = (each for each in psutil.Process().children() if str(servers.ports["mlflow"]) in each.cmdline())
        lose = f"if moment == 'record ends': [each.kill() for each in psutil.Process({server.pid}).children(True)]"
        result = with_fault(HANG + lose, "triage", model, env={"MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0})
        assert "Restarting the engine, once" in result.stderr
        assert (result.returncode, "The verdict (pass) is kept" in json.loads(result.stdout)["next_step"]) == (4, True)
        servers.start_mlflow()
        status = run_json("status", code=0)
        assert (status["slots"][0]["production"], [each["verdict"] for each in status["recent"]]) == (None, ["pass"])
        assert run_json("promote", status["recent"][0]["run_id"], code=0)["promoted"]


def test_a_sigterm_that_lands_in_one_of_asyncios_tasks_stops_the_run(model):
    fault = "import dropgate.evaluation.cache as store, signal\nkeep = store.ReplyWriter.keep\n"
    fault += "def once(*given): store.ReplyWriter.keep = keep; keep(*given); signal.raise_signal(signal.SIGTERM)\n"
    fault += "if moment == 'evaluate begins': store.ReplyWriter.keep = once"
    result = with_fault(fault, "triage", model, cold=True)
    (recorded,) = Registry().runs.recent(5)
    assert (result.returncode, recorded.verdict, recorded.stage) == (-signal.SIGTERM, "error", "evaluate")
    assert Registry().models.incumbent("default") is None


def test_a_crash_is_held_against_a_repeat_until_a_fresh_run_has_none(model, home):
    model.edit("generation_config.json", dies_at=20)
    env = {"FAKE_DEATH": home / "died"}
    first, repeat = (run_json("triage", model, code=3, env=env) for _ in range(2))
    assert (codes(first, "hold"), codes(repeat, "hold"), repeat["reused"]) == ({"engine-died"}, {"engine-died"}, True)
    assert run_json("triage", model, "--fresh", code=0, env=env)["promoted"]


def test_beside_an_incumbent_in_doubt_no_candidate_passes_or_fails_and_no_reply_is_kept(model, home):
    model.edit("generation_config.json", right=29)
    run_json("triage", model, code=0)
    rival = Tiny(home / "rival", 1)
    assert codes(run_json("triage", rival, code=3, env={"VLLM_FAKE_HARM": "29:3"}), "hold") == {"baseline-implausible"}
    (home / "items.csv").write_text((home / "items.csv").read_text().replace("Sum", "Add"))
    rival.edit("generation_config.json", right=29)
    assert codes(run_json("triage", rival, code=4, env={"FAKE_HARM": "29:3"}), "hold") == {"baseline-below-floor"}
    assert run_json("triage", rival, code=0)["promoted"]


def test_damaged_stores_are_set_aside_but_for_mlflows(model, home):
    run_json("triage", model, "--no-promote", code=0)
    (home / "outbox/torn").mkdir()
    for name in ("evidence.db", "prefect/prefect.db", "outbox/torn/.outcome.json"):
        (home / name).write_text("[]" * 999)
    for journal in home.rglob("*.db-*"):
        journal.unlink()
    result = run("triage", model, cold=True)
    assert (result.returncode, result.stderr.count("was set aside")) == (0, 3)
    (home / "mlflow.db").write_text("[]" * 999)
    assert "Restore it" in run_json("status", code=4)["fix"]


def test_a_disk_that_fills_in_a_pull_is_our_error(hub, tiny):
    hub.publish("acme/tiny", tiny.folder)
    source = hub_client.resolve(parse_model_ref("acme/tiny"))
    blobs = hub_client.repo_folder(source.name) / "blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{source.files['model.safetensors'].sha256}.partial").symlink_to("/dev/full")
    answer = run_json("triage", "acme/tiny", code=4)
    assert (answer["stage"], "No space left" in answer["reason"]) == ("pull", True)


@pytest.mark.long
def test_a_disk_that_fills_in_a_conversion_is_our_error_and_leaves_no_output(model, home):
    (home / "conversions").mkdir()
    small = ["--dev-bind", "/", "/", "--size", "65536", "--tmpfs", home / "conversions"]
    if not shutil.which("bwrap") or subprocess.run(["bwrap", *small, "true"]).returncode:
        pytest.skip("bubblewrap cannot make a small disk here")
    fault = "import dropgate.conversion.store as store; store.check_room = lambda *_: None\n"
    fault += f"assert moment != 'convert ends' or not [n for n in os.listdir('{home}/conversions') if '.lock' not in n]"
    arguments = (*small, sys.executable, "-P", FAULTY, "triage", model, "--quantize", "fp8")
    answer = run_json(*arguments, code=4, program="bwrap", env={"FAULT": fault})
    assert (answer["stage"], "No space left" in answer["reason"]) == ("convert", True)
