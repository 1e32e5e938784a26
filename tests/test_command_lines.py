"""Every kind of command line that dropgate builds for a GPU, through vLLM's own parser."""

import json
import shlex
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dropgate.config.site import EngineChoice
from dropgate.engine.arithmetic import flags_to_match
from dropgate.engine.candidate import Candidate
from dropgate.engine.install.environment import choose_engine, ensure_environment
from dropgate.engine.server.process import arguments
from dropgate.evaluation.size import Size
from dropgate.pipeline.request import plan_job
from dropgate.pipeline.stages.fitting import fit
from dropgate.pipeline.stages.inspection import inspect, resolve
from dropgate.pipeline.stages.placement import launch_of
from dropgate.registry.runs.presentation import serve_command
from dropgate.runtime.processes import child_environment
from tests.support.command import ROOT
from tests.support.nvml import fake_gpus
from tests.support.records import passed
from tests.support.scripted import scripted_model
from tests.support.tiny import CHATML, hollow_llama_70b

pytestmark = pytest.mark.slow
BLACKWELL = ("NVIDIA RTX PRO 6000 Blackwell", 1, 97887, (12, 0), False)
PRODUCTION = "hosts: {prod: {role: production, gpu: h100-nvl, cards: 2, link: nvlink}}\n"


@pytest.mark.parametrize("on_cpu", [True, pytest.param(False, marks=pytest.mark.long)])
def test_vllms_parser_accepts_them_all(site, monkeypatch, tmp_path, on_cpu):
    large, scripted, quantised = (
        make(tmp_path / str(n)) for n, make in enumerate((hollow_llama_70b, scripted_model, scripted_model))
    )
    quantised.edit("config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    (tmp_path / "own.jinja").write_text(CHATML)
    cases = [
        ((), large, "needs: {context: 32K}"),
        (BLACKWELL, large, "needs: {context: 128K}, fallbacks: [-q fp8, --kv-cache-dtype fp8, {min_context: 8k}]"),
        (BLACKWELL, large, "quantize: nvfp4, vllm_args: --gpu-memory-utilization 0.98"),
        (BLACKWELL, scripted, "needs: {tools: true}"),
        (BLACKWELL, scripted, f"vllm_args: --chat-template {tmp_path}/own.jinja"),
        (BLACKWELL, quantised, ""),
    ]
    lines = []
    for cards, model, slot in cases:
        fake_gpus(monkeypatch, *cards)
        site(f"{PRODUCTION}slots: {{chat: {{{slot}}}}}")
        job = plan_job(str(model))
        inspection = inspect(resolve(job.model_ref).value, job.settings).value
        fitted = fit(inspection, job.settings)
        flags = fitted.value.flags.shaping()
        if fitted.value.recipe:
            flags |= flags_to_match(job.settings.machine, job.settings.production, experts=True)
        candidate = Candidate(
            model="a/b", commit="c" * 40, digest="d", engine=job.settings.engine, flags=flags, trust_remote_code=True
        )
        workload = SimpleNamespace(size=Size(longest_scored_tokens=10**6))
        launch = launch_of(candidate, inspection.checkpoint, job.settings, workload, fitted.value.flags.placement())
        lines.append([str(model), *arguments(replace(launch, served_name="chat"), 8000, tmp_path / "own.jinja")])
        outcome = passed("chat", "a/b", serving_flags=fitted.parts[0].serving_flags)
        lines.append(shlex.split(serve_command(outcome, candidate, None, host="127.0.0.1", port=8000))[2:])
    covered = {word for line in lines for word in line}
    assert {"--tensor-parallel-size", "--moe-backend", "--tool-call-parser", "--reasoning-parser"} <= covered
    assert {"--max-num-batched-tokens", "--kv-cache-dtype", "--chat-template", "--model-loader-extra-config"} <= covered
    wrong = ["a/b", "--linear-backend", "no-such"]
    command = [
        ensure_environment(choose_engine(EngineChoice(), on_cpu=on_cpu)),
        "-P",
        ROOT / "tests/support/parse_check.py",
    ]
    env = child_environment({"HF_HUB_OFFLINE": "1"})
    result = subprocess.run(command, input=json.dumps([*lines, wrong]), env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    assert json.loads(result.stdout.splitlines()[-1]) == [wrong], result.stderr[-2000:]
