"""What decides a rehearsal, a soak and a load test, with no engine."""

import math

import pynvml
import pytest

from dropgate import InputError
from dropgate.config.site import Targets
from dropgate.engine.diagnosis.root_cause import RootCause
from dropgate.engine.server.bench import Bench
from dropgate.errors import ElsewhereError, EngineLostError
from dropgate.evaluation.dataset.prompts import read_prompts
from dropgate.gate.drift import Drift, Trace, judge_drift, measure_drift, weigh
from dropgate.gate.soak import Round, judge_soak
from dropgate.hardware.health import Monitor
from dropgate.loadtest.benchmark import check_host
from dropgate.loadtest.figures import Level, judge_targets
from dropgate.pipeline.finalize import release_card
from dropgate.pipeline.settings import load_settings
from tests.support.command import run_json
from tests.support.nvml import fake_gpus
from tests.support.records import passed


def said(findings):
    return {finding.code: finding.severity for finding in findings}


def test_kl_is_exact_where_every_token_is_listed():
    old, new = (Trace(tokens=(0,), logprobs=({0: math.log(p), 1: math.log(1 - p)},)) for p in (0.75, 0.25))
    drift = measure_drift(old, new)
    assert (drift.kl, drift.likelihood_lost, drift.top1_agreement) == pytest.approx((math.log(3) / 2, math.log(3), 0))


def test_a_sure_token_that_the_other_side_does_not_list_is_seen():
    sure = Trace(tokens=(0,), logprobs=({0: math.log(0.001), 7: math.log(0.99)},))
    flat = Trace(tokens=(0,), logprobs=({token: math.log(0.001) for token in (0, *range(10, 30))},))
    assert measure_drift(sure, flat).kl == pytest.approx(0.99 * math.log(990), rel=0.01)


@pytest.mark.parametrize(
    ("kl", "lost", "noise", "allowed", "severity"),
    [
        (0.0011, 0.0005, 0, None, None),
        (0.005, 0, 0, None, "hold"),
        (0.0126, -0.01, 0, None, "block"),
        (0.0126, 0, 0.005, None, None),
        (0.04, 0.04, 0, 0.05, None),
        (0.2, 0.04, 0, 0.05, "block"),
    ],
)
def test_drift_is_judged_on_its_worst_part_whichever_way_likelihood_moves(kl, lost, noise, allowed, severity):
    clean = Drift(top1_agreement=1, kl=0, likelihood_lost=0, tokens=9000)
    parts = {
        "prefill": clean,
        "full-context": clean.model_copy(update={"kl": kl, "likelihood_lost": lost, "tokens": 64}),
    }
    assert said(judge_drift(weigh(parts, {"full-context": noise}, allowed))).get("drift") == severity


@pytest.mark.parametrize(
    ("last", "growth", "round_s", "expected"),
    [
        ({}, 0, 60, {}),
        ({"errors": 1}, 0, 60, {"soak-errors": "warn"}),
        ({"errors": 50}, 0, 60, {"soak-errors": "block"}),
        ({"errors": 50, "death": "killed"}, 0, 60, {"engine-died": "hold"}),
        ({"death": "illegal memory access", "crashed": True}, 0, 60, {"engine-died": "block"}),
        ({"requests": {"refused": 50}}, 0, 60, {"soak-errors": "warn"}),
        ({}, 0.1, 60, {"memory-growth": "hold"}),
        ({}, 0.1, 1, {"memory-growth": "warn"}),
    ],
)
def test_what_a_soak_reports(last, growth, round_s, expected):
    rounds = [
        Round(elapsed_s=n * round_s, requests={"plain": 100}, errors=0, memory_gib=10 + n * growth, card_gib=90)
        for n in range(100)
    ]
    assert said(judge_soak([*rounds[:-1], rounds[-1].model_copy(update=last)])) == expected


@pytest.mark.parametrize(("reasons", "expected"), [(0x4, {}), (0x20, {"card-throttled": "warn"})])
def test_a_throttled_gpu_is_a_warning_about_the_host_and_a_memory_error_is_our_fault(monkeypatch, reasons, expected):
    fake_gpus(monkeypatch, count=1)
    uncorrected = [3]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda *_: 88)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda _: reasons)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEccErrors", lambda _, kind, __: uncorrected[0] * kind)
    with Monitor("0") as monitor:
        assert monitor.health.fault("bench") is None  # Errors from before the run are not its own.
        uncorrected[0] += 1
    assert (said(monitor.health.findings("bench")), monitor.health.hottest_c) == (expected, 88)
    assert "1 uncorrected" in monitor.health.fault("bench").message


@pytest.mark.parametrize(
    ("kind", "raised", "severity"),
    [("rehearsal", True, "block"), ("rehearsal", False, "hold"), ("triage", True, "warn")],
)
def test_an_engine_that_keeps_dying_fails_only_a_rehearsal_and_only_by_its_own_error(tmp_path, kind, raised, severity):
    bench, lost = Bench(tmp_path), EngineLostError("gone")
    bench.deaths.append(RootCause(fault="host", text="why", raised=raised))
    outcome, error = release_card(bench, load_settings(), passed("chat", "a/b", kind=kind), lost)
    assert (said(outcome.findings), error) == ({"engine-died": severity}, None if severity == "block" else lost)


def test_targets_are_judged_at_their_own_concurrency():
    times = dict.fromkeys((name for name in Level.model_fields if name.endswith("_ms")), 10)
    rest = {"requests": 9, "failed": 0, "seconds": 1, "cost_per_million_tokens": None}
    levels = [Level(**times | {"ttft_p99_ms": 100 * n}, **rest, concurrency=n, tokens_per_s=50 * n) for n in (1, 8)]
    wanted = [
        {},
        {"ttft_p99_ms": 200},
        {"ttft_p99_ms": 200, "concurrency": 8},
        {"ttft_p99_ms": 200, "tokens_per_s": 99},
    ]
    assert [judge_targets(levels, Targets(**each))[0] for each in wanted] == [None, True, False, False]


def test_a_load_test_refuses_a_bench_and_waits_for_productions_window(site, monkeypatch):
    site("hosts: {prod: {role: production, window: 03:00:00-03:00:01}, bench: {}}")
    for host, message in (("bench", "says nothing of production"), ("prod", "outside its window")):
        monkeypatch.setenv("DROPGATE_HOST", host)
        with pytest.raises(ElsewhereError, match=message) as refused:
            check_host(load_settings())
        assert refused.value.queue == "host-prod"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", "\ufeffOur prompts\r\nid;Question\r\n1;Hello there\r\n;\r\n"),
        ("a.txt", "\r\nHello there\r\n\r\n"),
        (
            "a.JSONL",
            '\ufeff{"messages": [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "x"}]}',
        ),
    ],
)
def test_prompts_are_read_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data.encode())
    assert read_prompts(tmp_path / name) == [[{"role": "user", "content": "Hello there"}]]
    (tmp_path / name).write_text("\n")
    with pytest.raises(InputError, match=name):
        read_prompts(tmp_path / name)


def test_a_soak_needs_a_unit():
    assert "not a duration" in run_json("rehearse", "default", "--soak", "48", code=2)["error"]
