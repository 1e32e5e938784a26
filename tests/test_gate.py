import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from dropgate.gate.explain import blind_spots, explain, slid_below_best
from dropgate.gate.paired import Z, interval, p_value_of_drop
from dropgate.gate.record import Recorded
from dropgate.gate.task import Rule, Score, TaskResult, judge_task
from tests.support.command import codes
from tests.support.simulation import RIGHT, WRONG, pairs, play


def judge(both, lost, gained, neither, strictness="default", **rule):
    counts = [((1, 1), both), ((0, 1), lost), ((1, 0), gained), ((0, 0), neither)]
    pairs = [pair for pair, count in counts for _ in range(count)]
    rule = Rule(name="t", items=len(pairs), **{"margin": 2} | rule)
    return judge_task(rule, [Score(ours) for ours, _ in pairs], [Score(theirs) for _, theirs in pairs], strictness)


@pytest.mark.parametrize(
    ("table", "options", "verdict"),
    [
        ((900, 100, 100, 219), {}, "pass"),
        ((900, 110, 90, 219), {}, "pass"),
        ((900, 110, 90, 219), {"strictness": "strict"}, "inconclusive"),
        ((900, 133, 67, 219), {}, "fail"),
        ((600, 215, 185, 319), {}, "inconclusive"),
        ((10, 0, 0, 0), {}, "inconclusive"),
        ((8, 2, 0, 0), {}, "inconclusive"),
        ((100, 0, 0, 0), {}, "pass"),
        ((980, 20, 0, 0), {}, "pass"),
        ((979, 21, 0, 0), {}, "fail"),
        ((500, 0, 0, 500), {"floor": 0.5}, "pass"),
        ((499, 0, 0, 501), {"floor": 0.5}, "fail"),
    ],
)
def test_the_gates_table(table, options, verdict):
    assert judge(*table, **options).verdict == verdict


def test_the_tasks_share_the_five_percent():
    worse, same = pairs(1319, 119, 92), pairs(1319, 50, 50)
    assert [play(tasks)[0] for tasks in ([worse], [worse, same], [pairs(1319, 130, 81), *[same] * 9])] == [
        "fail",
        "inconclusive",
        "fail",
    ]


@pytest.mark.parametrize(
    ("tasks", "verdict"),
    [
        ([pairs(1000, 59, 41)] * 10, "inconclusive"),
        ([pairs(1000, 18, 0)] * 10, "inconclusive"),
        ([pairs(111, 2, 0)] * 10, "inconclusive"),
        ([pairs(1000, 50, 50)] * 10, "pass"),
        ([pairs(1000, 59, 41), *[pairs(1000, 50, 50)] * 9], "pass"),
        ([pairs(1000, 59, 41), pairs(1000, 41, 59)] * 5, "pass"),
        ([pairs(20_000, 1000, 1000), *[pairs(1000, 59, 41)] * 5], "inconclusive"),
    ],
)
def test_small_losses_that_add_up_keep_a_run_from_passing(tasks, verdict):
    assert play(tasks)[0] == play(tasks, stop_on="either")[0] == verdict


UNREAD, BLANK = Score(0, unparsed=1, in_doubt=1), Score(0, unparsed=1)


@pytest.mark.parametrize(
    ("candidate", "baseline", "verdict"),
    [
        ([UNREAD] * 100 + [RIGHT] * 900, [RIGHT] * 1000, "inconclusive"),
        ([UNREAD] * 1000, [RIGHT] * 1000, "inconclusive"),
        ([RIGHT] * 1000, [UNREAD] * 300 + [RIGHT] * 700, "pass"),
        ([RIGHT] * 900 + [WRONG] * 100, [UNREAD] * 100 + [RIGHT] * 900, "inconclusive"),
        ([RIGHT] * 1000, [UNREAD] * 20 + [RIGHT] * 980, "pass"),
        ([UNREAD] * 100 + [RIGHT] * 900, [UNREAD] * 100 + [RIGHT] * 900, "pass"),
        ([UNREAD] * 100 + [WRONG] * 100 + [RIGHT] * 800, [RIGHT] * 1000, "fail"),
        ([UNREAD] * 19 + [WRONG] * 3 + [RIGHT] * 978, [RIGHT] * 1000, "inconclusive"),
        ([BLANK] * 100 + [RIGHT] * 900, [RIGHT] * 1000, "fail"),
    ],
)
def test_sides_that_differ_in_unparsed_replies_are_inconclusive_unless_no_reading_would_change_the_verdict(
    candidate, baseline, verdict
):
    rule = {"extracts": True, "floor": 0.5}
    assert {play([(candidate, baseline)], 0, stop_on, rule)[0] for stop_on in ("nothing", "fail", "either")} == {
        verdict
    }


def test_a_verdict_says_what_drop_it_could_have_seen_and_a_blind_suite_is_warned_of():
    large, small, tiny = judge(900, 105, 105, 209), judge(100, 12, 12, 26, margin=6), judge(10, 0, 0, 0)
    assert [round(each.detectable_drop) for each in (large, small)] == [4, 12] and tiny.detectable_drop > 50
    assert not list(blind_spots([large, small], "default"))
    (finding,) = blind_spots([Rule(name="t", items=150, margin=2)], "default")
    assert "t could miss a drop of 11.3 points (it should detect 4)" in finding.message


def test_an_empty_slot_has_only_the_floors():
    rule = Rule(name="t", items=2, margin=2, floor=0.5)
    assert judge_task(rule, [Score(1), Score(0)], None).verdict == "pass"
    assert judge_task(rule, [Score(0), Score(0)], None).verdict == "fail"


def test_an_inconclusive_task_says_what_would_settle_it():
    (finding,) = explain([judge(10, 0, 0, 0)], "default")
    assert (finding.severity, "items would settle it" in finding.fix) == ("hold", True)


def test_a_task_that_does_not_block_only_warns():
    assert codes(explain([judge(500, 500, 0, 0, blocking=False)], "default"), "warn") == {"regression"}


def test_the_better_policy_wants_a_significant_gain():
    assert codes(explain([judge(900, 100, 105, 214)], "better")) == {"no-gain"}
    assert not codes(explain([judge(900, 70, 130, 219)], "better"))


def test_a_chain_of_promotions_that_slid_past_the_margin_is_warned_of():
    result = judge(980, 15, 0, 5)
    assert not list(
        slid_below_best([result], {1: {result.identity: Recorded(0.995)}, 2: {"another/task": Recorded(1)}})
    )
    result = judge(960, 15, 0, 25)
    (finding,) = slid_below_best(
        [result], {1: {result.identity: Recorded(0.99)}, 2: {result.identity: Recorded(0.975)}}
    )
    assert "3.0 points worse than the slot's best, version 1" in finding.message
    assert not list(slid_below_best([result], {1: {result.identity: Recorded(0.99, items=100)}}))
    assert list(slid_below_best([judge(880, 15, 0, 105)], {1: {result.identity: Recorded(0.99, items=100)}}))


def test_replies_cut_while_reasoning_outrank_a_fail():
    rule = Rule(name="t", items=100, margin=2, floor=0.9)
    assert judge_task(rule, [Score(0, cut_thinking=1)] * 6 + [Score(0)] * 94, None).verdict == "inconclusive"
    assert judge_task(rule, [Score(0, cut_thinking=1)] * 5 + [Score(0)] * 95, None).verdict == "fail"


@pytest.mark.parametrize(("factor", "verdict"), [(0.8, "pass"), (1.02, "pass"), (1.2, "fail")])
def test_likelihood_is_weighted_by_bytes_and_compared_relatively(factor, verdict):
    rule = Rule(name="t", items=60, margin=5, relative=True, higher_is_better=False)
    baseline = [Score(1.0, 300), Score(2.0, 100)] * 30
    result = judge_task(rule, [Score(score.value * factor, score.weight) for score in baseline], baseline)
    assert (result.verdict, result.baseline_score) == (verdict, 1.25)
    assert result.difference == pytest.approx(100 * (1 - factor))
    assert result.recovery_percent == pytest.approx(100 / factor)
    assert TaskResult.model_validate_json(result.model_dump_json()) == result


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 300), st.integers(0, 300), st.integers(1, 300))
def test_the_exact_test_is_scipys_and_the_interval_holds_the_difference(lost, gained, same):
    differences = np.array([-1.0] * lost + [1.0] * gained + [0.0] * same)
    expected = stats.binomtest(lost, lost + gained, alternative="greater").pvalue if lost + gained else 1
    assert p_value_of_drop(differences) == pytest.approx(expected)
    low, high = interval(differences)
    assert -1 <= low < differences.mean() < high <= 1


@pytest.mark.parametrize(("count", "tolerance"), [(10, 1e-9), (60, 0.02), (1100, 0.03)])
def test_the_sign_flip_test_is_scipys(count, tolerance):
    differences = np.random.default_rng(1).normal(-0.3 / count**0.5, 0.3, count)
    expected = stats.permutation_test(
        (differences,), np.mean, permutation_type="samples", alternative="less", rng=0, n_resamples=2000
    )
    assert p_value_of_drop(differences) == pytest.approx(expected.pvalue, abs=tolerance)


def test_with_no_flips_the_bound_is_wilsons():
    assert interval(np.zeros(10)) == pytest.approx((-(Z**2) / (10 + Z**2), Z**2 / (10 + Z**2)))


@pytest.mark.parametrize(("items", "lost", "gained"), [(48, 0.2, 0.05), (150, 0.04, 0.0), (1319, 0.1, 0.06)])
def test_the_bound_covers_the_true_drop(items, lost, gained):
    draws = np.random.default_rng(0).choice([-1.0, 1.0, 0.0], (1000, items), p=[lost, gained, 1 - lost - gained])
    assert np.mean([interval(draw)[0] <= gained - lost for draw in draws]) > 0.93
