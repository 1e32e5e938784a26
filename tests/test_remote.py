"""`evaluate` against servers that misbehave, and what it sends to any server."""

import json
import threading
import time
from email.utils import formatdate

import pytest

from dropgate.config.site import Site
from dropgate.engine.client import api as client
from dropgate.engine.client import remote
from dropgate.engine.client.remote import usual_key_variable
from dropgate.engine.client.responses import read_completion, refusal
from dropgate.errors import RequestRefusedError
from dropgate.pipeline.remote import Order, score_server
from tests.support.command import codes, run_json
from tests.support.endpoint import endpoint

TOOLS = [{"type": "function", "function": {"name": "ship", "parameters": {}}}]


def body(content, ends="stop", tokens=None, **more):
    usage = {} if tokens is None else {"usage": {"completion_tokens": tokens}}
    return json.dumps({"choices": [{"message": {"content": content}, "finish_reason": ends}], **usage, **more}).encode()


def number(asked):
    return int(asked["messages"][-1]["content"].split()[1])


def echoes(count):
    return [{"prompt": f"Say {n}", "answer": n} for n in range(count)]


@pytest.fixture
def score(tmp_path, one_database, monkeypatch):
    monkeypatch.setattr(client.Client, "_pause_s", lambda *_: 0)

    def score(server, rows, task=(), **order):
        (tmp_path / "ours.jsonl").write_text("\n".join(map(json.dumps, rows)))
        suite = {"tasks": [{"name": "ours", "file": "ours.jsonl", **dict(task)}]}
        (tmp_path / "suite.yaml").write_text(json.dumps(suite))
        return score_server(Order(server.url, "m", {}, str(tmp_path / "suite.yaml"), **order), Site())

    return score


@pytest.mark.parametrize(
    "said",
    [
        body(None, None),
        body("", None, 0),
        body(None, "stop", 0),
        body("", "length", 0),
        body("I was sayi", "content_filter", 3),
        b'{"choices": []}',
        b'{"error": {"message": "overloaded", "code": 503}}',
        b'{"error": "overloaded"}',
        b'{"object": "error", "message": "overloaded"}',
        b'{"choices": [{"error": {"message": "overloaded"}}]}',
        b"null",
    ],
)
def test_what_the_server_did_not_generate_is_no_reply(said):
    with pytest.raises(RequestRefusedError, match="overloaded" if b"overloaded" in said else "it"):
        read_completion(said, "it")


@pytest.mark.parametrize("said", [body("", "stop", 1), body(None, "stop", 1), body(None, "length", 64)])
def test_a_model_that_ends_with_nothing_said_has_replied(said):
    assert read_completion(said, "it").text == ""


def test_retry_after_may_be_a_date_by_the_servers_clock():
    def wait_s(after, **headers):
        return refusal(429, {"Retry-After": after, **headers}, b"", "it").retry_after_s

    assert wait_s(formatdate(1020, usegmt=True), Date=formatdate(1000, usegmt=True)) == 20
    assert wait_s(formatdate(time.time() + 600, usegmt=True)) == pytest.approx(600, abs=60)
    assert [wait_s(after) for after in ("7", "1.5", "soon", "")] == [7, 1.5, 0, 0]


@pytest.mark.parametrize(
    ("url", "base", "sent"),
    [
        ("https://api.openai.com/v1", "", True),
        ("https://eu.api.openai.com/v1", "http://ours/v1", True),
        ("http://api.openai.com/v1", "", False),
        ("https://api.openai.com.example.org/v1", "", False),
        ("https://Ours.example.org/v1", "https://ours.example.org:443/v1/", True),
        ("http://ours:8001/v1", "http://ours:8000/v1", False),
        ("http://127.0.0.1:8000/v1", "", False),
    ],
)
def test_openais_key_goes_only_to_openai_or_its_stand_in(monkeypatch, url, base, sent):
    monkeypatch.setenv("OPENAI_BASE_URL", base)
    assert usual_key_variable(url) == ("OPENAI_API_KEY" if sent else None)


@pytest.mark.slow
def test_a_server_that_wants_a_key_is_not_given_openais(score, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai-alone")
    with endpoint(lambda _: (401, "no key")) as server:
        refused = score(server, echoes(2))
    assert (server.keys, refused.verdict, "--key-variable" in refused.next_step) == ({None}, "error", True)
    assert (
        "UNSET is not set"
        in run_json("evaluate", f"--url={server.url}", "--model=m", "--key-variable=UNSET", code=2)["error"]
    )


@pytest.mark.slow
def test_a_rows_own_fields_are_sent(score):
    own = {"tools": TOOLS, "tool_choice": "required", "temperature": 0.7, "seed": 3, "stop": "\n", "top_k": 5}
    own |= {"response_format": {"type": "json_object"}, "max_completion_tokens": 9}
    with endpoint(lambda _: "0") as server:
        outcome = score(server, [echoes(1)[0] | own | {"extra_body": {"priority": 1}, "stream": True}])
    sent = {name: value for name, value in server.asked[0].items() if name not in ("model", "messages")}
    assert sent == own | {"priority": 1, "stop": ["\n"]}
    assert outcome.findings[0].message.endswith("Ignored: stream.")


@pytest.mark.slow
def test_a_model_that_never_calls_is_under_its_floor_and_nothing_right_is_no_pass(score):
    rows = [{"prompt": f"Ship {n}", "tools": TOOLS, "answer": {"name": "ship"}} for n in range(20)]
    with endpoint(lambda _: "I would rather not.") as server:
        floored, bare = (score(server, rows, {"match": "json", **floor}) for floor in ({"floor": 0.5}, {}))
    assert (floored.verdict, floored.tasks[0].unparsed) == ("fail", 0)
    assert (bare.verdict, codes(bare.findings, "hold")) == ("inconclusive", {"nothing-right"})


@pytest.mark.slow
@pytest.mark.parametrize("fault", [body(None, None), b'{"error": {"message": "overloaded"}}'])
def test_a_passing_fault_is_asked_again_and_a_lasting_one_names_its_item(score, fault):
    with endpoint(lambda asked: fault if len(server.asked) == 3 else str(number(asked))) as server:
        assert score(server, echoes(8), concurrency=1).tasks[0].score == 1
        server.answer = lambda asked: fault if number(asked) == 5 else str(number(asked))
        broken = score(server, echoes(8))
    assert (broken.verdict, broken.tasks, "ours.jsonl, line 6" in broken.reason) == ("error", (), True)


@pytest.mark.slow
def test_an_item_that_is_too_long_is_named_with_advice_that_a_file_can_follow(score):
    with endpoint(lambda asked: (400, "maximum context length is 9") if number(asked) == 1 else "0") as server:
        broken = score(server, echoes(3))
    assert "ours.jsonl, line 2" in broken.reason
    assert "max_tokens" in broken.next_step and "fewshot" not in broken.next_step


@pytest.mark.slow
def test_a_request_that_hangs_is_told_of_and_sent_again(score, monkeypatch, caplog):
    monkeypatch.setattr(remote, "LEAST_WAIT_S", 1)
    over, hangs = threading.Event(), [True]

    def answer(asked):
        if number(asked) == 2 and hangs and hangs.pop():
            over.wait()
        return str(number(asked))

    with endpoint(answer) as server, caplog.at_level("INFO", "dropgate"):
        try:
            assert score(server, echoes(4), {"max_tokens": 1}).tasks[0].score == 1
            assert "got no reply" in caplog.text
            hangs += [True] * remote.TRIES_AT_SILENCE
            broken = score(server, echoes(4), timeout_s=1)
        finally:
            over.set()
    assert (broken.verdict, "line 3" in broken.reason, "no reply in 3 tries" in broken.reason) == ("error", True, True)


@pytest.mark.slow
def test_replies_of_two_models_earn_no_verdict_even_across_a_resume(score):
    with endpoint(lambda asked: body(str(number(asked)), model="old")) as server:
        assert score(server, echoes(5)).verdict == "pass"
        server.answer = lambda _: body("none", model="new")
        mixed = score(server, echoes(20), {"floor": 0.9}, reuse=True)
    assert (mixed.verdict, mixed.reason) == (
        "inconclusive",
        "The replies came from more than one model: new (15), old (5).",
    )


@pytest.mark.slow
def test_stored_replies_outlast_another_suite_and_a_run_that_got_none(score):
    with endpoint(lambda asked: (400, "down") if len(server.asked) > 28 else str(number(asked))) as server:
        assert score(server, echoes(30), concurrency=1).verdict == "error"
        assert score(server, echoes(30), concurrency=1).verdict == "error"
        server.answer = lambda asked: str(number(asked))
        score(server, [{"prompt": "Say 99", "answer": 99}])
        server.asked.clear()
        assert (score(server, echoes(30), reuse=True).tasks[0].score, len(server.asked)) == (1, 2)


@pytest.mark.parametrize(
    "said",
    [
        *(body(None, ends) for ends in ("stop", "unknown", "null", "tool_calls", "length")),
        body("", "stop", 0),
        body("", "unknown"),
        b'{"choices": [{"finish_reason": "stop"}]}',
        b"[" * 100_000,
    ],
    ids=lambda said: said[:80].decode(),
)
def test_a_finish_reason_alone_is_no_reply(said):
    with pytest.raises(RequestRefusedError):
        read_completion(said, "it")


@pytest.mark.parametrize("said", [body("", "stop", 1), body(None, "stop", 1), body("", "stop")])
def test_an_end_of_sequence_at_once_is_the_models_reply(said):
    assert read_completion(said, "it").text == ""


@pytest.mark.slow
def test_neither_a_call_written_as_text_nor_endless_brackets_pass(score):
    rows = [{"prompt": f"Ship {n}", "tools": TOOLS, "answer": {"name": "ship"}} for n in range(3)]
    with endpoint(lambda _: '{"name":"ship","arguments":"{}"}') as server:
        assert score(server, rows, {"match": "json"}).tasks[0].score == 0
        server.answer = lambda _: b"[" * 100_000
        assert score(server, echoes(2)).verdict == "error"
