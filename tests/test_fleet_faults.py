"""Lost workers, production's window and racing promotions. Each test has its own fleet, on the stand-in for vLLM."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from operator import itemgetter

import psutil
import pytest

from dropgate.runtime.processes import free_port
from tests.support.command import all_gone, descendants, run_json, wait_for
from tests.support.fleet import Fleet, fetched, postgres
from tests.support.scripted import lend_real_python, on_fake_engine, slow_to_boot
from tests.support.tiny import Tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def fleet(tmp_path):
    with postgres() as database, Fleet(tmp_path, database) as fleet:
        fleet.start()
        fleet.write_site(on_fake_engine(fleet.folder))
        fleet.command("deploy")
        fleet.hub.publish("acme/model", slow_to_boot(fleet.folder / "model", seconds=20).folder)
        yield fleet


@pytest.fixture
def workers(fleet):
    for host in ("one", "two"):
        fleet.keep_running(host, "worker")


def text_of(path):
    return path.read_text() if path.exists() else ""


def worker_with_an_engine():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            is_worker = process.cmdline()[-1:] == ["worker"] and "-S" not in process.cmdline()
            if is_worker and any("--served-model-name" in child.cmdline() for child in descendants(process.pid)):
                return process
    return None


@pytest.mark.long
def test_a_killed_workers_run_is_finished_by_the_other(fleet, workers):
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(fleet.command, "triage", "acme/model")
        worker = wait_for(worker_with_an_engine)
        lost, family = worker.environ()["DROPGATE_HOST"], descendants(worker.pid)
        os.kill(worker.pid, signal.SIGKILL)
        assert wait_for(lambda: all_gone(family), 60)
        outcome = asked.result()
    assert ({outcome["host"], lost}, outcome["promoted"]) == ({"one", "two"}, True)
    assert [(each["state_type"], each["run_count"]) for each in fleet.flow_runs("triage")] == [("COMPLETED", 2)]


@pytest.mark.long
def test_a_run_that_reaches_the_windows_end_stops_and_resumes_in_the_next(fleet):
    def set_window(opens_s, closes_s):
        start, end = (f"{datetime.now(UTC) + timedelta(seconds=each):%H:%M:%S}" for each in (opens_s, closes_s))
        production = {"role": "production", "window": f"{start}-{end} UTC"}
        fleet.write_site(on_fake_engine(fleet.folder), hosts={"prod": production})

    set_window(-60, 45)  # Ample for the stages before the boot, which never ends.
    arguments, env = ("--here", "--detach", "--vllm-arg=--seed=1"), fleet.on("prod") | {"BOOT_SECONDS": 3000}
    successor = run_json("triage", "acme/model", *arguments, code=0, env=env)["flow_run_id"]
    stopped = fleet.command("status")["recent"][0]
    assert (stopped["verdict"], "next window" in stopped["reason"]) == ("error", True)
    queued = fetched(f"{fleet.prefect}/flow_runs/{successor}")
    assert queued["work_queue_name"] == "host-prod"
    assert datetime.fromisoformat(queued["next_scheduled_start_time"]).timestamp() > time.time() + 23 * 3600
    set_window(-60, 3600)
    fetched(f"{fleet.prefect}/flow_runs/{successor}/set_state", {"state": {"type": "SCHEDULED"}, "force": True})
    fleet.keep_running("prod", "worker", BOOT_SECONDS=0)
    wait_for(fleet.incumbent)
    assert fleet.client.get_run(fleet.incumbent().run_id).data.tags["host"] == "prod"


@pytest.mark.long
def test_of_two_promotions_that_race_the_second_is_judged_again(fleet, workers):
    assert fleet.command("triage", Tiny(fleet.folder / "first", 4))["promoted"]
    fleet.write_site(on_fake_engine(fleet.folder) | {"policy": {"approval": True}})
    fleet.hub.publish("acme/rival", slow_to_boot(fleet.folder / "rival", seed=1).folder)
    local = slow_to_boot(fleet.folder / "local", seed=2)
    with ThreadPoolExecutor() as pool:
        waiting = list(pool.map(lambda model: fleet.command("triage", model), ("acme/rival", local)))
        assert [(each["promoted"], each["incumbent_version"]) for each in waiting] == [(False, 1)] * 2
        assert waiting[0]["next_step"].endswith(f"dropgate promote {waiting[0]['run_id']}")
        assert "sandbox" in fleet.command("promote", waiting[0]["run_id"], code=2, host="lent")["error"]
        # From two homes, so that only Prefect's slot stands between them.
        raced = pool.map(
            lambda each, host: fleet.command("promote", each["run_id"], host=host), waiting, ("two", "one")
        )
        first, second = sorted(raced, key=lambda outcome: outcome["version"])
    assert [(each["version"], each["incumbent_version"]) for each in (first, second)] == [(2, 1), (3, 2)]
    assert second["run_id"] not in [each["run_id"] for each in waiting]
    assert fleet.incumbent().run_id == second["run_id"]


@pytest.mark.long
def test_runs_on_workers_are_seen_followed_and_cancelled_from_another_host(fleet, workers):
    def status():
        return fleet.command("status", host="prod")

    def states_of(models):
        return sorted(run["state_type"] for run in fleet.flow_runs("triage") if run["parameters"]["model"] in models)

    models = [f"acme/stuck-{number}" for number in range(3)]
    for seed, model in enumerate(models, start=10):
        fleet.hub.publish(model, slow_to_boot(fleet.folder / str(seed), seed, seconds=3000).folder)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda model: fleet.command("triage", model, "--detach"), models))
    # The tests' hosts share one GPU, so one boots, one waits for that, and one waits for a worker.
    wait_for(worker_with_an_engine)
    seen = wait_for(
        lambda: (
            (now := status())
            and [run["stage"] for run in now["running"]] == ["boot"]
            and len(now["queued"]) == 2
            and now
        ),
        180,
    )
    (booting,), (for_gpu, for_worker) = seen["running"], seen["queued"]
    assert ("holds the GPU" in for_gpu["why"], for_worker["why"]) == (True, "It waits for its turn on one or two.")
    assert "--served-model-name" in wait_for(
        lambda: fleet.command("logs", booting["run_id"][:8], host="prod")["logs"].get("engine.log")
    )
    for host in ("one", "two"):
        wait_for(lambda host=host: "GiB fetched; " in text_of(fleet.folder / host / "lookahead.log"))
    assert "sandbox" in fleet.command("cancel", booting["run_id"], code=2, host="lent")["error"]
    for each in (for_worker, for_gpu, booting):
        assert fleet.command("cancel", each["run_id"][:8], host="prod")["stopped"]
    wait_for(lambda: states_of(models) == ["CANCELLED", "FAILED", "FAILED"], 60)
    assert (worker_with_an_engine(), fleet.incumbent()) == (None, None)
    assert itemgetter("running", "queued", "findings")(status()) == ([], [], [])

    edited = json.loads((fleet.folder / "site.yaml").read_text()) | {"sweep": {"search": True}}
    (fleet.folder / "edited.yaml").write_text(json.dumps(edited))
    (finding,) = run_json("status", code=0, env=fleet.on("prod") | {"DROPGATE_SITE": fleet.folder / "edited.yaml"})[
        "findings"
    ]
    assert finding["message"].startswith("The site file of prod differs from the fleet's in sweep,")


@pytest.mark.long
def test_workers_rehearse_and_sweep_and_a_bench_hands_a_load_test_to_production(fleet, workers):
    slot, port, key = on_fake_engine(fleet.folder), free_port(), "a-key-for-the-tests"
    for seed, model in enumerate(("acme/served", "acme/rival"), start=1):
        fleet.hub.publish(model, Tiny(fleet.folder / str(seed), seed).folder)
    assert fleet.command("triage", "acme/served", "--here")["promoted"]
    fleet.keep_running("prod", "serve", "chat", "--port", port, DROPGATE_API_KEY=key)
    assert fleet.command("rehearse", "chat", host="prod")["host"] in ("one", "two")
    assert fleet.command("sweep", "acme/rival", "--recipe", "fp8")["results"][0]["verdict"] == "pass"
    assert "says nothing of production" in fleet.command("loadtest", "chat", code=2)["error"]
    wait_for(lambda: fetched(f"http://127.0.0.1:{port}/health"))
    lend_real_python(fleet.folder)
    always = f"{datetime.now(UTC) - timedelta(hours=1):%H:%M}-{datetime.now(UTC) + timedelta(hours=1):%H:%M} UTC"
    fleet.write_site(slot, hosts={"prod": {"role": "production", "window": always}})
    worker = fleet.keep_running("prod", "worker", DROPGATE_API_KEY=key)
    measured = fleet.command("loadtest", "chat", "--duration", "3s", "--concurrency", "2")
    assert (measured["host"], measured["version"], measured["levels"][0]["failed"]) == ("prod", 1, 0)
    worker.stop()
    fleet.write_site(slot, hosts={"two": {"role": "sandbox"}})
    assert fleet.running["two-worker"].wait(60) == 2


@pytest.mark.long
def test_a_healthy_run_outwaits_prefects_outage_and_starts_once(fleet, workers):
    fleet.hub.publish("acme/patient", slow_to_boot(fleet.folder / "patient", seed=3, seconds=30).folder)
    flow_run = fleet.command("triage", "acme/patient", "--detach")["flow_run_id"]
    wait_for(worker_with_an_engine)
    fleet.running["prefect"].stop()
    time.sleep(150)
    fleet.start_prefect()
    wait_for(lambda: fetched(f"{fleet.prefect}/flow_runs/{flow_run}")["state_type"] == "COMPLETED")
    assert fetched(f"{fleet.prefect}/flow_runs/{flow_run}")["run_count"] == 1
    assert [run["promoted"] for run in fleet.command("status")["recent"] if run["model"] == "acme/patient"] == [True]


@pytest.mark.long
def test_a_sweep_whose_worker_keeps_dying_starts_three_times(fleet, workers):
    def state():
        return fetched(f"{fleet.prefect}/flow_runs/{flow_run}")

    def kill_whoever_runs_it():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                env = process.environ()
                if env.get("PREFECT__FLOW_RUN_ID") == flow_run and "dropgate.fleet.flow_run" in process.cmdline():
                    process.parent().kill()
                    fleet.keep_running(env["DROPGATE_HOST"], "worker")

    deployment = fetched(f"{fleet.prefect}/deployments/name/sweep/dropgate")["id"]
    asked = {"parameters": {"models": ["acme/model"], "recipes": ["fp8"]}}
    flow_run = fetched(f"{fleet.prefect}/deployments/{deployment}/create_flow_run", asked)["id"]
    for start in (1, 2, 3):
        wait_for(lambda start=start: state()["run_count"] == start)
        time.sleep(3)
        kill_whoever_runs_it()
    wait_for(lambda: state()["state_type"] == "FAILED")
    assert (state()["run_count"], "lost 3 times" in state()["state"]["message"]) == (3, True)
