"""The soak stage: rounds of mixed load, each written down as it ends."""

import json
import time
from collections.abc import Callable, Mapping
from functools import partial

from dropgate.errors import EngineLostError, InfrastructureError, RequestRefusedError
from dropgate.evaluation.dataset.prompts import read_prompts
from dropgate.evaluation.drift.reference import by_part, replay
from dropgate.evaluation.runner.soak import load
from dropgate.findings import Finding, Part, Staged
from dropgate.gate.drift import judge_drift, weigh
from dropgate.gate.soak import Round, Soak, judge_soak
from dropgate.outcome.parts import Endurance
from dropgate.pipeline.rehearsal.stages import Before
from dropgate.pipeline.stages.trial import Trial
from dropgate.runtime import progress
from dropgate.runtime.values import GIB

FILE_NAME = "soak.jsonl"
LONGEST_ROUND_S = 60
DRIFT_EVERY_S = 1800
MOST_RESTARTS = 3
USERS, CPU_USERS, CPU_TOKENS = 32, 6, 16
Live = Callable[[Part, Mapping[str, float], int], None]


def soak(trial: Trial, old: Before, seconds: float, live: Live) -> Staged[None]:
    """`live` takes what the outcome should say if the run ended now, and a round's metrics and step."""
    slot, launch, bench, samples = trial.job.settings.slot, trial.lineup.launch, trial.bench, old.reference.samples
    on_cpu, round_s = launch.machine.spec.is_cpu, min(seconds / 10, LONGEST_ROUND_S)
    one_round = partial(
        load,
        candidate=launch.candidate,
        prompts=read_prompts(slot.load.prompts),
        users=CPU_USERS if on_cpu else USERS,
        tokens=min(CPU_TOKENS if on_cpu else slot.load.max_tokens, launch.candidate.context_tokens // 4),
        seconds=round_s,
    )
    trial.model.server.start()  # The old stack may have had the last turn.
    rounds: list[Round] = []
    drifted: list[Finding] = []
    began = checked = time.monotonic()
    with (bench.folder / FILE_NAME).open("w", buffering=1) as log, progress.bar("soaking", 100, "percent") as advance:
        log.write(json.dumps({"format": 1}) + "\n")
        while True:
            latest, last = Round(requests={}, errors=0), time.monotonic() - began + round_s > seconds
            symptom: InfrastructureError | None = None
            try:
                latest = bench.attempt(one_round)
                now, symptom = time.monotonic(), InfrastructureError(latest.first_error) if latest.errors else None
                if now - checked > min(seconds / 2, DRIFT_EVERY_S) or last:
                    traces = bench.attempt(lambda client: replay(client, samples))
                    parts = weigh(by_part(samples, traces), old.reference.noise, slot.policy.max_drift_kl)
                    drifted += judge_drift(parts, f" after {now - began:.0f} s of load")
                    latest, checked = latest.model_copy(update={"kl": max(p.kl for p in parts)}), time.monotonic()
            except (EngineLostError, RequestRefusedError) as error:
                latest = latest.model_copy(update={"errors": latest.errors + 1, "first_error": error.message})
                symptom = error
            health, elapsed_s = bench.lease.health, time.monotonic() - began
            seen: dict[str, object] = {"elapsed_s": round(elapsed_s, 1)}
            seen |= {"memory_gib": bench.resident_bytes / GIB, "card_gib": health.used_gib if health else 0}
            if cause := bench.cause_of_crash(symptom):
                seen |= {"death": cause.text, "crashed": cause.raised}
            advance(int(100 * elapsed_s / seconds) - int(100 * (rounds[-1].elapsed_s if rounds else 0) / seconds))
            rounds.append(latest.model_copy(update=seen))
            log.write(rounds[-1].model_dump_json() + "\n")
            total = Soak.of(rounds)
            live(Endurance(soak=total, health=bench.lease.health), _metrics(rounds[-1], total), len(rounds))
            if total.restarts > MOST_RESTARTS or any(finding.ends_run for finding in drifted):
                break
            if cause:
                progress.say(f"The engine died ({cause.text}); starting it again.")
                bench.restart()
            elif last:
                break
    summary = f"{sum(total.requests.values()):,} requests, {total.errors} errors, {total.restarts} restarts"
    return Staged(None, summary, (*judge_soak(rounds), *drifted[-1:]), (Endurance(soak=total),))


def _metrics(latest: Round, total: Soak) -> dict[str, float]:
    values = {
        "errors": total.errors,
        "restarts": total.restarts,
        **latest.model_dump(include={"memory_gib", "card_gib", "kl"}),
    }
    return {f"soak_round/{name}": value for name, value in values.items() if value is not None}
