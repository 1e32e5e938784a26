"""Pins a release: its interface, a home that it made with real vLLM, and its answers on that home.

Run: python -m tests.releases.pin COMMIT NAME
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from dropgate import paths
from dropgate.runtime.processes import free_port
from tests.releases.archive import pack, unpack
from tests.releases.replay import AS_ITS_OWNER, COMMANDS, answer
from tests.support.command import FAULTY, ROOT, run, run_json, start, wait_for
from tests.support.scripted import scripted_model, scripted_slot


def make_home(home, env):
    def command(*arguments, code=0):
        print(*arguments, flush=True)
        return run_json(*arguments, code=code, env=env)

    (home / "models").mkdir(parents=True)
    site = {"format": 1, "hosts": {"bench": {}}, "slots": {"chat": scripted_slot(home)}}
    (home / "site.yaml").write_text(json.dumps(site, indent=1))
    first, second, third, wrong = (
        scripted_model(home / "models" / name, seed=seed)
        for seed, name in enumerate(("first", "second", "third", "wrong"))
    )
    wrong.write("tokenizer.json", (wrong.folder / "tokenizer.json").read_text().replace("It is 4.", "It is 5."))
    runs = {"first": command("triage", first)["run_id"], "second": command("triage", second)["run_id"]}
    command("rollback", "chat", "--reason", "it misbehaves")
    runs["failed"] = command("triage", wrong, code=1)["run_id"]
    sweep = command("sweep", first, "--recipe", "fp8")
    runs |= {"sweep": sweep["run_id"], "converted": sweep["results"][0]["run_id"]}
    (home / "site.yaml").write_text(
        json.dumps(site | {"slots": {"chat": site["slots"]["chat"] | {"policy": {"approval": True}}}}, indent=1)
    )
    runs["waiting"] = command("triage", third)["run_id"]
    with start("serve", "chat", "--port", free_port(), env=env) as server:
        wait_for((home / "serving/chat/served.json").exists)
        server.terminate()
    killed = env | {"FAULT": "if moment == 'verdict begins': os.kill(os.getpid(), 9)"}
    assert run("-P", FAULTY, "triage", second, program=sys.executable, env=killed).returncode == -9
    (home / "runs.json").write_text(json.dumps(runs))


def main(commit, name):
    folder = Path(__file__).with_name(name)
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        release, home, copy = (Path(scratch, each) for each in ("release", "home", "copy"))
        release.mkdir()
        subprocess.run(
            ["tar", "-x", "-C", release], input=subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        )
        env = {"PYTHONPATH": str(release / "src")}
        listed = subprocess.check_output(
            [sys.executable, "-P", Path(__file__).with_name("interface.py")], env=os.environ | env
        )
        write(folder / "interface.json", json.loads(listed), depth=2)
        make_home(home, env | AS_ITS_OWNER | {"DROPGATE_HOME": home})
        neutral = {paths.cache(): "/cache", sys.base_prefix: "/python", release: "/release", ROOT: "/checkout"}
        pack(home, folder / "home.tar.xz", {str(path): instead for path, instead in neutral.items()})
        runs = unpack(folder / "home.tar.xz", copy)
        write(folder / "answers.json", {each: answer(each, copy, runs, env=env) for each in COMMANDS}, depth=1)


def write(path, value, depth):
    """A line for each entry at that depth."""

    def text(inner, left):
        if not (left and isinstance(inner, dict)):
            return json.dumps(inner)
        return "{\n" + ",\n".join(f"{json.dumps(name)}: {text(each, left - 1)}" for name, each in inner.items()) + "\n}"

    path.write_text(text(value, depth) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
