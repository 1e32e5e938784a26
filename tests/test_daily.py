"""An operator's day on one machine, through the real commands."""

import json
import re
import shutil
import subprocess
from importlib.metadata import version

import pytest

from dropgate.registry.store import Registry
from dropgate.status.activity import activity
from tests.support.command import DROPGATE, ROOT, all_gone, codes, descendants, run, run_json, start, wait_for
from tests.support.fleet import webhook
from tests.support.scripted import on_fake_engine, scripted_slot, slow_to_boot
from tests.support.tiny import Tiny


@pytest.fixture
def told(home, site):
    with webhook() as (address, messages):
        slot = scripted_slot(home, policy={"approval": True}, **on_fake_engine(home))
        site(json.dumps({"slots": {"default": slot}, "notify": {"webhook": address}}))
        yield messages


def test_it_says_its_version():
    assert re.fullmatch(rf"dropgate {version('dropgate')} \([0-9a-f]{{8}}\)\n", run("--version").stdout)


@pytest.mark.slow
def test_a_run_is_seen_followed_and_cancelled_and_the_one_behind_it_gets_the_gpu_and_is_promoted(home, told):
    stuck, behind = slow_to_boot(home / "stuck", 1, seconds=3000), slow_to_boot(home / "behind", 2, seconds=0)
    with start("triage", stuck, "--json") as first:
        try:
            wait_for(lambda: list(home.glob("outbox/*/engine.log")))
            family = descendants(first.pid)
            with start("logs", "latest", "--follow") as follower:
                assert follower.stdout.readline() == "==> engine.log <==\n"
                with start("triage", behind, "--json") as second:
                    wait_for(lambda: activity(Registry()).queued)
                    seen = run_json("status", code=0)
                    (running,), (queued,) = seen["running"], seen["queued"]
                    assert (running["model"], running["stage"], queued["model"]) == (str(stuck), "boot", str(behind))
                    assert "holds the GPU" in queued["why"]
                    assert run_json("cancel", running["run_id"][:8], "--reason", "wrong one", code=0)["stopped"]
                    cancelled, passed = (json.loads(each.communicate(timeout=300)[0]) for each in (first, second))
                followed = follower.stdout.read()
        finally:
            first.kill()
    assert (first.returncode, codes(cancelled, "block"), cancelled["run_id"]) == (4, {"cancelled"}, running["run_id"])
    assert wait_for(lambda: all_gone(family), 30)
    assert re.search(r"--served-model-name.*ok scan: .*error: It was cancelled by .*wrong one", followed, re.DOTALL)
    assert followed.count("ok scan:") == 1
    ((_, message),) = told
    assert (message["verdict"], message["state"], message["url"]) == ("pass", "waiting", passed["url"])
    assert message["command"] == f"dropgate promote {passed['run_id']}"
    assert all(message[name] in message["text"] for name in ("verdict", "reason", "url", "command"))

    (waits,) = run_json("runs", "--state", "Waiting", "--model", "BEHIND", "--since", "1d", code=0)["runs"]
    assert run_json("promote", waits["run_id"][:6], code=0)["version"] == 1
    listed = run_json("runs", code=0)["runs"]
    assert [(each["verdict"], each["state"]) for each in listed] == [("pass", "in production"), ("error", "ended")]
    assert set(run_json("logs", "latest", code=0)["logs"]) == {"run.log", "engine.log"}
    assert run("runs", "--state", "waitng").stderr.count("Did you mean waiting") == 1


@pytest.mark.slow
def test_the_runbooks_backup_restores_production_its_weights_and_the_stored_replies(home, told, tmp_path):
    model = Tiny(home / "model")
    run_json("promote", run_json("triage", model, code=0)["run_id"], code=0)
    backup, restore = re.findall(r"```sh\n([^`]*\$BACKUP[^`]*)```", (ROOT / "docs/how-to/maintain.md").read_text())
    env = {
        "DROPGATE_HOME": str(home),
        "BACKUP": str(tmp_path / "backup.tar"),
        "PATH": f"{DROPGATE.parent}:/usr/bin:/bin",
    }
    subprocess.run(["sh", "-ec", backup], env=env, check=True)
    shutil.rmtree(home)
    restored = subprocess.run(["sh", "-ec", restore], env=env, check=True, capture_output=True, text=True)
    assert "in production" in restored.stdout
    assert "/weights --" in run_json("serve", "default", "--print", code=0)["command"]
    again = run_json("triage", model, code=0)
    assert (again["reused"], again["incumbent_version"]) == (True, 1)
    assert not run_json("status", code=0)["waiting"]
