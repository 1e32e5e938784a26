"""A sweep's search: its choices against made-up results, and the real command."""

import json
import random

import mlflow
import pytest

from dropgate import InputError, Verdict
from dropgate.config.site import Sweep
from dropgate.conversion.calibration import overlapping
from dropgate.conversion.recipe import load_recipe
from dropgate.evaluation.drift.trace import passages, screen_passages
from dropgate.outcome.sweep import Result, Variant
from dropgate.pipeline.sweep.screening import screen_text
from dropgate.pipeline.sweep.search import LADDER, default_recipes, search_hours, searched
from dropgate.pipeline.sweep.variants import recommend
from tests.support.command import run_json
from tests.support.real import staged
from tests.support.scripted import scripted_model, scripted_slot

POINTS = {"a": (10, 0.30), "b": (11, 0.20), "worse": (11.5, 0.25), "c": (12, 0.10), "d": (14, 0.05), "e": (20, 0.01)}


class World:
    """A screen takes a minute and a suite ten."""

    def __init__(self, points, bearable_kl, broken=()):
        self.points, self.bearable_kl, self.broken = points, bearable_kl, broken
        self.now_s, self.suites = 0, []

    def judge(self, variant, screen_only=False, budget_hours=None):
        (size, kl), result = self.points[variant.recipe], Result.of(variant, "")
        known = {"size_gib": size, "run_id": "r", "verdict": Verdict.INCONCLUSIVE}
        assert variant.key.endswith("-screen") == screen_only
        self.now_s += 60 if screen_only else min(600, 3600 * budget_hours)
        if screen_only:
            return result.model_copy(update=known | {"kl": kl, "screened_only": True})
        self.suites.append(variant.recipe)
        if 3600 * budget_hours < 600:
            return result.model_copy(update=known | {"over_budget": True})
        verdict = "error" if variant.recipe in self.broken else "pass" if kl <= self.bearable_kl else "fail"
        return result.model_copy(update=known | {"verdict": Verdict(verdict), "kl": 99})

    def search(self, hours=8, models=("m",)):
        variants = [Variant(model=model, slot="s", recipe=name) for model in models for name in self.points]
        results = recommend(searched(variants, self.judge, hours, lambda: self.now_s))
        assert [(r.model, r.recipe) for r in results] == [(v.model, v.recipe) for v in variants]
        return results


@pytest.mark.parametrize("seed", range(200))
def test_it_finds_the_smallest_that_would_pass_with_four_suites_at_most(seed):
    rng = random.Random(seed)
    points = {str(size): (size, rng.uniform(0.5, 1.5) / size) for size in rng.sample(range(1, 30), 8)}
    world = World(points, rng.uniform(0.02, 0.6))
    passing = sorted((size, name) for name, (size, kl) in points.items() if kl <= world.bearable_kl)
    assert [result.recipe for result in world.search() if result.recommended] == [name for _, name in passing[:1]]
    assert len(world.suites) <= 4


def test_each_variant_says_why_it_got_no_suite_and_keeps_the_screens_drift():
    world = World(POINTS, 0.1)
    results = {result.recipe: result for result in world.search()}
    assert world.suites == ["c", "a", "b"]
    assert (results["e"].reason, results["e"].label) == ("c is smaller, and passed.", "screened")
    assert results["worse"].reason.startswith("Another is no larger")
    assert {name: result.kl for name, result in results.items()} == {name: kl for name, (_, kl) in POINTS.items()}


def test_an_error_rules_nothing_out():
    assert [r.recipe for r in World(POINTS, 0.2, broken=["c"]).search() if r.recommended] == ["b"]


@pytest.mark.parametrize("minutes", [1, 7, 20, 30])
def test_it_stops_at_its_budget_which_models_share(minutes):
    world = World(POINTS, 0.1)
    results = world.search(2 * minutes / 60, models=("m", "n"))
    assert world.now_s <= 2 * 60 * minutes + 1
    for model in "mn":
        assert any(r.over_budget for r in results if r.model == model)
        assert [r.recipe for r in results if r.recommended and r.model == model] == ["c"] * (minutes >= 20)


def test_the_site_and_the_flags_decide_whether_and_what_it_searches():
    asked = Sweep(search=True, budget="90m", recipes=["fp8"])
    assert [search_hours(*each) for each in ((Sweep(), None, None), (Sweep(), True, "2"), (asked, None, None))] == [
        0,
        2,
        1.5,
    ]
    assert (search_hours(asked, False, None), default_recipes(asked, searching=True)) == (0, ("fp8",))
    assert [load_recipe(name).name for name in default_recipes(Sweep(), searching=True)] == list(LADDER)
    for search, budget in ((None, "8h"), (True, "soon"), (True, "0")):
        with pytest.raises(InputError, match="--budget"):
            search_hours(Sweep(), search, budget)


def test_the_screen_shares_no_text_with_the_suite(home, tiny):
    texts = screen_passages()
    assert not overlapping([[{"role": "user", "content": text}] for text in texts], passages())
    (home / "items.jsonl").write_text(json.dumps({"prompt": f"Go on: {texts[3][:90]}", "answer": "x"}))
    (home / "suite.yaml").write_text("tasks: [{name: own, file: items.jsonl}]")
    assert screen_text(staged(tiny, suite=str(home / "suite.yaml"))[2]) == texts[:3] + texts[4:]


@pytest.mark.slow
def test_the_command_screens_all_judges_one_and_has_nothing_to_do_a_second_time(home):
    """On real vLLM, with a scripted model that NVFP4 leaves unharmed."""
    model, slot = scripted_model(home / "model"), scripted_slot(home)
    calibration = {"self_written": True, "samples": 4, "max_tokens": 32}
    (home / "site.yaml").write_text(json.dumps({"slots": {"default": slot}, "calibration": calibration}))
    words = "sweep", model, "--search", "--recipe", "fp8", "--recipe", "nvfp4"
    larger, smaller = (found := run_json(*words, code=0))["results"]
    assert (larger["screened_only"], smaller["verdict"], smaller["recommended"]) == (True, "pass", True), found
    assert smaller["kl"] is not None and smaller["size_gib"] < larger["size_gib"]

    client = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    files = {file.path for file in client.list_artifacts(larger["run_id"])}
    assert "source_engine.log" in files and not files & {"items.jsonl", "source_items.jsonl"}
    with open(client.download_artifacts(smaller["run_id"], "findings.json", str(home))) as findings:  # noqa: PTH123
        assert "4 conversations of the source's own writing" in findings.read()
    again = run_json(*words, code=0)
    assert (again["run_id"], [result["skipped"] for result in again["results"]]) == (found["run_id"], [True, True])
