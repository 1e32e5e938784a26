"""A pass on part of the suite, and the partly answered incumbent that it leaves, in the real flows."""

import json
from functools import partial

import pytest

from dropgate.compare.comparison import compare, read_run
from dropgate.orchestration.orchestrator import load_flow
from dropgate.pipeline import schedule
from dropgate.pipeline.backfill import backfill
from dropgate.pipeline.dry_run import cost_of
from dropgate.reports.markdown import run_description
from dropgate.reports.report import render
from tests.support.command import codes, run_json
from tests.support.jobs import job_for
from tests.support.scripted import on_fake_engine
from tests.support.world import SLOT, Stock, World

pytestmark = pytest.mark.slow
ITEMS, RIGHT = 2000, 1400


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        stock = Stock(tmp_path_factory.mktemp("stock"), patch)
        stock.flows["rehearse"] = load_flow("rehearse").fn
        yield stock


class Team:
    def __init__(self, stock):
        self.world = World(stock)
        self.spent = self.world.spent
        self.describe()

    def describe(self, items=ITEMS, **policy):
        home = self.world.home
        (home / "items.csv").write_text("prompt,answer\n" + "".join(f"Sum number {n}?,4\n" for n in range(items)))
        (home / "suite.yaml").write_text("tasks: [{name: sums, file: items.csv, floor: 20%}]")
        slot = {"suite": "suite.yaml", "policy": policy, "vllm_args": "--max-num-seqs 8"}
        slot |= on_fake_engine(self.world.stock.folder)
        (home / "site.yaml").write_text(json.dumps({"hosts": {"bench": {}}, "slots": {SLOT: slot}}))

    def model(self, right=RIGHT, **settings):
        return self.world.model(right=right, **settings)

    def run(self, flow, *arguments, env=None, **options):
        return self.world.command(partial(self.world.stock.flows[flow], *arguments, **options), env=env)[0]

    def triage(self, model, **options):
        return self.run("triage", model, SLOT, **options)

    def with_a_partial_incumbent(self):
        assert self.triage(self.model(RIGHT - 600)).whole
        winner = self.triage(self.model())
        assert winner.promoted and winner.tasks[0].items_used < ITEMS / 10
        return winner


@pytest.fixture
def team(stock):
    return Team(stock)


def test_an_equal_model_is_promoted_on_part_of_the_suite_and_is_labelled_so(team):
    first = team.triage(team.model())
    equal = team.triage(model := team.model())
    (task,) = equal.tasks
    assert (first.whole, equal.promoted, equal.passed_early, team.spent(equal)["candidate"] < ITEMS / 2) == (True,) * 4
    assert equal.reason.startswith("With 95% confidence, it is less than 1.5 points worse than version 1 over the")
    assert task.score_interval[0] < RIGHT / ITEMS < task.score_interval[1]
    label = f"Partial scores, from {task.items_used} of 2,000 items"
    assert label in render(equal, []) and label in run_description(equal)
    logged = team.world.client.get_run(equal.run_id).data
    assert (logged.tags["scores"], "mean_score" in logged.metrics) == ("partial", False)
    assert f"(partial: {task.items_used} items)" in team.world.client.get_registered_model(SLOT).description
    again = team.triage(model)
    assert (again.verdict, again.reused, team.spent(again)) == ("pass", True, {})
    sides = [read_run(team.world.registry, each.run_id) for each in (first, equal)]
    assert (compare(*sides).verdict, compare(*sides, drop_points=0.5).verdict) == ("pass", "inconclusive")


def test_an_early_pass_that_waits_is_promoted_as_it_is_unless_the_tolerance_has_changed(team):
    team.triage(team.model())
    waits = team.triage(model := team.model(), promote=False)
    assert waits.passed_early and team.triage(model, promote=False).tasks == waits.tasks
    team.describe(drop_points=0.01)
    assert team.run("promote", waits.run_id).verdict == "inconclusive"
    team.describe()
    promoted = team.run("promote", waits.run_id)
    assert (promoted.promoted, promoted.run_id) == (True, waits.run_id)


def test_whole_answers_everything_and_what_it_found_is_not_forgotten(team):
    team.with_a_partial_incumbent()
    whole = team.triage(model := team.model(RIGHT - 400), whole=True)
    assert (whole.verdict, whole.whole, whole.tasks[0].lost, "--whole" in whole.command) == ("fail", True, 400, True)
    assert (team.spent(whole)["candidate boots"], team.spent(whole)["incumbent boots"]) == (1, 1)
    assert team.triage(model).tasks == whole.tasks


def test_whole_is_no_second_chance(team):
    team.triage(team.model())
    team.describe(drop_points=0.2)
    first = team.triage(model := team.model(RIGHT - 1))
    again = team.triage(model, whole=True)
    assert (first.verdict, first.whole, again.verdict) == ("inconclusive", True, "inconclusive")
    assert (
        first.overall.interval
        == again.overall.interval
        != team.triage(team.model(RIGHT - 1), whole=True).overall.interval
    )


def test_a_partial_incumbent_is_asked_further_only_when_that_is_needed(team, monkeypatch):
    known = team.with_a_partial_incumbent().tasks[0].items_used
    broken = team.triage(team.model(450))
    assert (broken.verdict, team.spent(broken)["incumbent boots"]) == ("fail", 0)
    monkeypatch.setattr(schedule, "is_far_enough_ahead", lambda ahead, **_: ahead >= 100)
    equal = team.triage(team.model())
    used, spent = equal.tasks[0].items_used, team.spent(equal)
    assert (equal.promoted, equal.tasks[0].lost, spent["incumbent boots"] >= 1) == (True, 0, True)
    assert used - 2 * known < spent["incumbent"] < used + 200 < ITEMS / 2


def test_an_incumbent_whose_later_answers_are_broken_lets_nothing_pass(team):
    team.with_a_partial_incumbent()
    outcome = team.triage(team.model(RIGHT - 60), env={"FAKE_HARM": f"{RIGHT}:500"})
    assert (outcome.promoted, outcome.verdict) == (False, "inconclusive")
    assert codes(outcome.findings, "hold") == {"baseline-implausible"}


def test_a_floor_raised_above_a_partial_incumbent_casts_no_doubt_on_it(team):
    team.with_a_partial_incumbent()
    (team.world.home / "suite.yaml").write_text("tasks: [{name: sums, file: items.csv, floor: 90%}]")
    outcome = team.triage(team.model())
    assert (outcome.verdict, codes(outcome.findings, "block")) == ("fail", {"below-floor"})


def test_a_small_suite_fills_a_slot_and_takes_a_better_model_but_no_unproven_one(team):
    team.describe(items=120)
    assert team.triage(team.model(60)).promoted
    equal = team.triage(model := team.model(60))
    assert (equal.verdict, "policy.drop_points" in equal.next_step) == ("inconclusive", True)
    cost = team.world.command(lambda: cost_of(job_for(model, slot=SLOT)))[0]
    assert (cost.tolerance, cost.flips, codes(cost.findings, "warn")) == (1.5, 0, {"cannot-see-drop"})
    rehearsed = team.run("rehearse", SLOT, vllm_args=["--seed=3"])
    assert (rehearsed.verdict, rehearsed.tasks[0].items_used, rehearsed.overall.tolerance > 1.5) == ("pass", 120, True)
    team.describe(items=120, drop_points=cost.provable_tolerance)
    assert team.triage(model).promoted
    team.describe(items=120)
    assert team.triage(team.model(90)).promoted


def test_a_rehearsal_asks_a_partial_incumbent_on_its_old_stack(team, monkeypatch):
    team.with_a_partial_incumbent()
    monkeypatch.setattr(schedule, "is_far_enough_ahead", lambda ahead, **_: ahead >= 100)
    rehearsed = team.run("rehearse", SLOT, vllm_args=["--seed=3"])
    spent = team.spent(rehearsed)
    assert (rehearsed.verdict, rehearsed.passed_early) == ("pass", True)
    assert 100 < spent["incumbent"] < spent["incumbent"] + spent["candidate"] < ITEMS
    assert team.run("promote", rehearsed.run_id).promoted


def test_after_a_backfill_no_triage_boots_the_incumbent(team):
    team.with_a_partial_incumbent()
    said = [team.world.command(partial(backfill, SLOT))[0] for _ in range(2)]
    assert said == ["it has now answered all 2,000 items", "that has been done"]
    team.describe(items=ITEMS + 50)
    assert team.world.command(partial(backfill, SLOT))[0] == "it has now answered all 2,050 items"
    whole = team.triage(team.model(), whole=True)
    assert (whole.promoted, team.spent(whole)["incumbent boots"]) == (True, 0)


def test_init_and_doctor_say_what_a_suite_can_prove(home):
    (said,) = run_json("init", code=0)["findings"]
    assert "The 13,972 items of standard can prove 1.5 when 25% of them flip" in said["message"]
    (home / "site.yaml").write_text("slots: {a: {}, b: {policy: {drop_points: 20}}}")
    (said,) = (each for each in run_json("doctor", code=0)["findings"] if each["code"] == "cannot-see-drop")
    assert said["message"].startswith("Slot a: smoke has 144 items, too few") and "drop_points to 15" in said["fix"]
