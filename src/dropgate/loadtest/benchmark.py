"""Finding the served slot, and driving it with vLLM's benchmark."""

import json
import os
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dropgate import paths
from dropgate.config.queues import host_queue
from dropgate.engine.client.api import Endpoint, is_healthy
from dropgate.engine.diagnosis.root_cause import root_cause
from dropgate.engine.install.environment import engine_python
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.lease import check_window
from dropgate.errors import ElsewhereError, InfrastructureError, InputError
from dropgate.evaluation.dataset.prompts import as_text, read_prompts
from dropgate.loadtest.figures import Level, LoadTest, judge_targets
from dropgate.pipeline.settings import Settings
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from dropgate.runtime.processes import API_KEY, Child, child_environment
from dropgate.serving.release import Release, bring_up, prepare_release
from dropgate.serving.service import last_served

SPARE_S = 900
LOG_NAME = "benchmark.log"


@dataclass(frozen=True)
class Target:
    release: Release
    endpoint: Endpoint


def check_host(settings: Settings) -> None:
    here, site = settings.machine, settings.site
    wanted = site.host_of(settings.slot)
    why = "Its speed says nothing of production's, and is never scaled."
    if wanted is None and site.is_fleet:
        raise InputError(f"{here.name} is a {here.role}, and the site has no production host. {why}")
    if wanted and wanted != here.name:
        window = site.hosts[wanted].window
        message, fix = (
            f"{here.name} is a {here.role}, and {settings.slot_name} is served on {wanted}. {why}",
            f"Run it on {wanted}.",
        )
        if window is None:
            raise InputError(message, f"Give {wanted} a window, and run it there.")
        raise ElsewhereError(message, fix, queue=host_queue(wanted), not_before_s=window.span(time.time())[0])
    check_window(here)


def find_target(settings: Settings, url: str | None, registry: Registry, bench: Bench) -> Target:
    """The slot as `serve` has it up, or as `url` does. A machine on its own boots it if nothing serves it."""
    served, key = last_served(settings.slot_name), os.environ.get(API_KEY, "").strip() or "none"
    address = url.rstrip("/").removesuffix("/v1") if url else served and served.url
    if address and is_healthy(endpoint := Endpoint(address, key, settings.slot_name)):
        bench.lease.take(settings.machine, free_share=0)  # So that no other run frees the GPUs under it.
        release = (
            served.release
            if served and not url
            else prepare_release(registry, registry.models.held(settings.slot_name), settings)
        )
        return Target(release, endpoint)
    if url or settings.site.is_fleet:
        fix = f"Start `dropgate serve {settings.slot_name}` or pass --url, and set {API_KEY} if it has a key."
        raise InputError(f"Nothing serves a model named {settings.slot_name} at {address or 'this host'}.", fix)
    release = prepare_release(registry, registry.models.held(settings.slot_name), settings)
    progress.say(f"Nothing serves {settings.slot_name}, so version {release.version} is booted for the test.")
    if problem := bring_up(release, settings, bench, probe=False):
        raise InfrastructureError(problem)
    return Target(release, bench.endpoint)


def drive(settings: Settings, target: Target, levels: list[int], seconds: float, folder: Path) -> LoadTest:
    candidate, load, machine = target.release.candidate, settings.slot.load, settings.machine
    levels = sorted({*levels, *filter(None, [load.targets.concurrency])})
    route = ("openai-chat", "/v1/chat/completions") if candidate.chat else ("openai", "/v1/completions")
    options = {"backend": route[0], "endpoint": route[1], "base-url": target.endpoint.url, "model": settings.slot_name}
    options |= {"tokenizer": str(target.release.folder), "extra-body": json.dumps(candidate.sampling.for_request())}
    options |= {"percentile-metrics": "ttft,itl,e2el", "metric-percentiles": "50,99", "dataset-name": "custom"}
    job = {
        "arguments": [f"--{name}={value}" for name, value in options.items()]
        + ["--disable-tqdm", *["--trust-remote-code"] * candidate.trust_remote_code],
        "prompts": [each if candidate.chat else as_text(each) for each in read_prompts(load.prompts)],
        "max_tokens": min(load.max_tokens, candidate.context_tokens // 2),
        "concurrency": levels,
        "seconds_each": seconds / len(levels),
        "results": str(folder / ".results.jsonl"),
    }
    _run(job, target, seconds, folder)
    by_gpu = {settings.site.catalogue().match(gpu): price for gpu, price in settings.site.prices_per_hour.items()}
    price = machine.host.price_per_hour or (by_gpu[machine.gpu] * machine.cards if machine.gpu in by_gpu else None)
    measured = [Level.of(json.loads(line), price) for line in (folder / ".results.jsonl").read_text().splitlines()]
    if all(level.failed == level.requests for level in measured):
        raise InfrastructureError(
            f"Every request to {target.endpoint.url} failed.", "Check the prompts' lengths and the key."
        )
    hold, misses = judge_targets(measured, load.targets)
    return LoadTest(
        slot=settings.slot_name,
        version=target.release.version,
        model=candidate.model,
        engine=str(candidate.engine),
        host=machine.name,
        gpu=f"{machine.cards} x {machine.gpu}",
        prompts=load.prompts.name if load.prompts else "dropgate's small built-in set",
        levels=tuple(measured),
        targets_hold=hold,
        misses=misses,
    )


def _run(job: Mapping[str, object], target: Target, seconds: float, folder: Path) -> None:
    if (python := engine_python(target.release.candidate.engine)) is None:
        raise InputError("vLLM's benchmark needs the Python of the slot's engine, and none lies beside its executable.")
    (folder / ".job.json").write_text(json.dumps(job))
    command = [str(python), "-P", str(paths.bundled("evals", "load.py")), str(folder / ".job.json")]
    env = child_environment({"OPENAI_API_KEY": target.endpoint.key, "HF_HUB_OFFLINE": "1", "no_proxy": "*"})
    with (
        Child(command, env=env, log=folder / LOG_NAME) as benchmark,
        progress.bar("load test", 100, "percent") as advance,
    ):
        deadline = time.monotonic() + 2 * seconds + SPARE_S
        while benchmark.status is None:
            if time.monotonic() > deadline:
                raise InfrastructureError(
                    "The load test took far longer than was asked.", "See whether the server hangs."
                )
            with suppress(subprocess.TimeoutExpired):
                benchmark.wait(seconds / 100)
                break
            advance(1)
    if benchmark.status:
        raise InfrastructureError(f"vLLM's benchmark failed: {root_cause(benchmark.output(), benchmark.status).text}")
