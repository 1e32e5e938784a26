"""Item for item, the runner scores what the stock lm_eval command scores against the same real server."""

import json
import sys

import psutil
import pytest
import yaml

from dropgate.compare.comparison import compare
from dropgate.engine.client.api import SERVED_NAME
from dropgate.engine.server.bench import Bench
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.harness import STOCK_TASKS
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.logs.samples import read_samples
from dropgate.evaluation.runner.loop import Tally
from dropgate.evaluation.runner.session import answer
from dropgate.evaluation.size import token_counter
from dropgate.evaluation.suite import Suite
from dropgate.gate.suite import Gate
from tests.support.command import ROOT, SHARED, run
from tests.support.real import SMALL, staged

pytestmark = pytest.mark.slow
GSM8K = SHARED / "gsm8k/test.jsonl"
CHOICES = [
    {"text": "Water freezes when it gets very", "choices": ["cold", "hot", "loud"], "label": 0},
    {"text": "A triangle has ", "choices": ["nine sides", "three sides"], "label": 1},
    {"text": "He took the", "choices": ["dog for a walk", "moon to bed with him", "bus", "train home"], "label": 0},
    {"text": "Cows give us", "choices": ["wool", "milk", "honey"], "label": 1},
    {"text": "The opposite of up is", "choices": ["down", "high"], "label": 1},
    {"text": "Which is red?\nA. Blood\nB. Snow\nAnswer:", "choices": ["A", "B", "Q"], "label": 0},
    *(
        {"text": f"Which is {n}?\nA. {n + 1}\nB. {n}\nAnswer:", "choices": ["A", "B", "Q"], "label": 1}
        for n in range(20)
    ),
]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    _, inspection, _, launch = staged(SMALL)
    with Bench(tmp_path_factory.mktemp("parity")) as bench:
        assert bench.boot(launch) is None
        yield bench, launch, inspection.rendering


def write_task(folder, name, rows, **config):
    (folder / f"{name}.json").write_text(json.dumps(rows))
    files = dict.fromkeys(("train", "test"), str(folder / f"{name}.json"))
    data = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **data, **config}))


def ours(live, folder, names):
    workload = build_workload(
        Suite.model_validate({"tasks": names, "include": [folder]}), chat=True, context_tokens=2048
    )
    tally = Tally(workload, Gate(workload.rules), {})
    answer(*live, tally, ResponseCache("parity"))
    return tally


def stock(live, folder, names, model, route, *options):
    bench, launch, _ = live
    settings = f"model={SERVED_NAME},base_url={bench.endpoint.url}/v1/{route},num_concurrent=8"
    if model == "local-completions":
        settings += f",tokenizer_backend=huggingface,tokenizer={launch.checkpoint.folder}"
    tasks = ",".join(
        str(next(place for place in (folder / f"{n}.yaml", ROOT / f"evals/tasks/{n}.yaml") if place.exists()))
        for n in names
    )
    arguments = [
        "--model",
        model,
        "--model_args",
        settings,
        "--tasks",
        tasks,
        "--log_samples",
        "--output_path",
        folder / "out",
    ]
    result = run(
        "-m", "lm_eval", *arguments, *options, program=sys.executable, env={"OPENAI_API_KEY": bench.endpoint.key}
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return {
        name: [json.loads(line) for line in next(folder.glob(f"out/*/samples_{name}_*")).read_text().splitlines()]
        for name in names
    }


def test_generation(live, tmp_path):
    """With lm-eval's real gsm8k where its data is at hand: its prompts, examples, filters and metric."""
    rows = [{"question": f"What is {n} + {m}?", "answer": f"#### {n + m}"} for n in range(1, 5) for m in (0, 7)]
    rows += (
        sorted(map(json.loads, GSM8K.read_text().splitlines()), key=lambda row: len(str(row)))[:8]
        if GSM8K.exists()
        else []
    )
    short = {"until": ["Question:"], "do_sample": False, "max_gen_toks": 40}
    write_task(
        tmp_path, "maths", rows, include=str(STOCK_TASKS / "gsm8k/gsm8k.yaml"), num_fewshot=1, generation_kwargs=short
    )
    theirs = stock(live, tmp_path, ["maths"], "local-chat-completions", "chat/completions", "--apply_chat_template")[
        "maths"
    ]
    tally = ours(live, tmp_path, [{"name": "maths", "filter": "flexible-extract"}])
    loose = [row for row in theirs if row["filter"] == "flexible-extract"]
    assert {row["exact_match"] for row in loose} == {0, 1}
    for row, item in zip(loose, tally.workload.tasks["maths"].items, strict=True):
        assert tally.replies[item.requests[0].key].text == row["resps"][0][0]
        assert tally.scores["maths", row["doc_id"]].value == row["exact_match"]
    samples = read_samples(tmp_path / "out", None, "flexible-extract")
    assert compare(samples, samples).tasks[0].score == tally.gate.results()[0].score


@pytest.mark.long
def test_likelihood(live, tmp_path):
    fields = {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    write_task(tmp_path, "choice", CHOICES, output_type="multiple_choice", metric_list=[{"metric": "acc"}], **fields)
    texts = {"doc_to_text": "", "doc_to_target": "text", "metric_list": [{"metric": "bits_per_byte"}]}
    write_task(tmp_path, "rolling", CHOICES, output_type="loglikelihood_rolling", **texts)
    theirs = stock(live, tmp_path, ["choice", "rolling"], "local-completions", "completions")
    tally = ours(live, tmp_path, ["choice", "rolling"])
    for row, item in zip(theirs["choice"], tally.workload.tasks["choice"].items, strict=True):
        replies = [tally.replies[request.key] for request in item.requests]
        assert [reply.logprob for reply in replies] == pytest.approx(
            [float(pair[0]) for pair in row["filtered_resps"]], abs=1e-3
        )
        assert [str(reply.greedy) for reply in replies] == [pair[1] for pair in row["filtered_resps"]]
        assert tally.scores["choice", row["doc_id"]].value == row["acc"]
    results = json.loads(next(tmp_path.glob("out/*/results_*")).read_text())["results"]
    assert tally.gate.results()[1].score == pytest.approx(results["rolling"]["bits_per_byte,none"], rel=1e-4)


def test_long_retrieval_fills_the_context(live):
    suite = Suite.model_validate({"tasks": [{"name": "long_retrieval", "items": 2}]})
    size = (
        build_workload(suite, chat=True, context_tokens=32768)
        .measured(token_counter(live[1].checkpoint.folder), 30)
        .size
    )
    assert 0.86 * 32768 < size.longest_tokens < 32768 - 4000


@pytest.mark.long
def test_an_engine_that_dies_is_restarted_and_the_run_goes_on(live, tmp_path, monkeypatch):
    add, killed = Tally.add_all, []

    def add_then_kill(tally, answered):
        add(tally, answered)
        if len(tally.replies) >= 3 and not killed:
            killed.append(next(child for child in psutil.Process().children(True) if "VLLM::" in child.name()))
            killed[0].kill()

    monkeypatch.setattr(Tally, "add_all", add_then_kill)
    before = live[0].endpoint
    (result,) = ours(live, tmp_path, ["smoke_arithmetic"]).gate.results()
    assert live[0].endpoint != before
    assert (result.items_used, result.empty, result.score > 0.8) == (48, 0, True)
