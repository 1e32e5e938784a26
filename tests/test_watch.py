"""The real hub client against a local server, and real MLflow."""

import shutil

import pytest

from dropgate import Verdict
from dropgate.config.site import Watch
from dropgate.fleet.watch import poll
from dropgate.registry.store import Registry
from tests.support.command import run_json
from tests.support.fleet import webhook
from tests.support.records import delivered, passed
from tests.support.tiny import Tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_database")]


@pytest.fixture
def watcher(hub, tmp_path):
    class Watcher:
        verdict, started = Verdict.FAIL, []

        def start(self, parameters, key):
            self.started.append(parameters)
            delivered(passed(parameters["slot"], parameters["model"], verdict=self.verdict, tags=parameters["tags"]))
            return True

        def __call__(self):
            seen = poll(Registry(), Watch(models="acme/*-Chat*", skip=("*gguf",)), tmp_path.name, self.start)
            return {each.model.partition("@")[0]: each.state for each in seen}

    for number in range(3):
        hub.publish(f"acme/old{number}-chat", Tiny(tmp_path / f"old{number}", seed=10 + number).folder)
    watcher = Watcher()
    assert watcher() == {"acme/*-Chat*": "started"}
    return watcher


def test_each_new_checkpoint_is_triaged_once_and_waits_by_default(watcher, hub, tiny, tmp_path):
    for name in ("acme/new-chat", "acme/new-chat-gguf", "acme/new-base", "other/new-chat"):
        commit = hub.publish(name, tiny.folder)
    assert (watcher(), watcher()) == ({"acme/new-chat": "triaged"}, {})
    assert [(each["model"], each["wait"]) for each in watcher.started] == [(f"acme/new-chat@{commit}", True)]
    hub.publish("acme/mirror-chat", tiny.folder)
    assert (watcher(), len(watcher.started)) == ({"acme/mirror-chat": "triaged"}, 1)


def test_a_readme_is_not_news_and_a_template_is(watcher, hub, tmp_path):
    for name, state in (("README.md", "unchanged"), ("chat_template.jinja", "triaged")):
        folder = shutil.copytree(tmp_path / "old2", tmp_path / name)
        (folder / name).write_text("changed")
        hub.publish("acme/old2-chat", folder)
        assert watcher() == {"acme/old2-chat": state}


def test_an_upload_in_progress_is_left_until_it_is_whole(watcher, hub, tiny, tmp_path):
    tiny.shard()
    half = shutil.copytree(tiny.folder, tmp_path / "half", ignore=shutil.ignore_patterns("two.*"))
    states = []
    for folder, age_s in ((half, 5), (half, 3600), (tiny.folder, 3600)):
        hub.publish("acme/big-chat", folder, age_s)
        states.append(watcher()["acme/big-chat"])
    assert (states, len(watcher.started)) == (["uploading", "incomplete", "triaged"], 1)


def test_a_rate_limit_a_gate_and_our_own_errors_lose_no_drop(watcher, hub, tiny, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The hub's client backs off before it gives up.
    hub.publish("acme/gated-chat", tiny.folder)
    hub.locked, hub.statuses, watcher.verdict = {"acme/gated-chat"}, [429] * 99, Verdict.ERROR
    assert watcher() == {"acme/*-Chat*": "postponed"}
    hub.statuses = [429]
    assert watcher() == {"acme/gated-chat": "unreadable"}
    hub.locked = set()
    assert [watcher().get("acme/gated-chat") for _ in range(4)] == ["queued", "queued", "triaged", None]
    assert len(watcher.started) == 3


def test_on_one_machine_the_command_triages_and_tells_a_webhook_though_a_block_is_missing(
    hub, tiny, site, home, monkeypatch
):
    monkeypatch.setenv("DROPGATE_HOME", str(home))
    with webhook() as (address, told):
        monkeypatch.setenv("DROPGATE_WEBHOOK", f"{address}/hook")
        site("watches: [acme]\nnotify: {webhook: $DROPGATE_WEBHOOK, blocks: slack-webhook/absent}")
        run_json("watch", code=0)
        tiny.edit("tokenizer_config.json", chat_template="{{ raise_exception('<!channel> @here') }}")
        hub.publish("acme/broken-chat", tiny.folder)
        (seen,) = run_json("watch", code=0)["results"]
    ((path, message),) = told
    assert (path, message["verdict"], message["run_id"], seen["state"]) == ("/hook", "fail", seen["run_id"], "triaged")
    assert "channel" in message["text"] and "<!channel>" not in message["text"] and "@here" not in message["text"]
