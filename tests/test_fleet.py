"""From a commit on the hub to a served version, through two workers and real vLLM."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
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
    """Version 1 came from a folder that is gone, and version 2 from a watch. Tests share the fleet and may find either
    in production, so what there was to see of the watch's work is noted down here."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start()
        fleet.write_site(watches=[WATCH])
        assert fleet.command("triage", scripted_model(fleet.folder / "local", seed=2))["promoted"]
        (fleet.folder / "local").rename(fleet.folder / "gone")
        assert fleet.command("watch")["results"][0]["state"] == "started"
        fleet.commit = fleet.hub.publish("acme/new-chat", scripted_model(fleet.folder / "new").folder)
        address, told = fleet.enter_context(webhook())
        assert not run("-c", SAVE_BLOCK, address, program=sys.executable, env=fleet.on("one")).returncode
        fleet.write_site(watches=[WATCH], schedules={"watch": "* * * * *"}, notify={"blocks": "custom-webhook/team"})
        fleet.deployed = fleet.command("deploy")["deployments"]
        for host in ("one", "two"):
            fleet.keep_running(host, "worker")
        wait_for(lambda: fleet.incumbent().version == "2")
        fleet.write_site()
        fleet.command("deploy")
        fleet.keep_running("prod", "serve", "chat", "--port", PORT, "--poll", "1", DROPGATE_API_KEY=KEY)
        fleet.doctor, fleet.told = fleet.command("doctor"), list(wait_for(lambda: told, 60))
        fleet.watched, fleet.triages = fleet.incumbent(), fleet.flow_runs("triage")[1:]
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
    assert len(fleet.triages) == 1
    assert (fleet.watched.tags["model"], fleet.watched.tags["commit"]) == ("acme/new-chat", fleet.commit)
    assert not codes(fleet.doctor) & {"not-joined", "worker-absent", "service-down"}


def test_the_verdict_reaches_a_notification_block_and_prefect_and_mlflow_link_to_each_other(fleet):
    assert fleet.told == [("/", {"text": "pass: triage of acme/new-chat for chat"})]
    flow_run, run_id = fleet.triages[0]["id"], fleet.watched.run_id
    artifacts = fetched(f"{fleet.prefect}/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [flow_run]}}})
    texts = [each["data"] for each in artifacts if each["type"] == "markdown"]
    assert any(text.startswith("**PASS**") for text in texts) and all(run_id in text for text in texts)
    assert flow_run in fleet.client.get_run(run_id).data.tags["mlflow.note.content"]


def test_it_answers_the_openai_client_and_only_with_the_key(fleet):
    wait_until_served(fleet.incumbent().version)
    assert ask(temperature=0).choices[0].message.content.startswith("It is 4.")
    assert "It is 4." in "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True, temperature=0))
    for path in ("v1/models", "metrics"):
        url = f"http://127.0.0.1:{PORT}/{path}"
        assert fetched(url, key=KEY) and not fetched(url) and not fetched(url, key="wrong")


def test_a_rollback_is_served_and_no_request_is_lost_to_the_swap(fleet):
    wait_until_served(2)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(ask, max_tokens=1500, extra_body={"ignore_eos": True})
        assert fleet.command("rollback", "chat", "--reason", "a drill")["version"] == 1
        while fetched(f"http://127.0.0.1:{PORT}/dropgate", key=KEY)["version"] != 1:
            assert ask(temperature=0).choices[0].finish_reason == "stop"
            time.sleep(0.2)
        assert long.result().usage.completion_tokens == 1500
    assert len(list((fleet.folder / "prod/weights").glob("*/model.safetensors"))) == 1
    production = fleet.command("status")["slots"][0]["production"]
    assert (production["moves"][-1]["why"], production["moves"][-1]["replaced"]) == ("Rolled back: a drill", 2)
    assert production["serving"] == {"prod": "serving"}
