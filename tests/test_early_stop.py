import csv
import math
import statistics
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dropgate.evaluation.suite import find_suite, load_suite
from dropgate.gate.expectation import Earlier
from dropgate.gate.forecast import SURELY_SIGNIFICANT
from dropgate.gate.paired import ALPHA, Z, interval, p_value_of_drop
from dropgate.gate.suite import Gate
from dropgate.gate.task import UNASKED, Rule, Score, judge_task
from tests.support.command import SHARED
from tests.support.simulation import RIGHT, WRONG, drawn, pairs, play, with_earlier_runs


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


@pytest.mark.slow
@pytest.mark.parametrize("misleading", [False, True])
def test_nor_is_it_wrong_more_often_with_earlier_runs_even_if_they_mislead(misleading):
    task, earlier = with_earlier_runs(np.random.default_rng(0), lost=118, gained=92)
    if misleading:
        earlier = {("0", False): Earlier.of([[1 - score.value for score in task[0]]] * 8)}
    assert [play([task], seed, "fail", earlier=earlier)[0] for seed in range(200)].count("pass") >= 190


def test_a_ten_point_drop_is_found_sooner_the_more_is_known():
    def median(earlier):
        runs = [play([task], seed, "fail", earlier=earlier) for seed in range(201)]
        assert {verdict for verdict, _ in runs} == {"fail"}
        return statistics.median(used for _, used in runs)

    task, earlier = with_earlier_runs(np.random.default_rng(0))
    both, baseline, nothing = map(median, (earlier, None, {("0", False): None}))
    assert both <= 120 and both < baseline < nothing


def test_and_as_soon_in_a_large_task():
    assert statistics.median(play([pairs(12032, 1564, 361)], seed, "fail")[1] for seed in range(21)) <= 12032 / 60


SCORES = st.sampled_from([RIGHT, WRONG, WRONG, Score(0.0, unparsed=1, in_doubt=1), Score(0.0, cut_thinking=1)])


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    st.lists(st.tuples(SCORES, SCORES, st.integers(1, 40)), min_size=1, max_size=4), st.integers(0, 9), st.booleans()
)
def test_a_baseline_that_answers_later_changes_no_verdict(kinds, seed, may_cut):
    ours, theirs = ([kind[side] for kind in kinds for _ in range(kind[2])] for side in (0, 1))
    rules = [Rule(name="t", items=len(ours), margin=5, floor=0.5)]

    def gate(baseline, **options):
        made = Gate(
            rules, baseline, seed=seed, stop_on="fail", may_cut=may_cut, earlier={("t", False): None}, **options
        )
        for index, score in enumerate(ours):
            made.add("t", index, score)
        return made

    first, alone, later = gate({"t": theirs}), gate({}, awaited=[("t", False)]), gate({"t": [UNASKED] * len(ours)})
    assert not alone.failed or (first.failed and first.items_counted <= alone.items_counted)
    assert (alone.results()[0].verdict == "fail", later.items_counted) == (alone.failed, 0)
    for index, score in enumerate(theirs):
        later.add_theirs(("t", False), index, score)
    assert later.results() == first.results()


def test_a_conversion_that_beats_the_incumbent_still_fails_against_its_source():
    candidate, source = pairs(1319, 300, 20)
    gate = Gate([Rule(name="t", items=1319, margin=2)], {"t": [WRONG] * 1319}, source={"t": source}, stop_on="either")
    for name, index in gate.order:
        gate.add(name, index, candidate[index])
    assert (gate.results()[0].verdict, gate.results(against_source=True)[0].verdict) == ("pass", "fail")
    assert len(gate.counted) < 200


def test_a_broken_model_costs_a_few_dozen_items():
    assert play([pairs(1319, 1000, 0, right=0)], stop_on="fail")[1] < 24


def test_a_run_that_may_promote_never_stops_on_a_pass():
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


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.tuples(st.sampled_from([-1, -1, 1, 0, -0.5, 0.125]), st.integers(1, 150)), min_size=1, max_size=3))
def test_the_bounds_that_forecasts_rest_on_hold(runs):
    differences = np.array([value for value, count in runs for _ in range(count)], dtype=float)
    net_loss, root = -differences.sum(), math.sqrt((differences**2).sum())
    assert -interval(differences)[0] <= (net_loss + Z * root + Z**2) / len(differences) + 1e-9
    assert net_loss <= SURELY_SIGNIFICANT * root or p_value_of_drop(differences) < ALPHA


ITEMS_AND_FLIPS = {
    **dict.fromkeys(("smoke_retrieval", "smoke_instructions", "smoke_arithmetic"), (48, 0.3)),
    **{"gsm8k": (1319, 0.16), "ifeval": (541, 0.16), "mmlu_pro": (12032, 0.16), "code_humaneval": (164, 0.16)},
    **{"long_retrieval": (80, 0.16), "tool_calling": (200, 0.16), "aime24": (30, None), "aime25": (30, None)},
    **{"tool_chains": (200, 0.16), "image_reading": (120, 0.16)},
}


def equal_models(rng, task):
    if task.margin_percent:  # Each passage's likelihood differs by about a tenth between two models.
        return [[Score(value, 110) for value in rng.normal(1.1, 0.08, 32)] for _ in range(2)]
    items, flips = ITEMS_AND_FLIPS[task.name]
    items = task.items or items
    if flips is None:  # Each model has its own chance at each problem, around the problem's.
        ease = rng.beta(0.6, 0.4, items)
        chances = [np.clip(ease + rng.normal(0, 0.1, items), 0, 1) for _ in range(2)]
        return [[Score(value) for value in rng.binomial(task.repeats, chance) / task.repeats] for chance in chances]
    return drawn(rng, items, flips)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("suite", ["smoke", "quick", "standard", "reasoning", "code"])
def test_an_equally_good_model_passes_a_shipped_suite_9_times_in_10(suite):
    rng, tasks = np.random.default_rng(0), [task for task in load_suite(find_suite(suite)).tasks if task.blocking]

    rules = [
        {"margin": task.margin_percent, "relative": True, "higher_is_better": False}
        if task.margin_percent
        else {"margin": task.margin_points}
        for task in tasks
    ]
    verdicts = [play([equal_models(rng, task) for task in tasks], rule=rules)[0] for _ in range(400)]
    print(suite, Counter(verdicts))
    assert verdicts.count("pass") >= 0.9 * len(verdicts)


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


@pytest.mark.skipif(not (SHARED / "gsm8k").exists(), reason="the real pairs in ../shared/gsm8k are absent")
def test_real_earlier_runs_save_items():
    rows = list(csv.DictReader((SHARED / "gsm8k/correct.csv").read_text().splitlines()))
    task = [[[Score(float(row[system])) for row in rows] for system in ("6b_finetuning", "175b_finetuning")]]
    runs = Earlier.of([[float(row[system]) for row in rows] for system in ("6b_verification", "175b_verification")])
    used = [
        statistics.mean(play(task, seed, "fail", earlier={("0", False): known})[1] for seed in range(100))
        for known in (runs, Earlier(), None)
    ]
    assert used[0] < used[1] < used[2]
