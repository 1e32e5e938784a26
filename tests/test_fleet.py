"""From a commit on the hub to a served version, through two workers. Each test goes on from the one before."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import openai
import psutil
import pytest

from dropgate.runtime.processes import free_port
from tests.support.command import codes, run, wait_for
from tests.support.fleet import Fleet, fetched, webhook
from tests.support.scripted import scripted_model

pytestmark = pytest.mark.slow
KEY, PORT = "a-key-for-the-tests", free_port()
WATCH = {"models": "acme/*-chat", "promote": True}
SAVE_BLOCK = """
import sys
from prefect.blocks.notifications import CustomWebhookNotificationBlock as Block
Block(name="team", url=sys.argv[1], json_data={"text": "{{subject}}"}).save("team")
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start()
        fleet.write_site(watches=[WATCH])
        assert fleet.command("watch")["results"][0]["state"] == "started"
        fleet.commit = fleet.hub.publish("acme/new-chat", scripted_model(fleet.folder / "new").folder)
        address, fleet.told = fleet.enter_context(webhook())
        assert not run("-c", SAVE_BLOCK, address, program=sys.executable, env=fleet.on("one")).returncode
        fleet.write_site(watches=[WATCH], schedules={"watch": "* * * * *"}, notify={"blocks": "custom-webhook/team"})
        fleet.deployed = fleet.command("deploy")["deployments"]
        for host in ("one", "two"):
            fleet.keep_running(host, "worker")
        wait_for(fleet.incumbent)
        fleet.write_site(slot={"policy": {"approval": True}})
        fleet.command("deploy")
        fleet.keep_running("prod", "serve", "chat", "--port", PORT, "--poll", "1", DROPGATE_API_KEY=KEY)
        yield fleet


def ask(**options):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{PORT}/v1", api_key=KEY, max_retries=0)
    return client.chat.completions.create(model="chat", messages=[{"role": "user", "content": "2 + 2?"}], **options)


def wait_until_served(version):
    wanted = {"slot": "chat", "version": int(version), "ready": True}
    wait_for(lambda: fetched(f"http://127.0.0.1:{PORT}/dropgate", key=KEY) == wanted)


def test_a_schedule_fires_and_a_new_commit_ends_as_a_promoted_version(fleet):
    assert {each["flow"]: each["schedules"] for each in fleet.deployed}["sweep"] == ["0 2 * * 6"]
    assert any(each["auto_scheduled"] and each["state_type"] == "COMPLETED" for each in fleet.flow_runs("watch"))
    assert len(fleet.flow_runs("triage")) == 1
    assert (fleet.incumbent().tags["model"], fleet.incumbent().tags["commit"]) == ("acme/new-chat", fleet.commit)
    doctor = fleet.command("doctor")
    assert not codes(doctor) & {"not-joined", "worker-absent", "service-down"}


def test_the_verdict_reaches_a_notification_block_and_prefect_and_mlflow_link_to_each_other(fleet):
    assert wait_for(lambda: fleet.told, 60) == [("/", {"text": "pass: triage of acme/new-chat for chat"})]
    flow_run, run_id = fleet.flow_runs("triage")[0]["id"], fleet.incumbent().run_id
    artifacts = fetched(f"{fleet.prefect}/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [flow_run]}}})
    texts = [each["data"] for each in artifacts if each["type"] == "markdown"]
    assert any(text.startswith("**PASS**") for text in texts) and all(run_id in text for text in texts)
    assert flow_run in fleet.client.get_run(run_id).data.tags["mlflow.note.content"]


def test_it_answers_the_openai_client_and_only_with_the_key(fleet):
    wait_until_served(1)
    assert ask(temperature=0).choices[0].message.content.startswith("It is 4.")
    assert "It is 4." in "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True, temperature=0))
    for path in ("v1/models", "metrics"):
        url = f"http://127.0.0.1:{PORT}/{path}"
        assert fetched(url, key=KEY) and not fetched(url) and not fetched(url, key="wrong")


@pytest.mark.long
def test_a_rollback_is_served_and_no_request_is_lost_to_the_swap(fleet):
    fleet.hub.publish("acme/rival", scripted_model(fleet.folder / "rival", seed=1).folder)
    for model in (scripted_model(fleet.folder / "local", seed=2), "acme/rival"):
        assert fleet.command("promote", fleet.command("triage", model)["run_id"])["promoted"]
    (fleet.folder / "local").rename(fleet.folder / "gone")
    wait_until_served(3)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(ask, max_tokens=1500, extra_body={"ignore_eos": True})
        assert fleet.command("rollback", "chat", "--reason", "a drill")["version"] == 2
        while fetched(f"http://127.0.0.1:{PORT}/dropgate", key=KEY)["version"] != 2:
            assert ask(temperature=0).choices[0].finish_reason == "stop"
            time.sleep(0.2)
        assert long.result().usage.completion_tokens == 1500
    assert len(list((fleet.folder / "prod/weights").glob("*/model.safetensors"))) == 1
    production = fleet.command("status")["slots"][0]["production"]
    assert (production["moves"][-1]["why"], production["moves"][-1]["replaced"]) == ("Rolled back: a drill", 3)
    assert production["serving"] == {"prod": "serving"}


@pytest.mark.long
def test_workers_rehearse_and_sweep_and_a_bench_hands_a_load_test_to_production(fleet):
    assert fleet.command("rehearse", "chat", host="prod")["host"] in ("one", "two")
    assert fleet.command("sweep", "acme/rival", "--recipe", "fp8")["results"][0]["verdict"] == "pass"
    assert "says nothing of production" in fleet.command("loadtest", "chat", code=2)["error"]
    always = f"{datetime.now(UTC) - timedelta(hours=1):%H:%M}-{datetime.now(UTC) + timedelta(hours=1):%H:%M} UTC"
    fleet.write_site(hosts={"prod": {"role": "production", "window": always}})
    worker = fleet.keep_running("prod", "worker", DROPGATE_API_KEY=KEY)
    measured = fleet.command("loadtest", "chat", "--duration", "3s", "--concurrency", "2")
    assert (measured["host"], measured["version"], measured["levels"][0]["failed"]) == ("prod", 2, 0)
    worker.stop()
    fleet.write_site(hosts={"two": {"role": "sandbox"}})
    assert fleet.running["two-worker"].wait(60) == 2


@pytest.mark.long
def test_a_version_whose_answers_differ_in_production_is_not_served(fleet):
    run_id = fleet.client.get_model_version("chat", "1").run_id
    path = next((fleet.folder / "artifacts").rglob(f"{run_id}/artifacts/reference.json"))
    stored = json.loads(path.read_text())
    for sample in stored["samples"]:
        sample["trace"]["logprobs"] = [{"7": -0.001, str(token): -9} for token in sample["trace"]["tokens"]]
    path.write_text(json.dumps(stored))
    fleet.command("rollback", "chat")
    wait_for(lambda: fleet.incumbent().tags.get("serving_prod", "").startswith("refused: Its answers"))
    wait_until_served(2)
    assert ask().choices


@pytest.mark.long
def test_it_restarts_its_engine_and_itself_while_mlflow_is_down(fleet):
    fleet.running["mlflow"].stop()
    engine = next(
        p
        for p in psutil.Process().children(True)
        if "--served-model-name" in p.cmdline()[3:] and "-S" not in p.cmdline()
    )
    engine.kill()
    wait_for(lambda: not fetched(f"http://127.0.0.1:{PORT}/health"))
    assert ask().choices
    fleet.running["prod-serve"].stop()
    fleet.keep_running("prod", "serve", "chat", "--port", PORT, DROPGATE_API_KEY=KEY)
    wait_until_served(2)
    assert "needs a key" in run("serve", "chat", "--host", "0.0.0.0", env=fleet.on("prod")).stderr
