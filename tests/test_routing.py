"""The design's fleet with faked cards: where work goes, when, and how a GPU is taken."""

import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

from dropgate import InfrastructureError, InputError, paths
from dropgate.config.flags import Flags
from dropgate.config.queues import queues_of
from dropgate.config.site import load_site
from dropgate.config.window import Window
from dropgate.engine.server import lease as leasing
from dropgate.engine.server.lease import lease
from dropgate.errors import ElsewhereError
from dropgate.fit.setup import Model
from dropgate.hardware.machine import this_machine
from dropgate.hardware.survey import first_site
from dropgate.pipeline.criteria import criteria_of
from dropgate.pipeline.settings import load_settings
from dropgate.pipeline.stages.fitting import fit
from dropgate.pipeline.stages.inspection import Inspection
from dropgate.pipeline.stages.routing import baseline_test, best_host, route
from dropgate.registry.promotion.alias import promote
from dropgate.registry.store import Registry
from dropgate.runtime.processes import Child, child_environment
from dropgate.template.rendering import Rendering
from tests.support.command import codes, run_json, wait_for
from tests.support.jobs import job_for
from tests.support.nvml import fake_gpus
from tests.support.records import delivered, passed
from tests.support.tiny import hollow_llama_70b

FLEET = """
hosts:
  prod: {role: production, gpu: h100-nvl, cards: 2, link: nvlink, window: 22:00-06:00}
  small: {gpu: l40s}
  black: {gpu: rtx-pro-6000}
  twin: {gpu: RTX PRO 6000}
"""
GPUS = {
    "prod": (),
    "small": ("NVIDIA L40S", 1, 46068, (8, 9), False),
    "black": ("NVIDIA RTX PRO 6000 Blackwell", 1, 97887, (12, 0), False),
}


@pytest.fixture
def on(site, monkeypatch):
    def move(host, text=FLEET):
        site(text)
        monkeypatch.setenv("DROPGATE_HOST", host)
        return fake_gpus(monkeypatch, *GPUS[host])

    return move


def inspected(model, settings):
    checkpoint = model.read()
    return Inspection(
        checkpoint, Rendering(), settings.flags, Model.read(checkpoint.documents, checkpoint.tensors, Flags())
    )


def window(opens_s, closes_s):
    start, end = (f"{datetime.now(UTC) + timedelta(seconds=each):%H:%M:%S}" for each in (opens_s, closes_s))
    return f"window: {start}-{end} UTC"


@pytest.mark.parametrize(
    ("host", "large", "options", "best"),
    [
        ("small", False, {}, "small"),
        ("prod", False, {}, "small"),
        ("small", False, {"quantize": "nvfp4"}, "black"),
        ("small", False, {"quantize": "fp8"}, "small"),
        ("small", True, {"vllm_args": ["-q fp8"]}, "black"),
        ("black", True, {"quantize": "nvfp4"}, "black"),
        ("black", True, {}, "prod"),
        ("black", True, {"vllm_args": ["--dtype float32"]}, "black"),
    ],
)
def test_work_goes_to_a_host_that_can_do_it(on, tiny, tmp_path, host, large, options, best):
    on(host)
    settings = load_settings(**options)
    assert best_host(inspected(hollow_llama_70b(tmp_path / "70b") if large else tiny, settings), settings).name == best


def test_production_is_used_for_its_kernel_path_and_never_without_a_window(on, tiny, tmp_path):
    on("small", "hosts: {prod: {role: production, gpu: b200, window: 1:00-2:00}, small: {gpu: l40s}}")
    assert best_host(inspected(tiny, settings := load_settings(quantize="nvfp4")), settings).name == "prod"
    on("black", FLEET.replace(", window: 22:00-06:00", ""))
    assert (
        best_host(inspected(hollow_llama_70b(tmp_path / "70b"), settings := load_settings()), settings).name == "black"
    )
    on("prod", FLEET.replace(", window: 22:00-06:00", ""))
    with pytest.raises(ElsewhereError, match="work for small") as refused:
        route(inspected(tiny, load_settings()), load_settings())
    assert refused.value.queue == "bench-1x-l40s"
    with pytest.raises(InputError, match="no window"), lease(this_machine(load_site()), 0.9):
        pass


def test_benches_alike_share_a_queue_and_only_blackwell_sweeps(on):
    on("black")
    queues = {host: {queue for lane in queues_of(load_site(), host) for queue in lane} for host in load_site().hosts}
    assert queues["black"] & queues["twin"] == {"bench", "bench-1x-rtx-pro-6000", "sweeps", "errands"}
    assert "sweeps" not in queues["small"]
    assert queues["prod"] == {"host-prod", "errands-prod"}


@pytest.mark.parametrize(
    ("now", "opens", "hours"),
    [
        ("2026-06-01T12:00+02:00", "2026-06-01T22:00+02:00", 8),
        ("2026-06-02T05:59+02:00", "2026-06-01T22:00+02:00", 8),
        ("2026-06-02T06:00+02:00", "2026-06-02T22:00+02:00", 8),
        ("2026-10-24T23:00+02:00", "2026-10-24T22:00+02:00", 9),
    ],
)
def test_a_window_spans_midnight_and_the_change_of_the_clocks(now, opens, hours):
    opens_s = datetime.fromisoformat(opens).timestamp()
    span = Window(start="22:00", end="6:00", timezone="europe/berlin").span(datetime.fromisoformat(now).timestamp())
    assert span == (opens_s, opens_s + 3600 * hours)


def test_outside_its_window_a_run_is_put_off_and_at_its_end_children_are_stopped(on, tmp_path):
    on("prod", f"hosts: {{prod: {{role: production, {window(3600, 7200)}}}}}")
    with pytest.raises(ElsewhereError) as later, lease(this_machine(load_site()), 0.9):
        pass
    assert (later.value.queue, round((later.value.not_before_s - time.time()) / 3600)) == ("host-prod", 1)
    on("prod", f"hosts: {{prod: {{role: production, {window(-60, 3)}}}}}")
    with (
        lease(this_machine(load_site()), 0.9),
        Child(["sleep", "600"], env=child_environment(), log=tmp_path / "log") as child,
    ):
        assert child.wait(120) == 143
    assert "DROPGATE_UNTIL" not in child_environment()


def test_a_gpu_in_use_is_waited_for_on_a_bench_and_left_alone_in_production(on, monkeypatch):
    monkeypatch.setattr(leasing, "POLL_S", 0.01)
    memory = on("black")
    free, memory.free = memory.free, 2**30
    threading.Timer(0.2, setattr, (memory, "free", free)).start()
    with lease(this_machine(load_site()), 0.9):
        assert memory.free == free
    on("prod", "hosts: {prod: {role: production}}").free = 2**30
    with pytest.raises(InfrastructureError, match="left alone"), lease(this_machine(load_site()), 0.9):
        pass


def test_serve_keeps_its_gpus_between_engines_and_a_free_command_that_frees_nothing_is_undone(
    on, tmp_path, monkeypatch
):
    monkeypatch.setattr(leasing, "FREEING_S", 0)
    on("prod", f"hosts: {{prod: {{role: production, free: 'true', restore: touch {tmp_path}/restored}}}}")
    machine = this_machine(load_site())
    with (
        leasing.serving_on(machine, "chat"),
        pytest.raises(InfrastructureError, match="still in use"),
        lease(machine, 0.9),
    ):
        pass
    assert (tmp_path / "restored").exists()


def test_a_gpu_that_was_freed_is_given_back_even_after_kill_9(site, tmp_path, monkeypatch):
    site(f"hosts: {{prod: {{role: production, free: touch {tmp_path}/freed, restore: touch {tmp_path}/restored}}}}")
    monkeypatch.setenv("DROPGATE_HOST", "prod")
    script = f"""
import os, sys
from dropgate.config.site import load_site
from dropgate.engine.server import lease
from dropgate.hardware.machine import this_machine
lease._in_use = lambda *_: not os.path.exists("{tmp_path}/freed")
with lease.lease(this_machine(load_site()), 0.9):
    assert not os.path.exists("{tmp_path}/restored")
    if sys.argv[1] == "kill":
        os.kill(os.getpid(), 9)
"""
    for ending, status in (("end", 0), ("kill", -9)):
        assert subprocess.run([sys.executable, "-c", script, ending]).returncode == status
        assert wait_for((tmp_path / "restored").exists, 60)
        (tmp_path / "restored").unlink(), (tmp_path / "freed").unlink()
    with lease(this_machine(load_site()), 0.9):  # The dead holder's lease has gone with it.
        assert not (tmp_path / "freed").exists()


def test_neither_a_sandbox_nor_a_cpu_promotes_for_a_gpu(site, monkeypatch):
    site(FLEET + "  lent: {role: sandbox}")
    assert "CPU" in job_for("a/b").barred
    monkeypatch.setenv("DROPGATE_HOST", "lent")
    assert "sandbox" in job_for("a/b").barred


@pytest.mark.parametrize("name", ["NVIDIA H100 NVL", "NVIDIA Novel 9000"])
def test_init_describes_this_machine(site, monkeypatch, name):
    fake_gpus(monkeypatch, name)
    site(first_site("chat"))
    written = load_site()
    host = written.this_host()[1]
    assert (host.gpu, host.cards, host.link) == (this_machine(written).gpu, 2, "nvlink")
    assert (written.slots["chat"].suite, written.slots["chat"].policy.approval) == ("standard", True)


def test_init_keeps_an_existing_file_and_doctor_checks_the_result(home):
    run_json("init", code=0)
    assert "exists already" in run_json("init", code=2)["error"]
    assert run_json("init", "--force", "--slot", "code", code=0) and len(list(home.glob("site.yaml*"))) == 2
    assert not codes(doctor := run_json("doctor", code=0), "block")
    dead = {"PREFECT_API_URL": "http://127.0.0.1:9/api", "PREFECT_HOME": paths.home("prefect")}
    assert "service-down" in codes(run_json("doctor", code=4, env=dead))
    (home / "site.yaml").write_text("hosts: {another: {}}")
    assert "host-unlisted" in codes(run_json("doctor", code=0)) - codes(doctor)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hosts: {a: {window: 25:00-06:00}}", "not a time of day"),
        ("hosts: {a: {window: 22:00-06:00 Mars}}", "not a time zone"),
        ("hosts: {a: {free: x}}", "both free and restore"),
        ("hosts: {a: {role: production}, b: {role: production}}", "must name its host"),
        ("watches: [{models: a, promote: true}]\nslots: {s: {policy: {approval: true}}}", "asks for approval"),
        ("watches: [{models: a, settle: 10}]", "not a duration"),
        ("schedules: {sweep: weekly}", "cron line"),
    ],
)
def test_a_fleet_that_makes_no_sense_is_refused(site, text, message):
    site(text)
    with pytest.raises(InputError, match=message):
        load_site()


@pytest.mark.slow
def test_a_bench_that_cannot_hold_the_incumbent_is_passed_over_unless_it_has_its_answers(on, tiny, tmp_path, hub):
    def best(registry):
        with pytest.raises(ElsewhereError) as moved:
            route(inspected(tiny, settings := load_settings()), settings, registry)
        return moved.value.queue

    on("black")
    large, settings, registry = hollow_llama_70b(tmp_path / "70b"), load_settings(vllm_args=["-q fp8"]), Registry()
    plans = fit(inspected(large, settings), settings).value.plans
    on("prod")
    assert best(registry) == "bench-1x-l40s"
    promote(registry, delivered(passed("default", "a/large", fit=plans)))
    assert best(registry) == "bench-1x-rtx-pro-6000"
    on("small")
    here = load_settings()
    stored = {
        "gpu": "l40s",
        "driver": here.machine.driver,
        "engine": str(here.engine),
        "terms": criteria_of(here.slot, here.site),
    }
    assert not baseline_test(here, registry)(here.machine)
    promote(registry, delivered(passed("default", "a/other", fit=plans, incumbent_version=1, **stored)))
    assert baseline_test(here, registry)(here.machine)
