"""The real command, with real Prefect, MLflow and vLLM. A boot costs a minute, so most tests copy one home."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import urllib.request
from contextlib import closing, suppress

import psutil
import pytest

from dropgate.runtime.processes import free_port
from tests.support.command import ROOT, all_gone, codes, descendants, run, run_json, start, wait_for
from tests.support.real import SMALL, add_noise, copy_of
from tests.support.scripted import on_fake_engine, scripted_slot, slow_to_boot
from tests.support.tiny import Tiny, hollow_llama_70b

pytestmark = pytest.mark.slow
TOKEN = "not-a-real-token-0123456789"


@pytest.fixture(scope="module")
def triaged(tmp_path_factory):
    home = tmp_path_factory.mktemp("triage")
    return home, run_json("triage", SMALL, code=0, env={"DROPGATE_HOME": home}, cold=True)


@pytest.fixture
def first(triaged, copy_home):
    """That run's answer, with its home as this test's. Ask for it before `client`."""
    copy_home(triaged[0])
    return triaged[1]


@pytest.fixture
def stand_in(home, site, tmp_path):
    site(json.dumps({"slots": {"default": scripted_slot(home, **on_fake_engine(tmp_path))}}))


def query(database, statement):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(statement).fetchall()


def last_flow_run(home):
    """Of the commands that were run cold."""
    ((run_id, state),) = query(
        home / "prefect/prefect.db", "SELECT id, state_type FROM flow_run ORDER BY created DESC LIMIT 1"
    )
    tasks = f"SELECT name, run_count FROM task_run WHERE flow_run_id = '{run_id}' ORDER BY start_time"
    return state, {name.rpartition("-")[0]: count for name, count in query(home / "prefect/prefect.db", tasks)}


def in_production(client):
    return int(client.get_model_version_by_alias("default", "production").version)


def engine_processes(process):
    assert process.poll() is None, process.communicate()
    with suppress(psutil.Error):
        family = descendants(process.pid)
        return family if any("VLLM::" in child.name() for child in family) else None
    return None


def test_the_small_model_passes_and_is_promoted(first, client):
    assert (first["verdict"], first["stage"], first["promoted"]) == ("pass", "promote", True)
    assert all(task["items_used"] == task["items"] for task in first["tasks"])
    version = client.get_model_version_by_alias("default", "production")
    assert (version.run_id, version.tags["digest"], version.tags["commit"]) == (
        first["run_id"],
        first["digest"],
        first["commit"],
    )


def test_mlflow_holds_the_whole_record(first, client):
    data = client.get_run(first["run_id"]).data
    assert {"verdict": "pass", "stage": "promote", "promoted": "true"}.items() <= data.tags.items()
    assert {"commit", "digest", "engine", "flags", "gpu"} <= data.params.keys()
    assert all(data.metrics[f"score/{task['name']}"] == task["score"] for task in first["tasks"])
    assert data.metrics["vllm/kv_tokens"] == data.metrics["predicted/kv_tokens"] > 0
    assert {"findings.json", "items.jsonl", "engine.log"} <= {
        file.path for file in client.list_artifacts(first["run_id"])
    }


def test_a_repeat_boots_nothing_and_adds_no_version(first, client, home):
    result = run("triage", SMALL, cold=True)
    assert result.returncode == 0
    assert "PASS" in result.stdout and "MLflow: http" in result.stdout
    assert "not needed: cached results" in result.stderr
    assert all(line.startswith(("ok ", "  ")) for line in result.stderr.splitlines()), "a library's noise got through"
    assert len(client.search_model_versions()) == 1
    state, tasks = last_flow_run(home)
    assert state == "COMPLETED"
    assert {"resolve", "inspect", "fit", "pull", "scan", "boot", "probe", "evaluate", "verdict"} <= tasks.keys()


def test_status_lists_the_slot_and_the_verdicts(first):
    status = run_json("status", code=0)
    production = status["slots"][0]["production"]
    assert (production["version"], production["model"], production["run_id"]) == (1, SMALL, first["run_id"])
    assert first["run_id"] in [recent["run_id"] for recent in status["recent"]]


def test_another_host_takes_the_baseline_from_mlflow_and_evaluates_it_again_for_a_new_suite(
    stand_in, home, client, tiny, tmp_path
):
    """The margin is too narrow for a verdict, so that every item is asked."""

    def rival_elsewhere():
        env = {"DROPGATE_HOME": tmp_path / "elsewhere", "DROPGATE_SITE": home / "site.yaml"}
        env["MLFLOW_TRACKING_URI"] = f"sqlite:///{home}/mlflow.db"
        answer = run_json("triage", rival, code=3, env=env)
        return answer["tasks"][0], list(home.glob(f"artifacts/{answer['run_id']}/artifacts/baseline_engine.log"))

    (home / "suite.yaml").write_text("tasks: [{name: sums, file: items.csv, floor: 50%, margin_points: 1}]")
    rival = Tiny(tmp_path / "rival", 1)
    for model in (tiny, rival):
        model.edit("generation_config.json", right=27)
    assert run_json("triage", tiny, code=0)["tasks"][0]["score"] == pytest.approx(27 / 30)
    task, logs = rival_elsewhere()
    assert (task["baseline_score"], logs) == (pytest.approx(27 / 30), [])
    with (home / "items.csv").open("a") as items:
        items.writelines(f"Sum number {n}?,4\n" for n in range(30, 42))
    task, (log,) = rival_elsewhere()
    assert (task["items_used"], task["baseline_score"]) == (42, pytest.approx(27 / 42))
    assert log.read_text().count("POST /v1/chat/completions") == 12


@pytest.mark.long
def test_damaged_but_finite_weights_fail_on_the_live_engine(first, client, home, tmp_path):
    damaged = add_noise(copy_of(SMALL, tmp_path / "damaged"), 0.3)
    answer = run_json("triage", damaged, code=1, env={"HF_TOKEN": TOKEN}, cold=True)
    assert (answer["verdict"], answer["promoted"]) == ("fail", False)
    assert answer["stage"] in ("probe", "evaluate")
    assert sum(task["items_used"] for task in answer["tasks"]) < 100
    assert in_production(client) == 1
    state, tasks = last_flow_run(home)
    assert (state, set(tasks.values())) == ("COMPLETED", {1})
    assert not [path for path in home.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.long
def test_a_real_nvfp4_conversion_is_booted_scored_logged_and_turned_down(first, client):
    """A 135M model really is hurt by NVFP4."""
    result = run("triage", SMALL, "--quantize", "nvfp4", "--json")
    answer = json.loads(result.stdout)
    assert (answer["verdict"], answer["stage"]) in (("fail", "evaluate"), ("inconclusive", "verdict")), result.stderr
    assert (answer["kernel_path"], answer["promoted"], in_production(client)) == ("emulated", False, 1)
    assert 0.4 < answer["drift"]["top1_agreement"] < 0.85 and answer["drift"]["kl"] > 0.05
    assert all(task["recovery_percent"] is not None for task in answer["against_source"])
    assert "calibration" in codes(answer, "warn")
    data = client.get_run(answer["run_id"]).data
    assert data.metrics["conversion/converted_gib"] < 0.5 * data.metrics["conversion/source_gib"]
    assert (data.tags["recipe"], data.metrics["drift/kl"]) == ("nvfp4", answer["drift"]["kl"])


def test_a_broken_template_fails_before_any_boot(first, client, tmp_path):
    broken = copy_of(SMALL, tmp_path / "broken")
    config = json.loads((broken / "tokenizer_config.json").read_text())
    config["chat_template"] = config["chat_template"].replace("in messages %}", "in messages[-1:] %}")
    (broken / "tokenizer_config.json").write_text(json.dumps(config))
    answer = run_json("triage", broken, code=1)
    assert (answer["stage"], answer["tasks"]) == ("inspect", [])
    assert "turn-dropped" in codes(answer, "block")
    assert client.get_run(answer["run_id"]).data.tags["verdict"] == "fail"


def test_a_model_too_large_fails_with_no_weights_downloaded_and_a_hiccup_is_retried(hub, home, tmp_path):
    model = hollow_llama_70b(tmp_path / "large")
    hub.publish("acme/large-instruct", model.folder)
    hub.statuses = [503]
    answer = run_json("triage", "acme/large-instruct", code=1, cold=True)
    assert (answer["stage"], codes(answer, "block")) == ("fit", {"does-not-fit"})
    assert hub.sent["model.safetensors"] < 2**20
    assert last_flow_run(home)[1]["resolve"] == 2


def test_no_such_repo_is_bad_input_and_a_dead_hub_is_an_error(hub, home, client):
    result = run("triage", "acme/absent")
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "no model or folder acme/absent" in result.stderr
    hub.statuses = [500] * 20
    answer = run_json("triage", "acme/absent", code=4, cold=True)
    assert (answer["verdict"], last_flow_run(home)[0]) == ("error", "FAILED")
    assert client.get_run(answer["run_id"]).data.tags["verdict"] == "error"


def test_ctrl_c_leaves_no_process_and_a_record(stand_in, client, tmp_path):
    with start("triage", slow_to_boot(tmp_path / "model", seconds=3000)) as process:
        try:
            family = wait_for(lambda: engine_processes(process))
        finally:
            process.send_signal(signal.SIGINT)
        _, said = process.communicate()
    assert (process.returncode, "Traceback" in said) == (130, False)
    assert wait_for(lambda: all_gone(family), 60)
    tags = client.search_runs([client.get_experiment_by_name("dropgate").experiment_id], max_results=1)[0].data.tags
    assert (tags["verdict"], tags["stage"]) == ("error", "boot")


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_install_outside_the_checkout_triages(first, tmp_path, source):
    def uv(*arguments):
        subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True, cwd=tmp_path)

    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
    uv("venv", "--python", sys.executable, "venv")
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    uv("pip", "install", "--python", "venv", "--constraint", ROOT / "configs/requirements/control.txt", package)
    installed = next((tmp_path / "venv").glob("lib/*/site-packages"))
    assert not {"flows", "evals", "configs", "quant", "tests"} & set(os.listdir(installed))  # noqa: PTH208
    answer = run_json("triage", SMALL, code=0, program=tmp_path / "venv/bin/dropgate", cwd=tmp_path)
    assert answer["digest"] == first["digest"]


def test_the_ui_serves_the_runs(first):
    port = free_port()

    def fetched():
        with suppress(OSError):
            url = f"http://127.0.0.1:{port}/get-artifact?run_id={first['run_id']}&path=outcome.json"
            return json.load(urllib.request.urlopen(url, timeout=30))

    with start("ui", "--port", port, "--no-browser") as process:
        try:
            assert wait_for(fetched, 180)["verdict"] == "pass"
            family = descendants(process.pid)
        finally:
            process.kill()
    assert wait_for(lambda: all_gone(family), 60)


def test_after_kill_9_the_same_command_resumes_and_replaces_the_incumbent(first, client, home, site):
    """A shorter context makes another candidate with the same answers, which waits for approval."""
    site("slots: {default: {policy: {drop_points: 5}}}")
    arguments = ("triage", SMALL, "--vllm-arg=--max-model-len=1024")

    def stored():
        return query(home / "evidence.db", "SELECT count(*) FROM replies")[0][0]

    before = stored()
    with start(*arguments) as process:
        try:
            family = wait_for(lambda: stored() > before + 100 and engine_processes(process))
        finally:
            process.kill()
    assert wait_for(lambda: all_gone(family), 60)
    kept = stored() - before
    answer = run_json(*arguments, code=0)
    summary = next(stage["summary"] for stage in answer["stages"] if stage["name"] == "evaluate")
    assert f"({kept} from cached results)" in summary
    assert (answer["promoted"], answer["incumbent_version"], "serves-less" in codes(answer)) == (False, 1, True)
    assert (run_json("promote", answer["run_id"], code=0)["promoted"], in_production(client)) == (True, 2)
    assert all(task["interval"][0] < task["difference"] < task["interval"][1] for task in answer["tasks"])
    compared = run_json("compare", first["run_id"], answer["run_id"], "--drop-points", 5, code=0)
    assert [task["difference"] for task in compared["tasks"]] == pytest.approx(
        [t["difference"] for t in answer["tasks"]], abs=1e-6
    )
    killed = run_json("status", code=0)["recent"][1]
    assert (killed["verdict"], killed["stage"]) == ("error", "evaluate")
