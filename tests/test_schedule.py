"""The order of turns, with no process."""

from dataclasses import replace
from itertools import product

import pytest

from dropgate.findings import Verdict
from dropgate.pipeline.schedule import State, is_far_enough_ahead, is_worth_a_second_boot, next_turn


def turns(state, fails_at=None, verdict=Verdict.FAIL, answers_at=1):
    """The candidate has answered everything after its `answers_at`th evaluate."""
    taken = []
    while turn := next_turn(state):
        taken.append(turn.stage if turn.how_far == "decided" else f"{turn.stage}, {turn.how_far}")
        assert len(taken) < 20
        done = (*state.done, turn.stage)
        state = replace(
            state,
            done=done,
            source_pending=state.source_pending and turn.stage != "reference",
            incumbent_pending=state.incumbent_pending and turn.stage != "baseline",
            answered=done.count("evaluate") >= answers_at,
            traced="drift" in done,
            ended=state.ended or (verdict if turn.stage == fails_at else None),
        )
    return taken


def test_with_cached_baselines_only_the_candidate_is_asked():
    assert turns(State()) == ["probe", "evaluate", "record"]
    assert turns(State(converted=True)) == ["drift", "probe", "evaluate", "record"]


def test_a_candidate_that_has_answered_everything_is_recorded_before_it_gives_up_the_gpus():
    assert turns(State(incumbent_pending=True)) == ["probe", "evaluate", "record", "baseline", "resume", "evaluate"]


def test_one_that_will_be_booted_again_is_recorded_last():
    taken = turns(State(incumbent_pending=True), answers_at=2)
    assert taken == ["probe", "evaluate", "baseline", "resume", "evaluate", "record"]


def test_a_conversions_source_goes_before_the_incumbent():
    taken = turns(State(converted=True, source_pending=True, incumbent_pending=True), answers_at=3)
    assert taken[3:] == ["reference", "resume", "drift", "evaluate", "baseline", "resume", "evaluate", "record"]


def test_a_fail_is_checked_against_a_known_good_model_and_no_other_ending_is():
    waiting = State(incumbent_pending=True)
    assert turns(waiting, "probe") == ["probe", "baseline, trusted"]
    assert turns(waiting, "probe", Verdict.INCONCLUSIVE) == turns(State(), "probe") == ["probe"]


def test_a_failed_conversion_still_has_its_drift_measured():
    taken = turns(State(converted=True, source_pending=True), "probe")
    assert taken == ["drift", "probe", "reference, no items", "drift"]


@pytest.mark.parametrize(("source", "incumbent", "answers_at"), [*product((False, True), (False, True), (1, 2, 3))])
def test_a_pass_has_been_probed_recorded_and_judged_after_every_baseline(source, incumbent, answers_at):
    taken = turns(State(converted=source, source_pending=source, incumbent_pending=incumbent), answers_at=answers_at)
    counts = [taken.count(stage) for stage in ("probe", "record", "reference", "baseline")]
    assert counts == [1, 1, source, incumbent]
    assert [stage for stage in taken if stage in ("evaluate", "reference", "baseline")][-1] == "evaluate"


@pytest.mark.parametrize(("seconds", "left", "worth"), [(400, 1000, True), (200, 1000, False), (400, 50, False)])
def test_a_second_boot_is_risked_only_to_put_off_much_work(seconds, left, worth):
    assert is_worth_a_second_boot(answered=200, left=left, seconds=seconds, boot_s=100) is worth


@pytest.mark.parametrize(
    ("ahead", "wanted", "left", "enough"),
    [(2900, 5000, 8000, False), (3100, 5000, 8000, True), (3100, 5000, 800, False), (1000, 0, 8000, False)],
)
def test_a_lead_weighs_boots_against_items_that_may_be_wasted(ahead, wanted, left, enough):
    assert is_far_enough_ahead(ahead=ahead, compared=2000, wanted=wanted, left=left, items_a_boot=900) is enough
