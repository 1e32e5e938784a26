"""The probes against real vLLM and its real parsers, serving a scripted model."""

import asyncio
import urllib.error
import urllib.request
from dataclasses import replace

import numpy as np
import psutil
import pytest

from dropgate.engine.client.api import Client
from dropgate.engine.install.environment import installed_packages
from dropgate.engine.install.support import read_support, support_of
from dropgate.engine.server.bench import Bench
from dropgate.errors import TooLongError
from dropgate.evaluation.dataset.workload import build_workload
from dropgate.evaluation.requests import Request
from dropgate.evaluation.runner.sender import Sender
from dropgate.evaluation.suite import Suite
from dropgate.probes import prompts as prompt_probes
from dropgate.probes import replies as reply_probes
from dropgate.probes import sight
from dropgate.probes import skills as skill_probes
from dropgate.probes.rounds import run_probes
from dropgate.probes.subject import Subject
from dropgate.template.conversations import user
from tests.support.checking import serious
from tests.support.real import staged
from tests.support.scripted import POISON, scripted_model

pytestmark = pytest.mark.slow
SITE = "slots: {default: {needs: {tools: true, json_schema: true, reasoning: true}, sampling: {thinking_tokens: 24}}}"


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    (folder / "site.yaml").write_text(SITE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DROPGATE_SITE", str(folder / "site.yaml"))
        job, inspection, _, launch = staged(scripted_model(folder / "model", poisoned=True))
    with Bench(folder) as bench:
        assert bench.boot(launch) is None
        yield bench, Subject(launch.candidate, inspection.rendering, job.settings.slot.needs), launch


@pytest.fixture
def live(booted):
    """One test leaves the bench without an engine."""
    bench, subject, launch = booted
    assert bench.running or bench.boot(launch) is None
    return bench, subject


def probe(live, function, client_class=Client, **changes):
    bench, subject = live

    async def work():
        async with client_class(bench.endpoint) as client:
            return await function(client, replace(subject, **changes))

    return serious(asyncio.run(work()))


def in_mode(mode):
    class Steered(Client):
        async def chat(self, messages, **options):
            return await super().chat(messages, **options | {"chat_template_kwargs": {"mode": mode}})

    return Steered


def test_the_chosen_parsers_pass_every_probe(live):
    assert "--reasoning-parser deepseek_r1 --tool-call-parser hermes" in str(live[1].candidate.flags)
    assert probe(live, run_probes) == set()


def test_the_engine_listens_on_loopback_and_wants_its_key(live):
    url = live[0].endpoint.url
    listening = [
        c.laddr for child in psutil.Process().children(True) for c in child.net_connections() if c.status == "LISTEN"
    ]
    assert int(url.rpartition(":")[2]) in {address.port for address in listening}
    assert {address.ip for address in listening} <= {"127.0.0.1", "::1"}
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{url}/v1/models")


def test_the_shipped_list_of_architectures_is_the_engines_own(live):
    engine = live[1].candidate.engine
    assert read_support(installed_packages(engine), engine.version) == support_of(engine)


@pytest.mark.parametrize(
    ("function", "mode", "finding"),
    [
        (reply_probes.replies_sound, "runs on", "block never-stops"),
        (reply_probes.replies_sound, "ponders", "hold cut-while-reasoning"),
        (reply_probes.replies_sound, "loops", "block degenerate-output"),
        (reply_probes.replies_sound, "empty", "block empty-replies"),
        (reply_probes.replies_sound, "marker", "block marker-leaks"),
        (reply_probes.replies_sound, "tags", "block thinking-leaks"),
        (skill_probes.calls_tools, "bad call", "block no-tool-call"),
        (skill_probes.calls_tools, "call runs on", "block tool-end-not-stop"),
        (skill_probes.calls_tools, "forgets", "block tool-result-ignored"),
        (skill_probes.follows_schema, "forgets", "block schema-not-followed"),
        (prompt_probes.served_prompts, "loops", "block served-ids-differ"),
    ],
)
def test_a_misbehaving_model_is_caught(live, function, mode, finding):
    assert probe(live, function, in_mode(mode)) == {finding}


def test_a_stream_that_loses_text_is_caught(live):
    class Lossy(Client):
        async def chat_streamed(self, messages, **options):
            reply = await super().chat_streamed(messages, **options)
            return reply.model_copy(update={"text": reply.text[1:]})

    assert probe(live, reply_probes.streams_alike, Lossy) == {"block streaming-differs"}


def with_tokenizer(live, **facts):
    rendering = live[1].rendering
    return rendering.model_copy(update={"tokenizer": rendering.tokenizer.model_copy(update=facts)})


def test_a_second_bos_in_the_served_ids_is_caught(live):
    class Doubling(Client):
        async def tokenize_chat(self, messages, **options):
            return [1, *await super().tokenize_chat(messages, **options)]

    rendering = with_tokenizer(live, bos_id=1)
    assert probe(live, prompt_probes.served_prompts, Doubling, rendering=rendering) == {"block double-bos"}


def test_a_missing_bos_blocks_only_if_the_model_needs_it(live):
    class Dependent(Client):
        async def logprobs(self, ids):
            return [(logprob - 3 * (ids[0] != 3), top) for logprob, top in await super().logprobs(ids)]

    rendering = with_tokenizer(live, bos="<s>", bos_id=3, adds_bos=True)
    assert probe(live, prompt_probes.bos_matters, rendering=rendering) == set()
    assert probe(live, prompt_probes.bos_matters, Dependent, rendering=rendering) == {"block missing-bos"}


def test_prompts_that_vllm_writes_itself_are_searched_for_every_turn(live):
    class Forgetful(Client):
        async def tokenize_chat(self, messages, **options):
            return await super().tokenize_chat(messages[-1:], **options)

    assert probe(live, prompt_probes.served_prompts, native=True) == set()
    assert probe(live, prompt_probes.served_prompts, Forgetful, native=True) == {"block turn-dropped"}


def answered(live, request):
    bench, subject = live
    return bench.use(lambda client: Sender(client, subject.candidate, 0).ask(request))


def test_thinking_is_not_graded_and_stop_strings_fire_only_in_the_answer(live):
    options = {"until": ["Question:"], "do_sample": False, "max_gen_toks": 8}
    reply = answered(live, Request("generate_until", messages=(user("2 + 2?"),), options=options))
    assert (reply.text, reply.cut) == ("It is 4. ", "")


def test_the_budget_shrinks_to_the_room_left_and_a_prompt_is_never_cut(live):
    options = {"until": [], "do_sample": False, "max_gen_toks": 8}
    assert answered(live, Request("generate_until", messages=(user("#" * 2010),), options=options)).text.startswith(
        "It is 4."
    )
    with pytest.raises(TooLongError, match="context holds 2,048"):
        answered(live, Request("generate_until", messages=(user("#" * 2100),), options=options))


def test_the_tool_task_scores_the_calls_that_vllm_parses(live):
    suite = Suite.model_validate({"tasks": [{"name": "tool_calling", "items": 1}]})
    task = build_workload(suite, chat=True, context_tokens=2048).tasks["tool_calling"]
    reply = answered(live, task.items[0].requests[0])
    score = task.items[0].harness_task.process_results
    assert score({"tool": "get_weather", "arguments": '{"city": "paris"}'}, [reply.text]) == {"acc": 1}
    assert score({"tool": "get_weather", "arguments": '{"city": "Oslo"}'}, [reply.text]) == {"acc": 0}
    assert score({"tool": "", "arguments": "{}"}, [reply.text]) == {"acc": 0}


def test_a_model_that_takes_no_images_is_told_from_vllms_refusal(live):
    assert probe(live, sight.sees_images) == {"block images-refused"}
    assert not live[0].use(sight.takes_images)


def test_nan_in_the_output_is_the_models_fault(live):
    class Poisoned(Client):
        async def tokenize(self, text, *, special):
            return await super().tokenize(POISON + text, special=special)

    assert probe(live, reply_probes.numbers_finite, Poisoned) == {"block non-finite-output"}


@pytest.mark.long
def test_a_boot_that_the_model_breaks_is_a_finding_that_quotes_the_cause(live, tiny):
    tiny.retensor({"model.stowaway.weight": np.ones(4, np.float16)})
    finding = live[0].boot(staged(tiny)[3])
    assert (finding.code, finding.severity) == ("boot-failed", "block")
    assert "stowaway" in finding.message
