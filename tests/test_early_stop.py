import csv
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dropgate.gate.order import task_order
from dropgate.gate.suite import Gate
from dropgate.gate.task import UNASKED, Rule, Score, judge_task
from tests.support.command import SHARED
from tests.support.simulation import NO_MARGIN, RIGHT, WRONG, drawn, pairs, play


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tasks", "options", "whole"),
    [
        pytest.param([pairs(1319, 118, 92)], {}, "pass", id="just inside the margin"),
        pytest.param([pairs(1319, 119, 92)], {}, "fail", id="just past the margin"),
        pytest.param([pairs(400, 72, 53)], {}, "inconclusive", id="past the margin, just short of significant"),
        pytest.param([pairs(400, 8, 0)] * 4, {}, "inconclusive", id="four tasks on the margin", marks=pytest.mark.long),
        pytest.param([pairs(600, 3, 0)] * 4, {}, "pass", id="losses that just do not add up", marks=pytest.mark.long),
        pytest.param([pairs(600, 4, 0)] * 4, {}, "inconclusive", id="losses that just add up", marks=pytest.mark.long),
        pytest.param([(pairs(300, 0, 0, 150)[0], None)] * 4, {"rule": {"floor": 0.5}}, "pass", id="four on the floor"),
        pytest.param([(pairs(300, 0, 0, 149)[0], None)], {"rule": {"floor": 0.5}}, "fail", id="just under the floor"),
        pytest.param([pairs(1319, 106, 103)], {"strictness": "strict"}, "inconclusive", id="bound just too wide"),
    ],
)
def test_an_early_stop_is_wrong_at_most_5_percent_of_the_time(tasks, options, whole):
    assert play(tasks, **options)[0] == whole
    verdicts = [play(tasks, seed, "either", **options)[0] for seed in range(200)]
    assert 1 - verdicts.count(whole) / len(verdicts) <= 0.05


@pytest.mark.parametrize("rule", [{}, NO_MARGIN])
def test_a_ten_point_drop_is_found_in_121_items(rule):
    runs = [play([pairs(1319, 171, 40)], seed, "either", rule) for seed in range(301)]
    assert {verdict for verdict, _ in runs} == {"fail"}
    assert statistics.median(used for _, used in runs) <= 121


def test_and_as_soon_in_a_large_task():
    assert statistics.median(play([pairs(12032, 1564, 361)], seed, "fail")[1] for seed in range(21)) <= 12032 / 60


SCORES = st.sampled_from([RIGHT, WRONG, WRONG, Score(0.0, unparsed=1, in_doubt=1), Score(0.0, cut_thinking=1)])


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    st.lists(st.tuples(SCORES, SCORES, st.integers(1, 40)), min_size=1, max_size=4),
    *(st.integers(0, 9), st.booleans(), st.booleans(), st.integers(0, 80)),
)
def test_a_baseline_that_answers_later_changes_no_verdict(kinds, seed, may_cut, given, answered):
    ours, theirs = ([kind[side] for kind in kinds for _ in range(kind[2])] for side in (0, 1))
    rules = [Rule(name="t", items=len(ours), margin=20, margin_given=given, floor=0.5)]

    def gate(baseline, **options):
        made = Gate(rules, {"t": baseline}, seed=seed, stop_on="either", may_cut=may_cut, **options)
        for index, score in enumerate(ours):
            made.add("t", index, score)
        return made

    start = task_order(rules[0], seed)[:answered]
    part = [score if index in start else UNASKED for index, score in enumerate(theirs)]
    first, alone, later = gate(theirs), gate(part), gate(part, asking="incumbent")
    assert not alone.failed or first.failed
    assert alone.failed or alone.lacking == ({"incumbent": answered} if answered < first.items_counted else {})
    assert later.items_counted == min(answered, first.items_counted)
    for index, score in enumerate(theirs):
        later.add_theirs("incumbent", "t", index, score)
    assert later.results() == first.results()


def test_a_conversion_that_beats_the_incumbent_still_fails_against_its_source():
    candidate, source = pairs(1319, 300, 20)
    gate = Gate([Rule(name="t", items=1319, margin=2)], {"t": [WRONG] * 1319}, source={"t": source}, stop_on="either")
    for name, index in gate.order:
        gate.add(name, index, candidate[index])
    assert (gate.results()[0].difference > 0, gate.results(against_source=True)[0].verdict) == (True, "fail")
    assert len(gate.counted) < 200


def test_a_broken_model_costs_a_few_dozen_items():
    assert play([pairs(1319, 1000, 0, right=0)], stop_on="fail")[1] < 24


def test_a_gain_that_the_policy_wants_is_tested_on_the_whole():
    better = [pairs(1319, 40, 300)]
    assert play(better, stop_on="fail") == play(better, stop_on="either", strictness="better") == ("pass", 1319)
    verdict, used = play(better, stop_on="either")
    assert (verdict, used < 300) == ("pass", True)


def test_a_model_cut_off_while_reasoning_is_not_failed_early():
    cut = [([Score(0.0, cut_thinking=1)] * 60 + [WRONG] * 340, [RIGHT] * 400)]
    assert {play(cut, seed, "fail", may_cut=True)[0] for seed in range(20)} == {"inconclusive"}


def test_answers_that_come_first_do_not_count_first():
    """Wrong answers are often the short ones."""
    candidate, baseline = pairs(1319, 105, 105)
    gate = Gate([Rule(name="t", items=1319, margin=2)], {"t": baseline}, stop_on="fail")
    for index in sorted(range(1319), key=lambda index: candidate[index].value):
        gate.add("t", index, candidate[index])
    assert (gate.results()[0].verdict, len(gate.counted)) == ("pass", 1319)


@pytest.mark.slow
def test_an_equal_model_fails_a_suite_at_most_5_percent_of_the_time_early_stops_included():
    rng = np.random.default_rng(0)
    suites = ([drawn(rng, 400, 0.25) for _ in range(5)] for _ in range(400))
    assert [play(tasks, seed, "fail")[0] for seed, tasks in enumerate(suites)].count("fail") <= 20


@pytest.mark.slow
@pytest.mark.parametrize(("items", "margin", "flips"), [(1319, 2, 0.16), (150, 6, 0.25), (541, 4, 0.04)])
def test_the_drop_that_a_task_could_see_passes_at_most_about_one_time_in_20(items, margin, flips):
    rng, rule = np.random.default_rng(0), Rule(name="t", items=items, margin=margin)
    drop = judge_task(rule, *pairs(items, *[round(items * flips / 2)] * 2)).detectable_drop
    passed = [judge_task(rule, *drawn(rng, items, max(flips, drop / 100), drop)).verdict == "pass" for _ in range(1000)]
    assert 0.01 <= np.mean(passed) <= 0.07


@pytest.mark.skipif(not (SHARED / "gsm8k").exists(), reason="the real pairs in ../shared/gsm8k are absent")
@pytest.mark.parametrize(
    ("baseline", "candidate", "verdict"),
    [
        ("175b_verification", "6b_finetuning", "fail"),
        ("6b_verification", "175b_finetuning", "fail"),
        ("175b_finetuning", "6b_verification", "pass"),
        ("6b_finetuning", "6b_finetuning", "pass"),
    ],
)
def test_real_gsm8k_pairs(baseline, candidate, verdict):
    rows = list(csv.DictReader((SHARED / "gsm8k/correct.csv").read_text().splitlines()))
    task = [[[Score(float(row[system])) for row in rows] for system in (candidate, baseline)]]
    assert play(task) == (verdict, 1319)
    early = [play(task, seed, "either") for seed in range(20)]
    assert [found for found, _ in early].count(verdict) >= 19
    assert statistics.median(used for _, used in early) < 1319
