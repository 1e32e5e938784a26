"""Real MLflow, on SQLite."""

import pytest

from dropgate import InputError, Verdict
from dropgate.findings import block
from dropgate.outcome.run import Outcome
from dropgate.registry.outbox import Envelope, deliver_abandoned
from dropgate.registry.promotion.alias import promote
from dropgate.registry.store import Registry
from dropgate.reports.markdown import run_description
from tests.support.records import delivered, passed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_database")]


def promoted(registry, outcome):
    return outcome.having(*promote(registry, outcome).parts)


def test_a_version_records_the_exact_candidate_and_is_made_once():
    registry, first = Registry(), delivered(passed("once", "a/one"))
    assert promoted(registry, first).promoted
    assert registry.models.candidate(registry.models.incumbent("once")) == first.candidate
    assert registry.runs.outcome(first.run_id) == first
    assert not promoted(registry, delivered(passed("once", "a/one", incumbent_version=1))).promoted
    assert promoted(registry, delivered(passed("once", "a/two", incumbent_version=1))).version == 2
    assert promoted(registry, delivered(passed("once", "a/one", incumbent_version=2))).version == 1
    assert registry.models.incumbent("once").model == "a/one"
    assert registry.models.scores("once") == {version: {first.tasks[0].identity: (0.5, None)} for version in (1, 2)}


def test_a_pass_against_a_replaced_incumbent_moves_nothing():
    registry = Registry()
    slower = delivered(passed("race", "a/slower"))
    promote(registry, delivered(passed("race", "a/faster")))
    assert promote(registry, slower).findings[0].code == "incumbent-changed"
    assert registry.models.incumbent("race").model == "a/faster"


@pytest.mark.parametrize("flaw", ["fail", "inconclusive", "error", "partial", "undelivered"])
def test_nothing_but_a_whole_recorded_pass_is_promoted(flaw):
    outcome = delivered(passed("strict", "a/one"))
    changes = {"partial": {"tasks": (outcome.tasks[0].model_copy(update={"items_used": 8}),)}}
    changes["undelivered"] = {"run_id": None}
    with pytest.raises(ValueError, match="only a recorded pass"):
        promote(Registry(), outcome.model_copy(update=changes.get(flaw) or {"verdict": Verdict(flaw)}))
    assert Registry().models.incumbent("strict") is None


def test_an_abandoned_run_is_delivered_once_and_a_live_one_is_left():
    registry, live, abandoned = Registry(), Envelope.new(), Envelope.new()
    live.keep(passed("outbox", "a/live"))
    abandoned.keep(passed("outbox", "a/abandoned"))
    abandoned.release()
    for _ in range(2):
        deliver_abandoned(registry)
    assert [run.model for run in registry.runs.recent(10, slot="outbox")] == ["a/abandoned"]
    live.discard()


def test_neither_a_torn_record_nor_a_lost_run_holds_up_the_outbox():
    torn, orphan = Envelope.new(), Envelope.new()
    (torn.folder / ".outcome.json").write_text("{")
    orphan.keep(passed("orphan", "a/orphan", run_id="0" * 32))
    torn.release(), orphan.release()
    deliver_abandoned(Registry())
    assert [run.model for run in Registry().runs.recent(10, slot="orphan")] == ["a/orphan"]
    assert torn.folder.exists()
    torn.discard()


def test_a_strangers_text_stays_text_in_the_description():
    outcome = passed("s", "a/b", findings=(block("x", "![x](http://e.example) <b>"),)).concluded(Verdict.FAIL)
    assert "&#33;&#91;x&#93;(http&#58;//e.example) &#60;b&#62;" in run_description(outcome)


def test_a_record_from_a_newer_dropgate_is_refused_clearly():
    with pytest.raises(InputError, match="Upgrade dropgate"):
        Outcome.from_json('{"format": 2}')
