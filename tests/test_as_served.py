"""On real vLLM: its sampling defaults, a row's own format, and a crash that no request meets."""

import ast
import json
import re

import psutil
import pytest

from dropgate.engine.candidate import NEUTRAL_SAMPLING
from dropgate.engine.server.bench import Bench
from dropgate.evaluation.runner.sender import Sender
from dropgate.pipeline.stages.sampling import served_sampling
from tests.support.command import wait_for
from tests.support.real import staged
from tests.support.scripted import scripted_model, scripted_slot

pytestmark = pytest.mark.slow


def test_one_engine_from_its_boot_to_its_crash(home, site, tmp_path):
    slot = scripted_slot(home, sampling={"thinking_tokens": 24, "top_k": 7, "presence_penalty": 0.25})
    site(json.dumps({"slots": {"default": slot}}))
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": {"sum": 4}}}}
    rows = [{"prompt": "Sum?", "answer": {"sum": 4}, **own} for own in ({}, {"response_format": form})]
    (home / "items.json").write_text(json.dumps(rows))
    (home / "suite.yaml").write_text("tasks: [{name: sums, file: items.json, match: json}]")
    model = scripted_model(tmp_path / "model")
    model.edit("generation_config.json", do_sample=True, temperature=0.7, top_k=20, repetition_penalty=1.1)
    _, _, workload, launch = staged(model)
    with Bench(tmp_path, on_crash=lambda *_: None) as bench:
        assert bench.boot(launch) is None
        logged = re.search(r"have been overridden by .*: `(\{.*\})`", (tmp_path / "engine.log").read_text())
        served = served_sampling(launch.checkpoint, launch.candidate.flags)
        assert served == NEUTRAL_SAMPLING | ast.literal_eval(logged[1])
        assert served.items() <= launch.candidate.sampling.model_dump().items() | {("top_p", 1)}

        async def replies(client):
            requests = (item.requests[0] for item in workload.tasks["sums"].items)
            return {each.key: await Sender(client, launch.candidate, 0).ask(each) for each in requests}

        answered = bench.use(replies)
        assert [workload.tasks["sums"].score(index, answered).value for index in (0, 1)] == [0, 1]

        next(each for each in psutil.Process().children(True) if each.name().startswith("VLLM::")).kill()
        wait_for(lambda: bench._server.crashed, 120)
    assert len(bench.crashes) == 1
