"""`dropgate evaluate`: on published replies, on real vLLM, and on a stand-in for a vendor's faults."""

import json
import lzma
import sys

import pytest

from dropgate.engine.server.bench import Bench
from dropgate.registry.store import Registry
from tests.support.command import SHARED, codes, run, run_json, start
from tests.support.endpoint import endpoint, fairly, judging
from tests.support.real import staged
from tests.support.scripted import scripted_model

pytestmark = pytest.mark.slow
KEY = "sk-never-to-be-stored"


def suite_of(folder, rows, *more, **keys):
    (folder / "ours.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "suite.yaml").write_text(json.dumps({"tasks": [{"name": "ours", "file": "ours.jsonl", **keys}, *more]}))
    return folder / "suite.yaml"


def sums(count):
    return [{"prompt": f"Double {n}.", "answer": 2 * n, "language": "de" if n % 2 else "en"} for n in range(count)]


def doubled(body):
    return 2 * int(body["messages"][-1]["content"].split()[1][:-1])


def evaluate(url, suite, *flags, code=0, model="m", **options):
    return run_json("evaluate", "--url", url, "--model", model, "--suite", suite, *flags, code=code, **options)


def test_a_vendor_is_scored_with_openais_fields_alone_and_its_key_is_kept_nowhere(tmp_path, home):
    def answer(body):
        if len(server.asked) == 3:
            return 429, "slow down"
        return f"<think>7?</think>It is **{doubled(body)}**, in 1 step." if doubled(body) % 4 == 0 else "Nein."

    suite = suite_of(tmp_path, sums(20), "smoke_likelihood", match="number", floor="40%")
    with endpoint(answer) as server:
        first = evaluate(server.url, suite, env={"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{server.url}/"})
        assert ({name for body in server.asked for name in body}, server.keys) == (
            {"model", "messages", "temperature", "max_tokens"},
            {f"Bearer {KEY}"},
        )
        server.answer = lambda body: (401, f"{KEY} is no key") if doubled(body) == 8 else "0"
        broken = evaluate(server.url, suite, "--key-variable=OUR_KEY", code=4, env={"OUR_KEY": KEY})
    (task,) = first["tasks"]
    assert (task["name"], task["score"], task["items_used"], task["unparsed"]) == ("ours", 0.5, 20, 10)
    assert [(each["value"], each["score"]) for each in task["slices"]] == [("de", 0), ("en", 1)]
    assert codes(first, "warn") == {"task-left-out"}
    assert (broken["tasks"], "OUR_KEY" in broken["next_step"], KEY in json.dumps(broken)) == ([], True, False)
    assert not [path for path in home.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert "running server" in run_json("promote", first["run_id"], code=2)["error"]
    assert Registry().models.slots() == []
    assert "language: de" in next(home.rglob(f"{first['run_id']}/artifacts/report.html")).read_text()


def test_stored_replies_are_graded_again_and_verdicts_are_stored(tmp_path, home):
    def answer(body):
        return f"Twice that is {doubled(body)}" if doubled(body) % 4 else str(doubled(body))

    with endpoint(answer) as server, endpoint(judging(fairly)) as judge:
        exact = evaluate(server.url, suite_of(tmp_path, sums(40), match="exact"), "--body", '{"temperature": null}')
        assert "temperature" not in server.asked[0]
        suite = suite_of(tmp_path, sums(40), match="judge", judge={"url": judge.url, "model": "j", "rubric": "Right."})
        judged = evaluate(server.url, suite, "--reuse", "--body", '{"temperature": null}')
        assert (exact["tasks"][0]["score"], judged["tasks"][0]["score"], len(server.asked)) == (0.5, 1, 40)
        again = evaluate(server.url, suite)
        assert (again["tasks"][0]["score"], len(server.asked), len(judge.asked)) == (1, 80, 46)
    assert "I have read it." in next(home.rglob(f"{judged['run_id']}/artifacts/items.jsonl")).read_text()
    compared = run_json("compare", judged["run_id"], exact["run_id"], "--drop-points", 10, code=0)
    assert ("graded-again" in codes(compared), compared["difference_points"]) == (True, 0)


@pytest.mark.parametrize("url", ["host:8000/v1", "http://host:8000", "http://me:secret@host/v1", "http://host:x/v1"])
def test_a_bad_address_is_refused(url):
    result = run("evaluate", "--url", url, "--model", "m")
    assert (result.returncode, "secret" in result.stderr) == (2, False)


@pytest.mark.skipif(not (SHARED / "replies").exists(), reason="../shared/replies is absent")
def test_published_replies_get_their_publishers_score_and_can_be_compared(tmp_path):
    replies = SHARED / "replies/mmlu-pro.jsonl.xz"
    with lzma.open(replies, "rt") as lines:
        rows = [row for row in map(json.loads, lines) if row["model"] == "DeepSeek-Coder-V2"]
    for row in rows:
        options = (f"{letter}. {text}" for letter, text in zip("ABCDEFGHIJ", row["options"], strict=False))
        row["prompt"] = "\n".join([row["question"], *options])
    suite = suite_of(tmp_path, rows, match="choice")
    with start(SHARED / "replies/replay.py", replies, program=sys.executable) as server:
        try:
            url = server.stdout.readline().strip()
            boxing, plain = (
                evaluate(url, suite, model=m) for m in ("DeepSeek-Coder-V2", "Meta-Llama-3_1-70B-Instruct")
            )
        finally:
            server.kill()
    assert [round(100 * each["tasks"][0]["score"]) for each in (boxing, plain)] == [63, 63]
    assert (
        "set --drop-points to" in run_json("compare", plain["run_id"], boxing["run_id"], code=3)["findings"][0]["fix"]
    )
    assert run_json("compare", plain["run_id"], boxing["run_id"], "--drop-points", 8, code=0)["items"] == len(rows)


@pytest.mark.long
def test_real_vllm_as_the_server_and_as_a_judge_too_weak_to_be_believed(tmp_path, site):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
    likelihood = {"name": "smoke_likelihood", "items": 2}
    chains = {"name": "tool_chains", "items": 3, "blocking": False}  # The scripted model gets none right.
    site("slots: {default: {needs: {tools: true, context: 4096}, sampling: {thinking_tokens: 24}}}")
    (model := scripted_model(tmp_path / "model")).edit("config.json", max_position_embeddings=4096)
    launch = staged(model.folder)[-1]
    with Bench(tmp_path) as bench:
        assert bench.boot(launch) is None
        url, options = f"{bench.endpoint.url}/v1", {"model": "candidate", "env": {"OPENAI_API_KEY": bench.endpoint.key}}
        options["env"]["OPENAI_BASE_URL"] = url
        suite = suite_of(tmp_path, [{"messages": turns, "answer": 4}], likelihood, chains, match="number")
        ours, scored, chained = evaluate(url, suite, **options)["tasks"]
        assert (ours["score"], scored["score"] > 1, chained["items_used"]) == (1, True, 3)
        judge = {
            "url": url,
            "model": "candidate",
            "rubric": "Right.",
            "key_variable": "OPENAI_API_KEY",
            "max_tokens": 32,
        }
        refused = evaluate(url, suite_of(tmp_path, sums(2), match="judge", judge=judge), code=4, **options)
    assert "gave no verdict" in refused["reason"]
