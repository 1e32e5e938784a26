"""Who has the GPU when, and for how many items, in the real flow on the scripted engine."""

import json
from functools import partial

import pytest

from dropgate.pipeline import schedule
from tests.support.world import SLOT, Criteria, Stock, World

pytestmark = pytest.mark.slow
ITEMS, RIGHT = 400, 360


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield Stock(tmp_path_factory.mktemp("stock"), patch)


class Week:
    """An incumbent that was promoted on a tenth of the items."""

    def __init__(self, stock):
        self.world = World(stock)
        self.model, self.spent = self.world.model, self.world.spent
        self.world.write_criteria(Criteria())
        self.set_suite(ITEMS // 10)
        assert self.triage(self.model(right=RIGHT)).promoted
        self.set_suite(ITEMS)

    def set_suite(self, items, verb="Sum"):
        rows = "".join(f"{verb} number {n}?,4\n" for n in range(items))
        (self.world.home / "items.csv").write_text(f"prompt,answer\n{rows}")
        task = {"name": "sums", "file": "items.csv", "floor": 0.5, "margin_points": 3}
        (self.world.home / "suite.yaml").write_text(json.dumps({"tasks": [task]}))

    def triage(self, model, **env):
        work = partial(self.world.stock.flows["triage"], model, SLOT, vllm_args=["--max-num-seqs=8"])
        return self.world.command(work, env=env)[0]


@pytest.fixture
def week(stock):
    return Week(stock)


def reasons(outcome):
    return outcome.verdict, outcome.stage, {finding.code for finding in outcome.findings if finding.ends_run}


def test_a_hopeless_candidate_costs_no_baseline(week):
    under, mute = week.triage(week.model(right=20)), week.triage(week.model(says=""))
    assert (reasons(under), reasons(mute)[:2]) == (("fail", "evaluate", {"below-floor"}), ("fail", "probe"))
    assert week.spent(under).keys() == week.spent(mute).keys() == {"candidate", "candidate boots"}


def test_a_floor_that_nobody_has_reached_is_first_tried_on_the_incumbent_once(week):
    week.set_suite(ITEMS, "Add")
    first, second = (week.triage(week.model(right=20)) for _ in range(2))
    assert reasons(first) == reasons(second) == ("fail", "evaluate", {"below-floor"})
    assert (16 <= week.spent(first)["incumbent"] < ITEMS / 4, week.spent(second)["incumbent boots"]) == (True, 0)


def test_an_engine_that_silences_every_model_is_still_not_held_against_the_candidate(week):
    outcome = week.triage(week.model(right=RIGHT), VLLM_FAKE_SAYS="")
    assert (outcome.verdict, outcome.evidence, "known to be good" in outcome.reason) == ("error", None, True)


def test_a_worse_candidate_costs_the_baseline_that_shows_it_and_its_repeat_nothing(week):
    first = week.triage(worse := week.model(right=240))
    assert reasons(first) == ("fail", "evaluate", {"regression"})
    assert first.tasks[0].items_used - ITEMS // 10 <= week.spent(first)["incumbent"] < ITEMS / 2
    assert week.triage(week.model(right=RIGHT - 40)).verdict == "fail"  # The incumbent may now have answered more.
    again = week.triage(worse)
    assert (again.tasks, again.reused, week.spent(again)) == (first.tasks, True, {})
    assert (first.card_held_s > 0, again.card_held_s) == (True, 0)


@pytest.mark.parametrize(("boots_worth", "boots"), [(1000, 1), (0, 2)])
def test_a_good_candidate_is_booted_again_only_if_much_was_left(week, monkeypatch, boots_worth, boots):
    monkeypatch.setattr(schedule, "BOOTS_WORTH", boots_worth)
    week.set_suite(ITEMS, "Add")
    outcome = week.triage(week.model(right=RIGHT + 5))
    (task,), spent = outcome.tasks, week.spent(outcome)
    assert (outcome.promoted, task.items_used > 200, task.lost, outcome.reused) == (True, True, 0, False)
    assert (spent["candidate boots"], spent["incumbent boots"]) == (boots, 1)
