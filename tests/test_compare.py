import json

import pytest

from dropgate import InputError
from dropgate.compare.comparison import compare
from dropgate.evaluation.logs.samples import read_samples
from tests.support.command import run, run_json
from tests.support.simulation import pairs


def write(path, scores, question="q", loose=1.0):
    rows = [
        {
            "doc_id": n,
            "doc": {"question": f"{question}{n}"},
            "filter": name,
            "metrics": ["exact_match"],
            "exact_match": value,
        }
        for name in ("strict-match", "flexible-extract")
        for n, score in enumerate(scores)
        for value in [score.value if name == "strict-match" else loose]
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def files(tmp_path):
    candidate, baseline = pairs(400, 50, 10)
    return write(tmp_path / "old.jsonl", baseline), write(tmp_path / "new.jsonl", candidate)


def compared(baseline, candidate, metric=None, filter_name=None, **options):
    return compare(read_samples(baseline, metric, filter_name), read_samples(candidate, metric, filter_name), **options)


def test_the_command_gives_the_difference_its_interval_and_the_flips(files):
    answer = run_json("compare", *files, "--margin", "2", code=1)
    assert (answer["verdict"], answer["items"], answer["items_used"]) == ("fail", 400, 400)
    (task,) = answer["tasks"]
    assert task["interval"][0] < answer["difference_points"] == pytest.approx(-10)
    assert task["recovery_percent"] == pytest.approx(100 * 265 / 305)
    assert answer["flips"]["new"] == {"lost": list(map(str, range(50))), "gained": list(map(str, range(50, 60)))}
    shown = run("compare", *reversed(files))
    assert (shown.returncode, "+10.0 points (" in shown.stdout) == (0, True)


def test_the_filter_chooses_the_rows(files):
    assert compared(*files, filter_name="flexible-extract").difference_points == 0


def test_stopping_early_depends_on_the_seed_and_not_on_the_files_order(files):
    first = compared(*files, margin=2, stop_early=True, seed=1)
    assert (first.verdict, first.items_used < 400) == ("fail", True)
    files[1].write_bytes("\r\n".join(reversed(files[1].read_text().splitlines())).encode("utf-8-sig"))
    assert compared(*files, margin=2, stop_early=True, seed=1) == first
    assert compared(*files, margin=2, stop_early=True, seed=2).items_used != first.items_used


def test_folders_are_paired_by_task_and_a_group_counts_as_one(tmp_path):
    candidate, baseline = pairs(100, 2, 2)
    for side, scores in (("old", baseline), ("new", candidate)):
        for task in ("gsm8k", "mmlu_pro_law", "mmlu_pro_math"):
            write(tmp_path / side / "model" / f"samples_{task}_2026-01-02T03-04-05.678.jsonl", scores)
        write(tmp_path / side / "model/samples_gsm8k_2025-01-01T00-00-00.1.jsonl", scores[:5])
        groups = {"group_subtasks": {"mmlu_pro": ["mmlu_pro_law", "mmlu_pro_math"], "gsm8k": []}}
        (tmp_path / side / "model/results_2026.json").write_text(json.dumps(groups))
    assert {task.name: task.items for task in compared(tmp_path / "old", tmp_path / "new").tasks} == {
        "gsm8k": 100,
        "mmlu_pro": 200,
    }
    with pytest.raises(InputError, match="several folders"):
        compared(tmp_path, tmp_path / "new")


def test_likelihood_is_lower_is_better(tmp_path):
    for name, logprob in (("old", -70), ("new", -90)):
        rows = [
            {"doc_id": n, "doc": n, "word_perplexity": [logprob, 20], "bits_per_byte": [logprob - n, 100]}
            for n in range(40)
        ]
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    assert compared(tmp_path / "old", tmp_path / "new").verdict == "fail"
    assert compared(tmp_path / "new", tmp_path / "old").verdict == "pass"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: write(path, pairs(399, 0, 0)[0]), "different documents"),
        (lambda path: write(path, pairs(400, 0, 0)[0], question="other"), "differ between the sides"),
        (lambda path: path.write_text(path.read_text() * 2), "line 801: document 0 is there twice"),
        (lambda path: path.write_text(path.read_text()[:-9]), "line 800: not JSON"),
        (lambda path: path.write_text(path.read_text().replace("0.0}", "NaN}")), "not a score"),
        (lambda path: path.write_text(path.read_text().replace("exact_match", "acc")), "scored differently"),
        (lambda path: path.write_text('{"a": 1}'), "not one of lm-eval's sample files"),
        (lambda path: path.write_text(""), "holds no samples"),
    ],
)
def test_sides_that_cannot_be_paired_are_refused(files, damage, message):
    damage(files[1])
    with pytest.raises(InputError, match=message):
        compared(*files)


def side(folder, tasks, prompt="Q{}", reply="It is 4.", **results):
    """Each task's rows have only what is their own. With `results`, there is a results file."""
    folder.mkdir()
    for task, rows in tasks.items():
        lines = (
            {
                "doc_id": n,
                "doc": n,
                "arguments": {"gen_args_0": {"arg_0": prompt.format(n)}},
                "resps": [[reply]],
                "filter": "none",
            }
            | row
            for n, own in enumerate(rows)
            for row in (own if isinstance(own, list) else [own])
        )
        (folder / f"samples_{task}_2026-01-01T00-00-00.jsonl").write_text("\n".join(map(json.dumps, lines)))
    if results:
        (folder / "results_2026-01-01T00-00-00.json").write_text(json.dumps(results))
    return folder


def scored(share, metric="acc", **more):
    return [{"metrics": [metric], metric: float(n % 100 < share), **more} for n in range(400)]


def filtered(share):
    nothing = {"filter": "strict-match", "filtered_resps": ["[invalid]"], "acc": 0.0}
    return [[row | nothing, row | {"filter": "flexible-extract"}] for row in scored(share)]


def at_lengths(share):
    return [
        {"metrics": ["4096", "8192"], "4096": -1, "8192": -1} | {str(4096 << n % 2): row["acc"]}
        for n, row in enumerate(scored(share))
    ]


CHAT, PLAIN = {"chat_template": "{{ a }}"}, {"chat_template": None}
LOWER = {"higher_is_better": {"t": {"toxic": False}}}
NOTHING, DIFFERENTLY = ("inconclusive", "scores-say-nothing"), ("inconclusive", "asked-differently")
REAL = {
    "a filter that finds nothing": ((filtered(80), {}), (filtered(80), {}), ("pass", "filter-changed")),
    "and no other": (*[(scored(0, filtered_resps=["[invalid]"]), {})] * 2, NOTHING),
    "placeholders": ((at_lengths(90), {}), (at_lengths(60), {}), ("fail", "regression")),
    "nothing but": (*[([{"metrics": ["acc"], "acc": 999}] * 400, {})] * 2, NOTHING),
    "on one side": (([{"metrics": ["acc"], "acc": -1}] * 400, {}), (scored(15), {}), NOTHING),
    "an API's chat template": ((scored(50), CHAT), (scored(50), {"chat_template": ""}), ("pass", None)),
    "no room to drop": ((scored(1), {}), (scored(0), {}), NOTHING),
    "all right": ((scored(100), {}), (scored(100), {}), ("pass", None)),
    "lower is better": ((scored(20, "toxic"), LOWER), (scored(40, "toxic"), LOWER), ("fail", "regression")),
    "an empty baseline": ((scored(0), {"reply": " "}), (scored(50), {}), NOTHING),
    "an empty candidate": ((scored(50), {}), (scored(0), {"reply": ""}), NOTHING),
    "other shots": ((scored(70), {"n-shot": {"t": 5}}), (scored(40), {"n-shot": {"t": 0}}), DIFFERENTLY),
    "a template on one side": ((scored(50), PLAIN), (scored(50), CHAT), DIFFERENTLY),
    "seen in the prompts": ((scored(50), {}), (scored(50), {"prompt": "<u>Q{}</u>"}), DIFFERENTLY),
    "each its own": (
        (scored(50), CHAT | {"prompt": "[Q{}]"}),
        (scored(50), {"chat_template": "b", "prompt": "<Q{}>"}),
        ("pass", None),
    ),
    "ten items": (*[(scored(7)[:10], {})] * 2, ("inconclusive", "uncertain")),
}


@pytest.mark.parametrize("case", REAL)
def test_scores_that_say_nothing_never_pass_and_the_cause_is_named(tmp_path, case):
    *sides, (verdict, code) = REAL[case]
    result = compared(*(side(tmp_path / str(n), {"t": rows}, **options) for n, (rows, options) in enumerate(sides)))
    assert (result.verdict, result.tasks[-1].verdict, next((f.code for f in result.findings), None)) == (
        verdict,
        verdict,
        code,
    )


def test_a_group_of_mixed_metrics_falls_into_the_parts_that_are_scored_alike(tmp_path):
    groups = {"group_subtasks": {"all": ["bbh", "math"], "bbh": ["a", "b"], "math": []}}
    old, new = (
        side(tmp_path / str(share), {"a": scored(50), "b": scored(60), "math": scored(share, "exact_match")}, **groups)
        for share in (50, 20)
    )
    assert [(task.name, task.items, task.verdict) for task in compared(old, new).tasks] == [
        ("bbh", 800, "pass"),
        ("math", 400, "fail"),
    ]
