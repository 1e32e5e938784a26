"""The real `serve` and its units, with the stand-in for vLLM."""

import asyncio
import json
import shutil
import subprocess
import time
from collections import Counter

import aiohttp
import httpx
import pytest

from dropgate.registry.slots.version import Beat, Version
from dropgate.runtime.processes import free_port
from dropgate.serving.presence import with_true_states
from tests.support.command import DROPGATE, descendants, run, run_json, start, wait_for
from tests.support.fleet import Fleet, fetched
from tests.support.scripted import on_fake_engine, scripted_slot
from tests.support.tiny import Tiny

KEY = "a-key-for-the-tests"


def serving():
    return list(run_json("status", code=0)["slots"][0]["production"]["serving"].values())


async def crowd(url, clients, seconds):
    async def ask(session):
        async with session.post("/v1/completions", json={"prompt": "a", "sleep": seconds}) as response:
            return response.status

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return Counter(await asyncio.gather(*(ask(session) for _ in range(clients))))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("front", ["--haproxy", "--no-haproxy"])
def test_it_outlasts_a_crowd_swaps_past_an_endless_request_and_status_knows_of_its_death(home, site, tiny, front):
    site(json.dumps({"slots": {"chat": scripted_slot(home, **on_fake_engine(home))}}))
    run_json("triage", tiny, code=0)
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = f"ulimit -n 1024; exec {DROPGATE} serve chat --port {port} --poll 0.5 --drain 2 {front}"
    with start("-c", command, program="sh") as serve:
        try:
            wait_for(lambda: fetched(f"{url}/health"))
            assert asyncio.run(crowd(url, 700, 16)) == {200: 464, 429: 236}
            assert serving() == ["serving"]
            rival = run_json("triage", Tiny(home / "rival", 1), "--no-promote", code=0)
            with start("promote", rival["run_id"]):
                endless = httpx.post(f"{url}/v1/completions", json={"prompt": "a", "sleep": 999}, timeout=300)
            assert endless.json()["error"]["code"] == 503
            wait_for(lambda: serving() == ["serving"] and fetched(f"{url}/dropgate")["version"] == 2)
        finally:
            serve.kill()
        assert "Starting the last good version" not in serve.stderr.read()
    assert serving() == ["stopped"]


@pytest.fixture
def production(tmp_path):
    """A host that serves version 2 from an MLflow server, and the port that it answers on."""
    with Fleet(tmp_path) as fleet:
        fleet.start()
        fleet.write_site(on_fake_engine(tmp_path))
        for seed in (1, 2):
            fleet.command("triage", Tiny(tmp_path / f"model-{seed}", seed))
        port = free_port()
        fleet.keep_running("prod", "serve", "chat", "--port", port, "--poll", 0.5, DROPGATE_API_KEY=KEY, BOOT_SECONDS=2)
        wait_until_served(port, 2)
        yield fleet, port


def wait_until_served(port, version):
    wanted = {"slot": "chat", "version": version, "ready": True}
    wait_for(lambda: fetched(f"http://127.0.0.1:{port}/dropgate", key=KEY) == wanted)


def answers(port):
    asked = {"model": "chat", "messages": [{"role": "user", "content": "2 + 2?"}]}
    url, key = f"http://127.0.0.1:{port}/v1/chat/completions", {"Authorization": f"Bearer {KEY}"}
    return httpx.post(url, json=asked, headers=key, timeout=300).json()["choices"]


@pytest.mark.slow
@pytest.mark.long
def test_a_version_whose_answers_differ_in_production_is_not_served(production):
    fleet, port = production
    run_id = fleet.client.get_model_version("chat", "1").run_id
    path = next((fleet.folder / "artifacts").rglob(f"{run_id}/artifacts/reference.json"))
    stored = json.loads(path.read_text())
    for sample in stored["samples"]:
        sample["trace"]["logprobs"] = [{"9": -0.001, str(token): -9} for token in sample["trace"]["tokens"]]
    path.write_text(json.dumps(stored))
    fleet.command("rollback", "chat")
    wait_for(lambda: fleet.incumbent().tags.get("serving_prod", "").startswith("refused: Its answers"), 120)
    wait_until_served(port, 2)
    assert answers(port)


@pytest.mark.slow
@pytest.mark.long
def test_it_restarts_its_engine_and_itself_while_mlflow_is_down(production):
    fleet, port = production
    fleet.running["mlflow"].stop()
    (engine,) = (each for each in descendants(fleet.running["prod-serve"]._process.pid) if "VLLM::" in each.name())
    engine.kill()
    wait_for(lambda: not fetched(f"http://127.0.0.1:{port}/health"))
    assert answers(port)
    fleet.running["prod-serve"].stop()
    fleet.keep_running("prod", "serve", "chat", "--port", port, DROPGATE_API_KEY=KEY)
    wait_until_served(port, 2)
    assert "needs a key" in run("serve", "chat", "--host", "0.0.0.0", env=fleet.on("prod")).stderr


def test_another_hosts_serve_is_believed_only_while_it_is_heard_from():
    beats = {"near": Beat(at_s=time.time() - 20, home=""), "far": Beat(at_s=time.time() - 90, home="")}
    states = {"near": "serving", "far": "serving", "other": "replaced"}
    version = Version(
        version=1, model="", run_id="", candidate_id="", digest="", engine="", serving=states, beats=beats
    )
    shown = with_true_states(version, "chat", "near").serving
    assert (shown["near"], shown["far"].startswith("silent since"), shown["other"]) == ("serving", True, "replaced")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_init_writes_units_that_systemd_accepts_and_that_hold_no_secret(tmp_path):
    home = tmp_path / '100% "odd" home'
    home.mkdir()
    (home / "site.yaml").write_text("slots: {chat: {}, code: {}}")
    env = {"DROPGATE_HOME": home, "MLFLOW_TRACKING_URI": "http://me:hunter2@a.example", "HF_TOKEN": "hunter2"}
    units = run_json("init", "--systemd", code=0, env=env | {"PREFECT_API_URL": "http://a.example/api"})["units"]
    assert [unit.rpartition("/dropgate-")[2] for unit in units] == [
        "worker.service",
        "serve-chat.service",
        "serve-code.service",
    ]
    verified = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (verified.returncode, [line for line in verified.stderr.splitlines() if "dropgate" in line]) == (0, [])
    text = (home / "systemd/dropgate-worker.service").read_text()
    assert ("hunter2" in text, '"PREFECT_API_URL=http://a.example/api"' in text) == (False, True)
    assert (home / "site.yaml").read_text() == "slots: {chat: {}, code: {}}"
    assert (home / "systemd/secrets.env").stat().st_mode & 0o077 == 0
