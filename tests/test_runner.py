"""The runner and the client under faults, which a stand-in server injects. test_parity.py has the real engine."""

import asyncio
import random
import re
from contextlib import nullcontext
from itertools import groupby

import pytest
from aiohttp import test_utils, web

from dropgate.config.catalogue import GpuSpec
from dropgate.config.flags import Flags
from dropgate.engine.candidate import Candidate, Sampling
from dropgate.engine.client import api as client_module
from dropgate.engine.client import remote
from dropgate.engine.client.api import Client, Endpoint
from dropgate.engine.client.responses import Completion
from dropgate.engine.install.environment import Engine
from dropgate.errors import EngineLostError, InfrastructureError, RequestRefusedError
from dropgate.evaluation.cache import ResponseCache, cache_key
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.runner import loop
from dropgate.evaluation.runner.loop import Tally
from dropgate.evaluation.runner.ordering import AHEAD_SHARE, prefixes_together
from dropgate.evaluation.runner.sender import RemoteSender, Sender, reply_from
from dropgate.evaluation.suite import Suite
from dropgate.gate.suite import Gate
from dropgate.hardware.machine import Machine
from tests.support.endpoint import endpoint

CANDIDATE = Candidate(
    model="m", digest="d", engine=Engine(package="vllm", version="0.35.0"), flags=Flags.of(max_model_len=512)
)


@pytest.fixture(scope="module")
def workload():
    suite = Suite.model_validate({"tasks": [{"name": "smoke_arithmetic", "floor": 0.5}]})
    return build_workload(suite, chat=True, context_tokens=512)


def evaluate(workload, fault, stop_on="nothing"):
    """The server adds rightly, unless `fault(number of the request)` gives a status, a reply or `hang`."""
    asked, evidence = [], ResponseCache("key")
    tally = Tally(workload, Gate(workload.rules, stop_on=stop_on), evidence.replies())

    async def chat(request):
        asked.append(body := await request.json())
        injected = fault(len(asked))
        if injected == "hang":
            await asyncio.sleep(60)
        if isinstance(injected, int):
            return web.json_response({"error": {"message": "injected"}}, status=injected)
        total = sum(map(int, re.findall(r"\d", body["messages"][0]["content"])))
        choice = {"message": {"content": str(total)}, "finish_reason": "stop"} | (injected or {})
        return web.json_response({"choices": [choice], "usage": {"completion_tokens": 1}})

    async def main():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", chat)
        async with test_utils.TestServer(app) as server, Client(Endpoint(str(server.make_url("")), "key")) as client:
            await loop.run(tally, Sender(client, CANDIDATE, 0).ask, evidence, 8)

    asyncio.run(main())
    return tally.gate.results()[0], asked


def test_every_sampling_field_is_sent(workload):
    _, asked = evaluate(workload, lambda _: None)
    assert asked[0].keys() >= {*Sampling().for_request(), "max_tokens", "stop"}


@pytest.mark.parametrize("failure", [500, 429, {"finish_reason": "abort"}])
def test_a_failed_request_is_tried_again_and_never_scored(workload, failure):
    result, _ = evaluate(workload, lambda number: failure if number % 20 == 1 else None)
    assert (result.score, result.items_used) == (1, 48)


def test_a_request_that_keeps_failing_ends_the_run_and_loses_nothing(workload):
    with pytest.raises(RequestRefusedError, match="injected"):
        evaluate(workload, lambda number: 500 if number > 30 else None)
    result, asked = evaluate(workload, lambda _: None)
    assert (result.score, len(asked)) == (1, 18)


def test_an_engine_that_hangs_is_noticed(workload, monkeypatch):
    monkeypatch.setattr(client_module, "STALL_S", 0.2)
    with pytest.raises(EngineLostError, match="no token"):
        evaluate(workload, lambda _: "hang")


def test_a_broken_model_is_stopped_early_and_its_empty_replies_are_counted(workload):
    result, asked = evaluate(workload, lambda _: {"message": {"content": None}, "finish_reason": "length"}, "fail")
    assert (result.verdict, result.cause) == ("fail", "below-floor")
    assert result.cut == result.empty == result.items_used < 12
    assert evaluate(workload, lambda _: 500, "fail") == (result, [])
    assert asked


def about_documents(reply_tokens, documents=40):
    asked = [(document, question) for document in range(documents) for question in range(5)]
    return [
        Request("generate_until", f"{document:03}" * 10_000 + f" {question}?", options={"max_gen_toks": reply_tokens})
        for document, question in random.Random(0).sample(asked, len(asked))
    ]


def test_questions_on_one_long_document_are_sent_together():
    sent = list(prefixes_together(requests := about_documents(16)))
    assert sorted(request.key for request in sent) == sorted(request.key for request in requests)
    assert len(list(groupby(request.text[:3] for request in sent))) == 40


def test_but_not_so_far_ahead_that_an_early_stop_wastes_much():
    sent = list(prefixes_together(requests := about_documents(50_000)))
    assert sent != requests
    assert all(sent.index(request) <= (1 + 1.1 * AHEAD_SHARE) * place + 1 for place, request in enumerate(requests))


def test_a_prefix_that_stays_cached_moves_nothing():
    assert list(prefixes_together(requests := about_documents(16, documents=3))) == requests


THOUGHT = "First I add the two numbers, then I check the result against an estimate"


@pytest.mark.parametrize(
    ("completion", "text", "cut"),
    [
        ({"text": "4", "reasoning": "STOP 5", "finish_reason": "stop"}, "4", ""),
        ({"text": "<think>STOP 5</think>\n4 STOP 6", "finish_reason": "length"}, "4 ", ""),
        ({"text": "", "reasoning": THOUGHT, "finish_reason": "length"}, "", "thinking"),
        ({"text": "<mm:think>5?</mm:think>4", "finish_reason": "stop"}, "4", ""),
        ({"text": "4 <reasoning>2+2</reasoning>", "finish_reason": "stop"}, "4 <reasoning>2+2</reasoning>", ""),
        ({"text": f"<think>{THOUGHT}", "finish_reason": "length"}, "", "thinking"),
        ({"text": "", "reasoning": "Wait, no. " * 300, "finish_reason": "length"}, "", "answer"),
        ({"text": "It is", "reasoning": THOUGHT, "finish_reason": "length"}, "It is", "answer"),
    ],
)
def test_where_a_reasoning_models_reply_was_cut(completion, text, cut):
    reply = reply_from(Completion(**completion), ["STOP"], reasons=True)
    assert (reply.text, reply.cut) == (text, cut)


def test_evidence_is_kept_apart_by_everything_that_shapes_answers():
    machine = Machine(name="a", gpu="h200", spec=GpuSpec(memory_gib=1, compute_capability=9), driver="590")
    changes = [{"digest": "e"}, {"flags": Flags.of(max_model_len=513)}, {"sampling": Sampling(seed=1)}, {"chat": False}]
    changes.append({"engine": Engine(package="vllm", version="0.34.0")})
    keys = [cache_key(CANDIDATE.model_copy(update=change), machine) for change in ({}, *changes)]
    keys += [cache_key(CANDIDATE, machine.model_copy(update=change)) for change in ({"gpu": "b200"}, {"driver": "595"})]
    assert len(set(keys)) == len(keys)
    assert (
        cache_key(CANDIDATE.model_copy(update={"model": "a/copy"}), machine.model_copy(update={"name": "b"})) == keys[0]
    )


@pytest.mark.parametrize(
    ("message", "thinking_tokens", "reply"),
    [
        ({"content": "", "ends": "length"}, 0, Reply(cut="thinking")),
        ({"content": f"{THOUGHT}: 4", "ends": "length"}, 99, Reply(cut="thinking")),
        ({"content": "It is", "ends": "length"}, 0, Reply(text="It is", cut="answer")),
        ({"content": [{"type": "thinking"}, {"type": "text", "text": "4 \ud83d"}]}, 0, Reply(text="4 ?")),
        ({"content": None, "ends": "insufficient_system_resource"}, 0, None),
    ],
)
def test_what_a_vendors_reply_is_taken_for(workload, monkeypatch, message, thinking_tokens, reply):
    monkeypatch.setattr(remote, "ATTEMPTS", 1)
    request = workload.tasks["smoke_arithmetic"].items[0].requests[0]
    with endpoint(lambda _: message) as server, nullcontext() if reply else pytest.raises(InfrastructureError):
        client = remote.Remote(server.url, "m", None)
        sender = RemoteSender(client, Sampling(thinking_tokens=thinking_tokens), 512, 0)
        assert client.run(lambda _: sender.ask(request)) == reply
