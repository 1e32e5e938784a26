"""What makes a waiting pass be judged again, and what does not."""

import json

import pytest

from dropgate.config.site import load_site
from dropgate.evaluation.items import ItemResult, write_items
from dropgate.evaluation.requests import Reply
from dropgate.gate.task import Score
from dropgate.outcome.parts import Scores
from dropgate.pipeline.approval import on_current_criteria
from dropgate.pipeline.criteria import criteria_of
from dropgate.registry.store import Registry
from tests.support.records import delivered, passed

FILES = {
    "suite.yaml": "include: [.]\ntasks: [mine, {name: own, file: items.csv}]",
    "items.csv": "prompt,answer\na,b",
    "deep/mine.yaml": "task: mine\ninclude: _template\nprocess_docs: !function tools.clean",
    "deep/_template": "dataset_kwargs: {data_files: {test: 'HOME/data/*.jsonl'}}",
    "deep/tools.py": "import helper\nWORDS = 'stop words.txt'",
    "deep/helper.py": "",
    "deep/stop words.txt": "a",
    "data/one.jsonl": "{}",
    "deep/other.yaml": "task: other\ndataset_path: corpus",
    "corpus/test/part.csv": "a",
}
SITE = {"hosts": {"prod": {"role": "production", "gpu": "h100-nvl"}}, "slots": {"chat": {"suite": "suite.yaml"}}}


@pytest.fixture
def terms(home, site, monkeypatch):
    def now(slot=None, prod=None, **rest):
        hosts, chat = {"prod": SITE["hosts"]["prod"] | (prod or {})}, SITE["slots"]["chat"] | (slot or {})
        site(json.dumps({"hosts": hosts, "slots": {"chat": chat}} | rest))
        return criteria_of(load_site().slots["chat"], load_site())

    for name, text in FILES.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text.replace("HOME", str(home)))
    monkeypatch.chdir(home)
    return now


@pytest.mark.parametrize("name", [*FILES, "data/two.jsonl"])
def test_they_change_with_every_file_that_a_task_is_made_of(terms, home, name):
    before = terms()
    with (home / name).open("a") as file:
        file.write("\n#,more")
    assert terms() != before


@pytest.mark.parametrize(
    "change",
    [
        {"allow": {"licences": ["mit"]}},
        {"allow": {"gated": False}},
        {"prod": {"gpu": "l4"}},
        {"prod": {"cards": 2}},
        {"prod": {"vllm_args": "--gpu-memory-utilization 0.5"}},
        {"slot": {"policy": {"gate": "strict"}}},
    ],
    ids=str,
)
def test_and_with_every_setting_that_a_verdict_rests_on(terms, change):
    assert terms(**change) != terms()


def test_but_with_nothing_else(terms, home):
    before = terms()
    for name in ("out.json", "deep/notes.txt", "recipe.yaml", "broken.yaml"):
        (home / name).write_text("{" if name == "broken.yaml" else "a: b")
    same = ({"slot": {"port": 9}}, {"slot": {"policy": {"approval": True}}}, {"prod": {"price_per_hour": 3}})
    assert {terms(**change) for change in same} == {before}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grader", "reply", "stands"),
    [("", "It is 4.", True), ("", "It is 4.5.", False), ("contains-2", "It is 4.", False), ("contains-3", "4.5", True)],
)
def test_a_pass_by_an_older_grader_stands_only_if_todays_marks_are_the_same(
    terms, one_database, home, monkeypatch, tmp_path, grader, reply, stands
):
    monkeypatch.setenv("DROPGATE_SITE", str(home / "site.yaml"))
    outcome = passed("chat", "a/b", terms=terms())
    outcome = delivered(
        outcome.having(Scores(tasks=(outcome.tasks[0].model_copy(update={"name": "own", "grader": grader}),)))
    )
    item = ItemResult(
        task="own", item="own/0", document="d", score=Score(1), prompt="a", target="4", replies={"k": Reply(text=reply)}
    )
    (files := tmp_path / "files").mkdir()
    write_items(files / "items.jsonl", [item])
    Registry().runs.log(outcome, files)
    assert on_current_criteria(outcome, load_site()) is stands
