"""A home that is moved, copied, locked or full, and production's weights when the hub has lost them."""

import json
import os
import pty
import shlex
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest

from dropgate import TransientError
from dropgate.checkpoint.hub import snapshot_folder
from dropgate.registry import relocation
from dropgate.registry.store import Registry
from dropgate.runtime.processes import free_port
from dropgate.serving.service import last_served
from tests.support.command import DROPGATE, codes, run, run_json, start, wait_for
from tests.support.fleet import Fleet, fetched, webhook
from tests.support.hub import COMMIT
from tests.support.scripted import on_fake_engine, scripted_slot
from tests.support.templates import CHATML
from tests.support.tiny import Tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def slot(home, site, tmp_path):
    def describe(**rest):
        site(json.dumps({"slots": {"chat": scripted_slot(home, **on_fake_engine(tmp_path))}, **rest}))

    describe()
    return describe


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def squash(hub, name, folder):
    del hub.commits[name, COMMIT]
    hub.commits["other", "commit"] = folder
    hub.publish(name, folder)


def test_a_copy_frees_nothing_of_the_original_and_a_moved_home_leaves_its_old_path(
    home, slot, hub, tmp_path, monkeypatch
):
    hub.publish("acme/first", Tiny(tmp_path / "first").folder)
    for model in ("acme/first", Tiny(tmp_path / "second", 1), Tiny(tmp_path / "third", 2)):
        run_json("triage", model, code=0)
    copy, before = shutil.copytree(home, tmp_path / "a copy, 100% \xe9"), files_in(home)
    there = {"DROPGATE_HOME": copy}
    for seed in (3, 4):
        run_json("triage", Tiny(tmp_path / f"later-{seed}", seed), code=0, env=there)
    run_json("gc", "--budget=0", "--keep=1", code=0, env=there)
    assert (files_in(home), len(list(copy.rglob("weights/model.safetensors")))) == (before, 2)
    assert (snapshot_folder("acme/first", COMMIT) / "model.safetensors").exists()

    with start("serve", "chat", "--port", free_port()) as serve:
        wait_for((home / "serving/chat/served.json").exists)
        serve.terminate()
    monkeypatch.setenv("DROPGATE_HOME", str(moved := home.rename(tmp_path / "moved")))
    assert last_served("chat").release.folder.is_relative_to(moved)
    assert run_json("rollback", "chat", code=0)["version"] == 2
    assert str(moved) in run_json("serve", "chat", "--print", code=0)["command"]
    assert not home.exists()
    with closing(sqlite3.connect(moved / "mlflow.db")) as database:
        assert not [line for line in database.iterdump() if f"{home}/artifacts" in line]


def test_what_a_moved_home_wrote_to_its_old_path_is_taken_along(home, tmp_path, monkeypatch):
    client = Registry().connection.client
    run_id = client.create_run(Registry().connection.experiment_named("dropgate")).info.run_id
    moved = shutil.copytree(home, tmp_path / "moved")
    client.log_text(run_id, "written later", "run.log")
    monkeypatch.setenv("DROPGATE_HOME", str(moved))
    with Registry().runs.artifact(run_id, "run.log") as path:
        assert path.read_text() == next(moved.rglob("run.log")).read_text() == "written later"


def test_cached_weights_serve_and_answer_whatever_the_hub_does_and_others_are_refused(home, slot, hub, tmp_path):
    def serving():
        return fetched(f"http://127.0.0.1:{port}/dropgate") or {}

    port, models = free_port(), [Tiny(tmp_path / f"model-{seed}", seed).folder for seed in range(3)]
    for number, folder in enumerate(models[:2], start=1):
        hub.publish(f"acme/v{number}", folder)
        run_json("triage", f"acme/v{number}", code=0)
    squash(hub, "acme/v1", models[2])
    elsewhere = {"HF_HUB_CACHE": tmp_path / "empty"}
    assert "hub does not give them" in run_json("rollback", "chat", code=2, env=elsewhere)["error"]
    with webhook() as (address, told):
        slot(notify={"webhook": address, "verdicts": []})
        shutil.copytree(
            tmp_path / "hub-cache", own := tmp_path / "own", symlinks=True, ignore=lambda *_: ["models--acme--v1"]
        )
        with start("serve", "chat", "--port", port, "--poll", 0.2, env={"HF_HUB_CACHE": own}) as serve:
            try:
                wait_for(lambda: serving().get("version") == 2)
                run_json("rollback", "chat", code=0)
                wait_for(lambda: "not-served" in codes(run_json("status", code=0)))
                assert (serving()["version"], [message["refused"] for _, message in told]) == (2, [1])
                shutil.copytree(tmp_path / "hub-cache/models--acme--v1", own / "models--acme--v1", symlinks=True)
                wait_for(lambda: serving().get("version") == 1)
                wait_for(lambda: "not-served" not in codes(run_json("status", code=0)))
            finally:
                serve.terminate()
    (home / "items.csv").write_text((home / "items.csv").read_text().replace("Sum", "Add"))
    hub.statuses += [500] * 100
    assert run_json("triage", models[2], code=0)["tasks"][0]["baseline_score"] == 1
    assert len(hub.statuses) == 100


def test_the_printed_command_gives_vllm_the_very_template(slot, tiny, tmp_path):
    (path := tmp_path / "template.jinja").write_text(template := "{#\tit's \\t \u202e [red]  \n#}" + CHATML)
    run_json("triage", tiny, f"--vllm-arg=--chat-template={path}", code=0)
    words = shlex.split(run("serve", "chat", "--print").stdout)
    assert words[words.index("--chat-template") + 1] == template
    screen, terminal = pty.openpty()
    subprocess.run([DROPGATE, "serve", "chat", "--print"], stdout=terminal, check=True)
    shown = os.read(screen, 65536).decode().strip()
    pasted = subprocess.check_output(["bash", "-c", f"vllm() {{ printf '%s\\0' \"$@\"; }}; {shown}"], text=True)
    assert ("\t" in shown, pasted.split("\0")[:-1]) == (False, words[1:])


@pytest.mark.parametrize("opened", [False, True])
def test_a_locked_database_is_waited_for_and_never_said_to_need_restoring(home, monkeypatch, opened):
    monkeypatch.setattr(relocation, "LOCK_WAIT_S", 0.1)
    (first := Registry()).models.slots()
    with closing(sqlite3.connect(home / "mlflow.db")) as other, pytest.raises(TransientError) as locked:
        other.execute("BEGIN EXCLUSIVE")
        (first if opened else Registry()).models.slots()
    assert "holds a lock" in locked.value.fix and "restore" not in str(locked.value).lower()


def test_only_a_damaged_one_is(home):
    (home / "mlflow.db").write_bytes(b"not this kind of file" * 99)
    assert "Restore it" in run_json("status", code=4)["fix"]


@pytest.mark.parametrize("room_kib", [0, pytest.param(256, marks=pytest.mark.long)])
def test_a_full_disk_is_named_whoever_meets_it(home, slot, tiny, tmp_path, room_kib):
    (small := tmp_path / "small").mkdir()
    mount = f"mount -t tmpfs -o size=16m none {small}"
    if run("-rm", "sh", "-c", mount, program="unshare").returncode:
        pytest.skip("this user cannot mount a small disk")
    script = f"""{mount}; cp {home}/*.* {small}; export DROPGATE_HOME={small}
        {DROPGATE} triage {tiny} >&2
        cat /dev/zero > {small}/filler; truncate -s -{room_kib}K {small}/filler
        exec {DROPGATE} triage {Tiny(tmp_path / "other", 1)} --json"""
    result = run("-rm", "sh", "-c", script, program="unshare")
    assert (result.returncode, f"The disk that holds {small} is full" in result.stdout) == (4, True), result.stdout


@pytest.mark.long
def test_a_worker_whose_servers_hang_stops_when_told_though_it_was_started_in_the_background(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.start()
        fleet.write_site()
        fleet.command("deploy")
        with start("-c", f"trap '' INT; exec {DROPGATE} worker", program="sh", env=fleet.on("one")) as worker:
            servers = psutil.Process(fleet.running["prefect"]._process.pid).children(recursive=True)
            try:
                workers = f"{fleet.prefect}/work_pools/dropgate/workers/filter"
                wait_for(lambda: fetched(workers, {}))
                for each in servers:
                    each.suspend()
                worker.send_signal(signal.SIGTERM)
                assert worker.wait(240) == 0
            finally:
                worker.kill()
                for each in servers:
                    each.resume()
