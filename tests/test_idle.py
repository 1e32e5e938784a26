"""A real worker fills an incumbent's gap while it is idle, and gives way to a triage."""

import json

import pytest

from dropgate.evaluation.cache import ResponseCache
from tests.support.command import wait_for
from tests.support.fleet import Fleet
from tests.support.scripted import on_fake_engine
from tests.support.tiny import Tiny

pytestmark = [pytest.mark.slow, pytest.mark.long]
ITEMS = 1500


def test_an_idle_bench_fills_the_gap_gives_way_and_shares_what_it_found(tmp_path, monkeypatch):
    def triage(name, right, *options, code=0, host="one"):
        if not (tmp_path / name).exists():
            Tiny(tmp_path / name, right).edit("generation_config.json", right=right, item_seconds=0.1 * (name == "b"))
        return fleet.command("triage", tmp_path / name, *options, code=code, host=host)

    def said(words):
        return words in " ".join(worker.output().split())

    with Fleet(tmp_path) as fleet:
        fleet.start()
        fleet.write_site(slot=on_fake_engine(tmp_path) | {"vllm_args": "--max-num-seqs 2"})
        (tmp_path / "items.csv").write_text("prompt,answer\n" + "".join(f"Sum number {n}?,4\n" for n in range(ITEMS)))
        (tmp_path / "suite.yaml").write_text(json.dumps({"tasks": [{"name": "a", "file": "items.csv", "floor": 0.2}]}))
        assert triage("a", 600)["promoted"]
        winner = triage("b", 1100)
        assert winner["passed_early"]
        monkeypatch.setenv("DROPGATE_HOME", str(tmp_path / "one"))
        cache = ResponseCache(winner["evidence"])
        before = len(cache.replies())
        fleet.command("deploy")
        worker = fleet.keep_running("one", "worker")
        wait_for(lambda: len(cache.replies()) > before + 20, 300)
        assert triage("c", 100, "--here", code=1)["verdict"] == "fail"
        assert said("gives way to a run") and len(cache.replies()) < ITEMS
        wait_for(lambda: said("it has now answered all 1,500 items"), 400)
        elsewhere = triage("d", 1101, "--here", "--whole", host="two")
        assert elsewhere["promoted"] and not any("evaluated again" in each["summary"] for each in elsewhere["stages"])
