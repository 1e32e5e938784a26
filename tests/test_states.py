"""The state of runs and versions on real MLflow, through promotions, rollbacks, rejections and edits by hand."""

import re
import time

import pytest

from dropgate import InputError, Verdict
from dropgate.config.site import load_site
from dropgate.outcome.parts import Conclusion, Incumbent
from dropgate.pipeline.approval import approvable, approve
from dropgate.registry.hosts import differences, own_copy
from dropgate.registry.promotion.alias import promote, roll_back
from dropgate.registry.runs.listing import Heartbeat
from dropgate.registry.store import Registry
from dropgate.status.activity import activity, bring_up_to_date
from dropgate.status.deciding import cancel, reject
from tests.support.records import delivered, passed


class Slot:
    def __init__(self, name):
        self.name, self.registry = name, Registry()
        self.client = self.registry.connection.client

    def judged(self, model, **changes):
        held, history = self.registry.models.incumbent(self.name), self.registry.history.of(self.name)
        against = Incumbent(incumbent_version=held and held.version, last_move_s=history.last_move_s)
        return delivered(passed(self.name, model, **changes).having(against))

    def put_in(self, model):
        return approve(self.registry, self.judged(model), None, "ana")

    def says(self, outcome):
        """The state, which the tag, the description and the report must agree on; and the description."""
        tags = self.client.get_run(outcome.run_id).data.tags
        with self.registry.runs.artifact(outcome.run_id, "report.html") as report:
            page = report.read_text()
        assert tags["mlflow.note.content"].startswith(f"**State: {tags['state']}**")
        assert re.findall("State: ([a-z ]+)<", page) == [tags["state"]]
        assert ("is now in production" in page + tags["mlflow.note.content"]) is False
        return tags["state"], tags["mlflow.note.content"]

    def versions(self):
        found = sorted(self.client.search_model_versions(f"name = '{self.name}'"), key=lambda each: int(each.version))
        assert all(each.description.startswith(f"**State: {each.tags['state']}**") for each in found)
        assert all(each.description.count("State:") == 1 for each in found)
        return [each.tags["state"] for each in found]

    @property
    def page(self):
        return self.client.get_registered_model(self.name).description


@pytest.fixture
def slot(request, one_database):
    return Slot(re.sub(r"\W", "", request.node.name)[-40:].strip("_"))


@pytest.mark.slow
def test_runs_and_versions_follow_the_alias(slot):
    first, second = slot.put_in("acme/first"), slot.put_in("acme/second")
    assert [slot.says(first)[0], slot.says(second)[0]] == slot.versions() == ["replaced", "in production"]
    assert "to version 2, by ana" in slot.says(first)[1]
    roll_back(slot.registry, slot.name, "tool calls *time* out")
    assert [slot.says(first)[0], slot.says(second)[0]] == slot.versions() == ["in production", "rolled back"]
    assert "tool calls &#42;time&#42; out" in slot.says(second)[1]
    assert slot.page.startswith("**In production:** [version 1]") and "vllm serve acme/first" in slot.page
    assert re.findall(r"to version (\d)", slot.page) == ["1", "2", "1"]
    assert "| 2 | rolled back | 0.500 |" in slot.page.replace("&emsp;", "")
    third = slot.put_in("acme/third")
    assert (slot.versions(), slot.says(third)[0]) == (["replaced", "rolled back", "in production"], "in production")


@pytest.mark.slow
def test_an_alias_moved_by_hand_shows_at_the_next_look(slot):
    first, second = slot.put_in("acme/first"), slot.put_in("acme/second")
    slot.client.set_registered_model_alias(slot.name, "production", "1")
    slot.client.set_tag(second.run_id, "standing", "edited by hand")
    bring_up_to_date(slot.registry)
    assert [slot.says(first)[0], slot.says(second)[0]] == slot.versions() == ["in production", "rolled back"]
    slot.client.delete_registered_model_alias(slot.name, "production")
    bring_up_to_date(slot.registry)
    assert "in production" not in [*slot.versions(), slot.says(first)[0]]
    assert slot.page.startswith("**Nothing is in production")


@pytest.mark.slow
def test_only_a_pass_that_could_change_production_waits(slot):
    held = slot.put_in("acme/first")
    others = [
        slot.judged("acme/bad", verdict=Verdict.FAIL),
        slot.judged("acme/elsewhere", barred="Another suite."),
        slot.judged("acme/variant", tags={"variant": "x"}),
        slot.judged("acme/first", incumbent_id=held.candidate.id),
    ]
    older, waits = slot.judged("acme/next"), slot.judged("acme/next")
    assert [slot.says(each)[0] for each in (*others, older, waits)] == ["ended"] * 5 + ["waiting"]
    command = f"dropgate promote {waits.run_id}"
    assert command in slot.says(waits)[1] and command in slot.page and "1 waits" in slot.page
    assert [(w.run_id, w.command) for w in activity(slot.registry).waiting if w.slot == slot.name] == [
        (waits.run_id, command)
    ]
    approve(slot.registry, older, None, "ana")
    assert (slot.says(older)[0], slot.says(waits)[0], "Nothing waits" in slot.page) == ("in production", "ended", True)


@pytest.mark.slow
def test_a_rejection_stands_until_a_person_takes_the_candidate_after_all(slot):
    held, waits = slot.put_in("acme/first"), slot.judged("acme/next")
    for run, reason, message in ((waits, " ", "needs a reason"), (held, "no", "dropgate rollback")):
        with pytest.raises(InputError, match=message):
            reject(slot.registry, run.run_id, reason)
    with pytest.raises(InputError, match=r"not running.*dropgate reject"):
        cancel(slot.registry, waits.run_id)
    assert reject(slot.registry, waits.run_id[:12].upper(), "its licence").state == "rejected"
    assert slot.says(waits)[0] == "rejected" and "its licence" in slot.says(waits)[1]
    with pytest.raises(InputError, match=r"closed\. It was rejected by .*its licence"):
        approvable(slot.registry, waits.run_id, None)
    assert not approve(slot.registry, waits, None, "one who looked before it was rejected").promoted

    again = slot.judged("acme/next")
    staged = promote(slot.registry, again)
    assert ([finding.code for finding in staged.findings], slot.versions()) == (["rejected-before"], ["in production"])
    assert approve(slot.registry, again, None, "ana").promoted
    assert (slot.says(waits)[0], slot.says(again)[0]) == ("rejected", "in production")


@pytest.mark.slow
def test_a_run_is_named_by_a_unique_beginning_or_as_the_latest(slot):
    ids = [slot.registry.runs.begin("x", {"slot": slot.name}, time.time() + n / 100) for n in range(17)]
    find, shared = slot.registry.listing.find, next(a[0] for a in ids for b in ids if a != b and a[0] == b[0])
    assert (find(ids[3][:10]), find(" Latest ")) == (ids[3], ids[-1])
    for name, message in ((shared, "begins several"), ("", "not a run id"), ("%", "not a"), ("a' OR '1", "not a")):
        with pytest.raises(InputError, match=message):
            find(name)
    with pytest.raises(InputError, match="no verdict; its state is running"):
        slot.registry.runs.outcome(ids[0])
    for run_id in ids:
        slot.registry.runs.forget(run_id)


@pytest.mark.slow
def test_a_run_whose_host_is_lost_is_shown_silent_and_then_ended(slot):
    outcome = slot.registry.runs.open(passed(slot.name, "acme/lost"))
    slot.registry.runs.heartbeat(outcome.run_id, Heartbeat(at_s=time.time() - 100, stage="boot"))
    bring_up_to_date(slot.registry)
    assert [(run.stage, run.silent) for run in activity(slot.registry).running if run.slot == slot.name] == [
        ("boot", True)
    ]
    slot.registry.runs.heartbeat(outcome.run_id, Heartbeat(at_s=time.time() - 1000))
    bring_up_to_date(slot.registry)
    assert slot.registry.listing.get(outcome.run_id).state == "ended"
    assert slot.says(delivered(outcome.having(Conclusion(next_step=""))))[0] == "waiting"


def test_hosts_are_held_to_what_most_have_whatever_their_folders_and_spelling(tmp_path, monkeypatch):
    def copy(host, text):
        (tmp_path / host).mkdir()
        (tmp_path / host / "site.yaml").write_bytes(text.encode("utf-8-sig"))
        monkeypatch.setenv("DROPGATE_SITE", str(tmp_path / host / "site.yaml"))
        return own_copy(load_site())

    usual = "slots: {chat: {needs: {context: 8k}}, code: {}}\ncalibration: {file: chats.jsonl}"
    spelt = "# Ours\r\nCalibration: {file: chats.jsonl}\r\nslots:\r\n  code:\r\n  chat: {needs: {context: 8000}}\r\n"
    copies = {"odd": copy("odd", usual.replace("8k", "16k")), "one": copy("one", usual), "two": copy("two", spelt)}
    copies["two"] = copies["two"].model_copy(update={"build": "0.0.9 (abc)"})
    site, version = differences(copies, None)
    assert site.message.startswith("The site file of odd differs from the fleet's in slots.chat,")
    assert (version.code, version.message.startswith("two runs dropgate 0.0.9")) == ("version-differs", True)
    (tied,) = differences({name: copies[name] for name in ("odd", "one")}, deployed=copies["one"])
    assert "of odd" in tied.message
