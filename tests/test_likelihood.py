"""How likelihoods are asked and read, against a stand-in. test_parity.py holds the values against real vLLM."""

import asyncio

import pytest
from aiohttp import test_utils, web

from dropgate.engine.client.api import Client, Endpoint
from dropgate.errors import RequestRefusedError
from dropgate.evaluation.requests import Request
from dropgate.evaluation.runner.likelihood import Likelihoods


def ids_of(text):
    return [int(word) for word in text.split()]


def scored(pairs, change=lambda choice: choice):
    """Each word is a token, whose log-probability is minus itself. Choices come back last first."""
    asked = []

    async def answer(request):
        body = await request.json()
        if request.path == "/tokenize":
            return web.json_response({"tokens": ids_of(body["prompt"])})
        asked.append(body["prompt"])
        choices = [
            {
                "index": index,
                "prompt_token_ids": ids,
                "prompt_logprobs": [None, *({token: {"logprob": -token, "rank": token}} for token in ids[1:])],
            }
            for index, ids in enumerate(map(ids_of, body["prompt"]))
        ]
        return web.json_response({"choices": [*map(change, reversed(choices))]})

    async def main():
        app = web.Application()
        app.router.add_post("/{path:.*}", answer)
        async with test_utils.TestServer(app) as server, Client(Endpoint(str(server.make_url("")), "")) as client:
            ask = Likelihoods(client, 100, 0).ask
            return await asyncio.gather(*(ask(Request("loglikelihood", text, continuation=end)) for text, end in pairs))

    return [(reply.logprob, reply.greedy) for reply in asyncio.run(main())], asked


def test_an_items_endings_go_in_one_call_and_each_gets_its_own_score():
    replies, asked = scored([("7 8", " 1 1"), ("9", " 4 5"), ("7 8", " 2 3 4"), ("7 8 ", "1 2")])
    assert replies == [(-2, True), (-9, False), (-9, False), (-3, False)]
    assert sorted(asked) == [["7 8 1 1", "7 8 2 3 4", "7 8 1 2"], ["9 4 5"]]


def test_a_null_is_no_score():
    nulls = [None, {"1": {"logprob": None, "rank": 1}}, {"1": {"logprob": -1, "rank": 1}}]
    with pytest.raises(RequestRefusedError, match="not a number"):
        scored([("7", " 1 1")], lambda choice: choice | {"prompt_logprobs": nulls})


def test_an_ending_that_the_engine_gave_up_on_is_no_score():
    with pytest.raises(RequestRefusedError, match="abort"):
        scored([("7", " 1 1"), ("7", " 1 2")], lambda each: each | {"finish_reason": "abort" * each["index"]})


def test_a_server_that_ignores_the_field_is_not_taken_for_a_lost_one():
    with pytest.raises(TypeError, match="does not score a prompt as vLLM does"):
        scored([("7", " 1 1")], lambda _: {"text": "hello"})
