"""Suites through the real lm-eval. Tasks whose data is on the hub get a few items of our own in their schema."""

import json
import shutil
import socket
import sys
from collections import defaultdict

import datasets
import jinja2
import nltk
import pytest

from dropgate import InputError
from dropgate.evaluation.code_sandbox import runs_to_its_end
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.requests import Reply
from dropgate.evaluation.suite import Suite, find_suite, load_suite
from dropgate.pipeline.request import plan_job
from dropgate.pipeline.stages.fitting import fit
from dropgate.pipeline.stages.preparation import prepare
from tests.support.checking import inspected
from tests.support.command import codes, run
from tests.support.records import read_own_items

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
SUBJECTS = ["biology", "business", "chemistry", "computer science", "economics", "engineering", "health", "history"]
SUBJECTS += ["law", "math", "other", "philosophy", "physics", "psychology"]
HUB = {
    "openai/gsm8k": [{"question": f"What is {n} + 7?", "answer": f"It is a sum.\n#### {n + 7}"} for n in range(35, 42)],
    "google/IFEval": [
        {"key": 1, "prompt": "Greet me with no comma.", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    ],
    "TIGER-Lab/MMLU-Pro": [
        {
            "question": f"Pick B{n}.",
            "options": ["a", "b"],
            "answer": "B",
            "category": subject,
            "cot_content": "The answer is (B).",
        }
        for subject in SUBJECTS
        for n in range(5)
    ],
    "Maxwell-Jia/AIME_2024": [{"Problem": "What is 6 x 7?", "Answer": 42}],
    "math-ai/aime25": [{"problem": "What is 6 x 7?", "answer": 42}],
    "openai/openai_humaneval": [
        {
            "prompt": 'def twice(x):\n    """Doubles."""\n',
            "entry_point": "twice",
            "canonical_solution": "",
            "test": "def check(f):\n    assert f(2) == 4",
        }
    ],
}


@pytest.fixture
def own_data(monkeypatch):
    def load(path, **_):
        return datasets.DatasetDict(
            dict.fromkeys(("train", "validation", "test"), datasets.Dataset.from_list(HUB[path]))
        )

    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(nltk, "download", lambda *_: None)


@pytest.fixture
def built(tmp_path):
    def build(text, chat=True, **options):
        (tmp_path / "suite.yaml").write_text(text)
        path = tmp_path / "suite.yaml" if ":" in text else find_suite(text)
        return build_workload(
            load_suite(path), chat=chat, context_tokens=options.pop("context_tokens", 2048), **options
        )

    return build


def score(task, text, index=0):
    return task.score(index, defaultdict(lambda: Reply(text=text))).value


@pytest.mark.slow
def test_the_standard_suite_is_wired(built, own_data):
    tasks = built("standard", tools=True).tasks
    assert list(tasks) == ["gsm8k", "ifeval", "mmlu_pro", "long_retrieval", "tool_calling", "tool_chains"]
    assert (tasks["mmlu_pro"].rule.items, tasks["long_retrieval"].rule.items, tasks["tool_calling"].rule.items) == (
        70,
        80,
        200,
    )
    assert len(tasks["gsm8k"].items[0].requests[0].messages) == 11
    for name, right, wrong in (
        ("gsm8k", "So it is **42**, from 35 and 7.", "41"),
        ("ifeval", "Hello there", "Hello, there"),
        ("mmlu_pro", "\\boxed{B}", "The answer is (A)."),
        ("long_retrieval", tasks["long_retrieval"].items[0].target, "12"),
    ):
        assert (score(tasks[name], right), score(tasks[name], wrong)) == (1, 0)


@pytest.mark.slow
def test_the_reasoning_suite_repeats_items_and_counts_each_once(built, own_data):
    task = built("reasoning").tasks["aime24"]
    requests = task.items[0].requests
    replies = {request.key: Reply(text=f"\\boxed{{{42 if request.repeat < 2 else 7}}}") for request in requests}
    assert (task.rule.items, len(replies), task.score(0, replies).value) == (1, 8, 0.25)


@needs_sandbox
def test_generated_code_runs_only_when_the_site_allows_it(built, own_data):
    with pytest.raises(InputError, match=r"allow\.generated_code"):
        built("code")
    with pytest.raises(InputError, match="outside any sandbox"):
        built("tasks: [humaneval]", generated_code=True)
    task = built("code", generated_code=True).tasks["code_humaneval"]
    assert score(task, "Here:\n```python\ndef twice(x):\n    return 2 * x\n```") == 1
    assert score(task, "```python\ndef twice(x):\n    return 3\n```") == 0
    assert score(task, "import os; os._exit(0)") == 0


@needs_sandbox
def test_the_sandbox_has_no_network_and_none_of_our_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    (tmp_path / "ours").write_text("x")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert not runs_to_its_end(f"import socket; socket.create_connection({listener.getsockname()}, 5)")
    assert not runs_to_its_end(f"open({str(tmp_path / 'ours')!r})")
    assert runs_to_its_end("import os, socket; open('/tmp/x', 'w'); assert 'HF_TOKEN' not in os.environ")


def test_the_tool_task_is_there_only_where_tools_are_needed(built):
    text = "tasks: [smoke_arithmetic, {name: tool_calling, when: tools}]"
    assert list(built(text).tasks) == ["smoke_arithmetic"]
    assert len({item.target.split()[0] for item in built(text, tools=True).tasks["tool_calling"].items}) == 6


def test_generated_items_are_the_same_every_time_and_a_base_model_gets_plain_text(built):
    first, second, base = (built("smoke", chat).tasks["smoke_retrieval"].items for chat in (True, True, False))
    assert [item.requests for item in first] == [item.requests for item in second]
    assert base[0].requests[0].text == first[0].requests[0].messages[0]["content"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tasks: [{name: smoke_arithmetic, metric: ac}]", "Did you mean acc"),
        ("tasks: [{name: smoke_arithmetic, filter: strict}]", "no filter 'strict'"),
        ("tasks: [{name: smoke_arithmetic, floor: 50}]", "Write 50%"),
        ("tasks: [{name: smoke_likelihood, margin_points: 2}]", "margin_percent"),
        ("tasks: [{name: smoke_arithmetic, blocking: false}]", "every model would pass"),
        ("tasks: [smoke_arithmetic, smoke_arithmetic]", "listed twice"),
        ("tasks: [{name: smoke_arithmetic, margin: 2}]", "Did you mean margin_points"),
        ("tasks: [{name: mine, file: nowhere.csv}]", "Cannot read"),
        pytest.param("tasks: [gsm8kk]", "Did you mean gsm8k", marks=pytest.mark.slow),
    ],
)
def test_a_bad_suite_is_refused_before_any_gpu_is_taken(built, text, message):
    with pytest.raises(InputError, match=message):
        built(text)


def test_a_suite_that_the_context_cannot_hold_is_held_and_never_cut(tiny, tmp_path):
    (tmp_path / "suite.yaml").write_text("tasks: [{name: smoke_arithmetic, config: {num_fewshot: 40}}]")
    job, inspection = (
        plan_job(str(tiny), suite=str(tmp_path / "suite.yaml")),
        inspected(tiny, "--max-model-len=512").value,
    )
    staged = prepare(job, inspection, fit(inspection, job.settings).value)
    assert (codes(staged.findings, "hold"), "prompt tokens" in staged.summary) == ({"suite-too-long"}, True)


ITEMS = [{"prompt": "Say hi, please", "answer": "hi"}, {"prompt": 'Two\n"lines"; é', "answer": "1.50"}]
CSV = 'prompt,answer\n"Say hi, please",hi\n"Two\n""lines""; é",1.50\n'


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CSV.encode()),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.tsv", CSV.replace('",', '"\t').replace("t,a", "t\ta").encode("utf-16")),
        (
            "a.csv",
            (
                "sep=;\nOur questions;\n\n" + CSV.replace('",', '";').replace("prompt,answer", " Question ;ANSWER\n;")
            ).encode(),
        ),
        ("a.jsonl", "\n\n".join(map(json.dumps, ITEMS * 2)).replace('"1.50"', "1.50").encode("utf-8-sig")),
    ],
)
def test_own_items_are_read_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_own_items(tmp_path / name) == ITEMS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV + "Hello, you,hi\n", "line 5: 3 cells"),
        ("a.csv", CSV + "Hello\n", "line 5: the answer is empty"),
        ("a.csv", CSV + '"Hello,hi\n', "line 5: unexpected end"),
        ("a.csv", CSV + '"Say hi, please",bye\n', "line 5: line 2 has the same prompt"),
        ("a.csv", "q,a\nx,y\n", "no column named"),
        ("a.csv", "prompt,answer\n", "holds no items"),
        ("a.jsonl", '{"prompt": "a", "answer": {"b": 1}}', "line 1: the answer must be text"),
    ],
)
def test_own_items_that_are_unclear_are_refused_with_their_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_own_items(tmp_path / name)


@pytest.mark.parametrize(
    ("match", "right", "wrong"),
    [
        ("exact", " **1200**.", "It is 1200"),
        ("contains", "It is 1200, yes", "12000"),
        ("number", "5 make 1,200.0", "1200 or 3"),
    ],
)
def test_a_team_adds_a_task_in_one_line(built, tmp_path, match, right, wrong):
    (tmp_path / "ours.csv").write_text("ask,want\n{{ 7 * 7 }} and how many?,1200\n")
    task = built(f"tasks: [{{name: ours, file: ours.csv, prompt: ask, answer: want, match: {match}}}]").tasks["ours"]
    assert task.items[0].requests[0].prompt == "{{ 7 * 7 }} and how many?"
    assert (score(task, right), score(task, wrong)) == (1, 0)


def test_an_answer_matches_however_its_accents_and_spaces_are_encoded(built, tmp_path):
    (tmp_path / "ours.csv").write_text("prompt,answer\nWho?,Zoe\u0308\u00a0Roy\n", encoding="utf-8")
    assert score(built("tasks: [{name: ours, file: ours.csv}]").tasks["ours"], "It is Zo\u00eb Roy.") == 1


def test_a_tasks_template_is_compiled_once_and_not_for_each_document(monkeypatch):
    compiled, compile_ = [], jinja2.Environment.compile
    monkeypatch.setattr(jinja2.Environment, "compile", lambda *given: compiled.append(given[1]) or compile_(*given))
    spec = {"name": "smoke_arithmetic", "config": {"doc_to_text": "Once only: {{ 1 + 1 }}"}}
    workload = build_workload(Suite.model_validate({"tasks": [spec]}), chat=False, context_tokens=512)
    assert [item.requests[0].text[:12] for item in workload.tasks["smoke_arithmetic"].items] == ["Once only: 2"] * 48
    assert compiled.count("Once only: {{ 1 + 1 }}") == 1


def test_a_run_that_ends_before_its_suite_never_imports_lm_eval():
    script = "import sys, dropgate.orchestration.orchestrator as o; o.load_flow('triage'); print(*sys.modules)"
    imported = run("-c", script, program=sys.executable).stdout.split()
    assert "dropgate.evaluation.dataset.harness" in imported
    assert not {"lm_eval", "datasets", "transformers", "scipy.special"} & {*imported}
