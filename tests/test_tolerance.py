"""What a pass guarantees where no margin is written. The rates are in `benchmarks/gate_errors.py`; these guard them."""

import numpy as np
import pytest

from dropgate.evaluation.dataset.sizes import SHIPPED
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.suite import Suite, find_suite, load_suite
from dropgate.gate.boundary import Boundary
from dropgate.gate.estimate import Sums
from dropgate.gate.explain import explain_gate, too_few_items
from dropgate.gate.limit import SUITE_LINES
from dropgate.gate.order import suite_order
from dropgate.gate.paired import score_interval
from dropgate.gate.power import items_to_prove, provable_points
from dropgate.gate.record import against_other_items
from dropgate.gate.standard import Standard
from dropgate.gate.suite import Gate
from dropgate.gate.task import UNASKED, Rule, Score
from dropgate.gate.wording import guarantee
from tests.support import results
from tests.support.command import codes
from tests.support.simulation import NO_MARGIN, RIGHT, STANDARD, WRONG, drawn, from_table, gate_after, pairs, play

EITHER = {"stop_on": "either", "rule": NO_MARGIN}
UNREAD = Score(0, unparsed=1, in_doubt=1)


def outcomes(draw, draws, **options):
    rng = np.random.default_rng(0)
    runs = [play(draw(rng), seed, **EITHER | options) for seed in range(draws)]
    return np.array([verdict for verdict, _ in runs]), np.array([used for _, used in runs])


def at_most(share, draws):
    """A count that a true rate of that share exceeds about once in 40."""
    return share * draws + 2 * (share * (1 - share) * draws) ** 0.5


@pytest.mark.parametrize(
    ("tasks", "options", "verdict"),
    [
        ([pairs(48, 7, 7)] * 3, {}, "inconclusive"),
        ([pairs(48, 0, 0)] * 3, {}, "inconclusive"),
        ([pairs(48, 2, 12)] * 3, {}, "pass"),
        ([pairs(48, 12, 3)] * 3, {}, "fail"),
        ([pairs(48, 7, 7)] * 3, {"drop_points": 10}, "pass"),
        ([pairs(48, 1, 1)] * 3, {"same_weights": True}, "pass"),
        ([pairs(48, 9, 0)] * 3, {"same_weights": True}, "fail"),
        ([pairs(300, 0, 0)], {}, "pass"),
        ([pairs(4000, 340, 320)], {}, "inconclusive"),
        ([pairs(12000, 1080, 900)], {}, "fail"),
        ([pairs(12000, 1500, 900)], {"drop_points": 8}, "pass"),
        ([pairs(12000, 900, 1100), pairs(1319, 140, 70)], {}, "fail"),
        ([pairs(12000, 900, 1100), pairs(1319, 115, 95)], {}, "pass"),
        ([pairs(12000, 900, 1100), pairs(1319, 115, 95)], {"strictness": "strict"}, "inconclusive"),
    ],
)
@pytest.mark.parametrize("stop_on", ["nothing", "either"])
def test_the_table(tasks, options, verdict, stop_on):
    assert play(tasks, 0, stop_on, NO_MARGIN, **options)[0] == verdict


def test_written_margins_alone_bring_no_tolerance_and_a_stated_one_joins_them():
    tasks, margin = [pairs(150, 14, 10)] * 2, {"margin": 10}
    assert (play(tasks, rule=margin)[0], gate_after(tasks, rule=margin).overall()) == ("pass", None)
    assert play(tasks, rule=margin, drop_points=1.5)[0] == play(tasks, rule=[margin, NO_MARGIN])[0] == "inconclusive"
    assert play(tasks, rule=[margin, NO_MARGIN | {"blocking": False}])[0] == "pass"
    assert play([pairs(1319, 130, 70)] * 2, rule={"margin": 2}, drop_points=20)[0] == "fail"


def test_a_loss_that_no_task_shows_alone_fails_the_suite():
    gate = gate_after([pairs(1000, 90, 70)] * 10, rule=NO_MARGIN)
    assert {task.verdict for task in gate.results()} == {"pass"}
    (finding,) = explain_gate(gate)
    assert (finding.code, "Over the suite it is -2.0 points" in finding.message) == ("regression", True)


def test_answers_that_were_not_found_do_not_fail_the_suite():
    task = [UNREAD] * 15 + [WRONG] * 60 + [RIGHT] * 925, [RIGHT] * 75 + [WRONG] * 55 + [RIGHT] * 870
    assert {play([task] * 10, seed, "either", NO_MARGIN)[0] for seed in range(3)} == {"inconclusive"}


def test_a_significant_loss_within_the_tolerance_is_named():
    gate = gate_after([pairs(4000, 100, 75)] * 4, rule=NO_MARGIN)
    assert (gate.overall().verdict, codes(list(explain_gate(gate)))) == ("pass", {"certain-loss"})


def test_the_way_out_works():
    (finding,) = explain_gate(gate_after([pairs(48, 6, 6)] * 3, rule=NO_MARGIN))
    points, items = provable_points(0.25, 144), items_to_prove(0.25, 1.5)
    assert (
        finding.fix
        == f"Use a suite of about {items:,} items, or set policy.drop_points to {points:g}, which these can prove."
    )
    verdicts, _ = outcomes(lambda rng: [drawn(rng, 48, 0.25) for _ in range(3)], 200, drop_points=points)
    assert np.mean(verdicts == "pass") >= 0.85
    assert items == pytest.approx(sum(STANDARD), rel=0.1)


def test_one_task_has_one_finding_and_no_second_limit():
    assert [finding.code for finding in explain_gate(gate_after([pairs(150, 12, 12)], rule=NO_MARGIN))] == ["uncertain"]
    gate = gate_after([pairs(400, 0, 0)], rule=NO_MARGIN)
    assert guarantee(gate.results(), gate.overall(), "X") == "it is less than 1.5 points worse than X over the suite"


def test_an_early_pass_states_limits_that_its_intervals_are_within():
    gate = gate_after([pairs(items, items // 40, items // 40) for items in STANDARD], **EITHER)
    overall, tasks = gate.overall(), gate.results()
    assert (gate.passed_early, overall.verdict, overall.items_used < overall.items / 3) == (True, "pass", True)
    assert -overall.interval[0] <= overall.tolerance == 1.5
    assert all(task.verdict == "pass" and -task.interval[0] <= task.limit for task in tasks)
    assert [task.score_interval is not None for task in tasks] == [task.is_partial for task in tasks]
    assert "less than 1.5 points worse than X over the suite, and no task" in guarantee(tasks, overall, "X")


@pytest.mark.parametrize(
    ("ours", "rule", "options"),
    [
        ([RIGHT] * 1490 + [WRONG] * 1510, {"floor": 0.5}, {}),
        ([RIGHT] * 2800 + [Score(0, cut_thinking=1)] * 200, {}, {"may_cut": True}),
    ],
)
def test_a_floor_and_cut_replies_hold_back_an_early_pass(ours, rule, options):
    assert all(play([(ours, ours)], seed, "either", NO_MARGIN | rule, **options)[0] != "pass" for seed in range(20))


@pytest.mark.parametrize(("items", "usual"), [(20, 0.97), (30, 0.95), (50, 0.93), (150, 0.91)])
def test_small_gains_do_not_hide_rare_total_losses(items, usual):
    def task(rng):  # Its true drop is the tolerance.
        return [([Score(usual * kept) for kept in rng.random(items) < 0.885 / usual], [Score(0.9)] * items)]

    assert np.sum(outcomes(task, 200)[0] == "pass") <= at_most(0.05, 200)


def test_with_nothing_to_hold_it_to_a_pass_still_needs_some_items_of_each_task():
    assert 32 <= gate_after([([RIGHT] * 500, None)] * 2, **EITHER).items_counted < 40


def test_a_fail_within_the_tolerance_says_why_it_is_one():
    (finding,) = explain_gate(gate_after([pairs(6000, 510, 440)] * 2, rule=NO_MARGIN))
    assert finding.message.endswith("the tolerance is 1.5 points. The drop is real, and may be beyond that.")


def test_a_source_need_not_answer_as_far_as_an_incumbent():
    ours, theirs = pairs(12000, 1500, 1600)
    rule = Rule(name="t", items=12000, margin=1, margin_given=False)
    start = {index for _, index in suite_order([rule], 0)[:1000]}
    source = [score if index in start else UNASKED for index, score in enumerate(ours)]
    gate = Gate([rule], {"t": theirs}, source={"t": source}, stop_on="either")
    for index, score in enumerate(ours):
        gate.add("t", index, score)
    assert gate.passed_early and gate.results(against_source=True)[0].items_used < 1000 < gate.items_counted


def test_the_lines_and_the_last_look_spend_their_level_on_brownian_paths():
    steps, variance = 1000, 0.25 / 14000
    boundary, read = Boundary(SUITE_LINES, scale=0.015), np.arange(1, steps + 1) / steps
    gaps = np.random.default_rng(0).normal(0, (variance / steps) ** 0.5, (20000, steps)).cumsum(1) / read
    crossed = (gaps >= [boundary.width(variance / share) for share in read]).any(1)
    assert 0.04 < np.mean(crossed | (gaps[:, -1] > boundary.last_z(variance, 0.05) * variance**0.5)) < 0.052


def test_the_estimate_that_uses_the_baselines_marks_is_unbiased_and_knows_its_variance():
    rng, found = np.random.default_rng(0), []
    for _ in range(1500):
        theirs = (rng.random(2000) < 0.5).astype(float)
        ours = np.where(rng.random(2000) < np.where(theirs, 0.32, 0.28), 1 - theirs, theirs)
        sums = Sums(4000, theirs.tolist())
        for old, new in zip(theirs[:300], ours[:300], strict=True):
            sums.add(old - new, old)
        found.append(sums.estimate()[:2])
    drops, variances = np.array(found).T
    assert drops.mean() == pytest.approx(0.02, abs=0.002)
    assert drops.var() == pytest.approx(variances.mean(), rel=0.1) and variances.mean() < 0.8 * 0.3 / 300


@pytest.mark.parametrize(("read", "adjusts"), [(100, False), (600, True)])
def test_a_baseline_near_the_top_is_used_late_and_with_the_variance_that_a_drop_would_have(read, adjusts):
    theirs = [float(n % 20 > 0) for n in range(read)] + [1.0] * 2000
    sums = Sums(len(theirs), theirs)
    for n, old in enumerate(theirs[:read]):
        sums.add(float(n % 50 == 1) if old else -1.0, old)
    found = sums.estimate()
    assert (found.drop > 0.02 - 0.05 + 0.01, found.skew > 0) == (adjusts, adjusts)
    if adjusts:  # Only more losses can add to its drop.
        added = found.variance_if(found.drop + 0.01) - found.variance
        assert added == pytest.approx(0.01 / read, rel=0.4)


def test_a_scores_interval_holds_at_every_stop():
    totals = (np.random.default_rng(0).random((200, 400)) < 0.9).cumsum(1)
    looks = [(n, [score_interval(total, n + 1) for total in range(n + 2)]) for n in (9, 19, 49, 99, 199, 399)]
    held = [all(found[run[n]][0] <= 0.9 <= found[run[n]][1] for n, found in looks) for run in totals]
    assert np.mean(held) >= 0.9 and score_interval(360, 400) == pytest.approx((0.85, 0.94), abs=0.01)


def test_later_answers_that_are_far_below_a_partial_record_contradict_it():
    rule, then = Rule(name="t", items=5000, margin=1), [RIGHT] * 700 + [WRONG] * 300
    found = [against_other_items(rule, then, [RIGHT] * right + [WRONG] * (1000 - right)) for right in (660, 630, 550)]
    assert found == ["agrees", "unclear", "contradicts"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("items", "flips", "baseline"), [(50, 0.25, 0.7), (200, 0.015, 0.7), (500, 0.03, 0.99), (500, 0.03, 0.03)]
)
def test_a_drop_at_the_tolerance_passes_at_most_5_percent_of_the_time(items, flips, baseline):
    verdicts, _ = outcomes(lambda rng: [drawn(rng, items, flips, 1.5, baseline)], 400)
    assert np.sum(verdicts == "pass") <= at_most(0.05, 400)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flips", "drop", "share"), [(0.05, 0, 0.22), pytest.param(0.25, 0, 0.5, marks=pytest.mark.long), (0.25, -3, 0.15)]
)
def test_a_healthy_model_passes_on_part_of_the_standard_suite(flips, drop, share):
    verdicts, used = outcomes(lambda rng: [drawn(rng, items, flips, drop) for items in STANDARD], 100)
    assert np.sum(verdicts != "pass") <= at_most(0.1, 100) and np.sum(verdicts == "fail") <= at_most(0.05, 100)
    assert used.mean() - 2 * used.std() / 10 <= share * sum(STANDARD)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif(not results.FILE.exists(), reason="the real results in ../shared/results are absent")
def test_real_models_at_the_tolerance_pass_at_most_5_percent_of_the_time():
    chances = results.real_table(*results.EQUALS[0], 1.5)
    verdicts, _ = outcomes(lambda rng: [from_table(rng, items, chances) for items in STANDARD], 300)
    assert np.sum(verdicts == "pass") <= at_most(0.05, 300)


@pytest.mark.parametrize(("suite", "proves"), [("smoke", False), ("quick", False), ("standard", True)])
def test_it_is_said_beforehand_which_shipped_suites_can_prove_the_default(suite, proves):
    specs = [spec for spec in load_suite(find_suite(suite)).tasks if spec.name in SHIPPED and spec.when == "always"]
    assert not any(spec.margin_points for spec in specs)
    rules = [Rule(name=spec.name, items=spec.items or SHIPPED[spec.name], margin=1, **NO_MARGIN) for spec in specs]
    assert codes(list(too_few_items(suite, rules, Standard(), 0.25, ""))) == (set() if proves else {"cannot-see-drop"})


@pytest.mark.slow
def test_the_sizes_of_the_generated_tasks_are_as_listed():
    names = ["smoke_retrieval", "smoke_instructions", "smoke_arithmetic", "long_retrieval", "tool_calling"]
    workload = build_workload(Suite(tasks=[*names, "tool_chains", "image_reading"]), chat=True, context_tokens=1024)
    assert {rule.name: rule.items for rule in workload.rules}.items() <= SHIPPED.items()


def test_a_tiny_task_does_not_claim_to_detect_the_tolerance():
    (task,) = gate_after([pairs(4, 1, 1)], rule=NO_MARGIN).results()
    assert (task.limit, task.detectable_drop) == (1.5, 100)
