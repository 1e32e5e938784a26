"""No credential is recorded, or reaches a child process."""

import json
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dropgate import InputError
from dropgate.checkpoint.source import parse_model_ref
from dropgate.config.flags import Flags
from dropgate.config.site import EngineChoice
from dropgate.credentials import redact
from dropgate.engine.install.environment import choose_engine, ensure_environment
from dropgate.runtime.processes import child_environment
from tests.support.command import run_json
from tests.support.fleet import Fleet
from tests.support.scripted import on_fake_engine, scripted_slot

SECRET = "s3cret-word"


def holding_it(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"at http://me:{SECRET}@host:4200/api.", "at http://host:4200/api."),
        (f"postgresql://me:a@{SECRET}@db/mlflow", "postgresql://db/mlflow"),
        (f"sqlite://me:a/{SECRET}@db/mlflow", "sqlite://db/mlflow"),
        (f"https://host/x?a=1&access_token={SECRET}&b=2", "https://host/x?a=1&access_token=[token]&b=2"),
        ("https://huggingface.co/org/name@main by me@example.org", None),
    ],
)
def test_addresses_lose_their_credentials(monkeypatch, text, shown):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite://me:a/{SECRET}@db/mlflow")
    assert redact(text) == InputError(text).message == (shown or text)


def test_an_address_that_would_be_stored_whole_is_refused():
    for wrong in (
        partial(parse_model_ref, f"https://me:{SECRET}@huggingface.co/org/name"),
        partial(parse_model_ref, f"https://huggingface.co/org/name?token={SECRET}"),
        partial(Flags.parse, [f"--otlp-traces-endpoint=https://me:{SECRET}@host"]),
    ):
        with pytest.raises(InputError, match="holds a password") as refused:
            wrong()
        assert SECRET not in str(refused.value)


def test_a_child_gets_what_it_needs_and_what_the_operator_lists(monkeypatch):
    needed = {"NCCL_DEBUG": "INFO", "VLLM_MAX_STOP_TOKEN_IDS": "9", "LD_LIBRARY_PATH": "/a", "https_proxy": "http://p"}
    others = dict.fromkeys(("OPENAI_API_KEY", "SLACK_HOOK", "VLLM_JUDGE_KEY", "RAY_AUTH_TOKEN", "OURS_A"), SECRET)
    others["HTTP_PROXY"] = f"http://me:{SECRET}@p"
    for name, value in (needed | others).items():
        monkeypatch.setenv(name, value)
    assert needed.items() <= child_environment().items() and not others.keys() & child_environment().keys()
    monkeypatch.setenv("DROPGATE_PASS_ENV", "OURS_*, HTTP_PROXY")
    assert others.keys() & child_environment().keys() == {"OURS_A", "HTTP_PROXY"}


@pytest.mark.slow
def test_a_wheel_behind_a_password_is_installed_and_the_password_is_kept_nowhere(home, tmp_path, monkeypatch):
    class Guarded(SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if self.headers["Authorization"] else self.send_error(401)

    name = "vllm-0.32.0-py3-none-any.whl"
    with zipfile.ZipFile(tmp_path / name, "w") as wheel:
        wheel.writestr("vllm/__init__.py", "")
        wheel.writestr("vllm-0.32.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: vllm\nVersion: 0.32.0\n")
        wheel.writestr("vllm-0.32.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("vllm-0.32.0.dist-info/RECORD", "")
    monkeypatch.setenv("DROPGATE_CACHE", str(home / "cache"))
    monkeypatch.setenv("UV_NO_CACHE", "1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            choice = EngineChoice(wheel=f"http://me:{SECRET}@127.0.0.1:{server.server_port}/{name}")
            python = ensure_environment(engine := choose_engine(choice, on_cpu=True))
        finally:
            server.shutdown()
    assert list(python.parents[1].glob("lib/*/site-packages/vllm"))
    assert (SECRET in engine.model_dump_json(), holding_it(home)) == (False, [])


@pytest.mark.slow
def test_a_triage_records_no_password_and_its_engine_sees_no_key(home, site, tiny, tmp_path):
    site(json.dumps({"slots": {"chat": scripted_slot(home, **on_fake_engine(home))}}))
    tiny.edit("generation_config.json", shows_variables=True)
    with Fleet(tmp_path) as fleet:
        fleet.start_prefect()
        env = {"PREFECT_API_URL": fleet.prefect.replace("://", f"://me:{SECRET}@"), "PREFECT_HOME": home / "prefect"}
        env |= {"OPENAI_API_KEY": f"sk-{SECRET}", "HOOK": SECRET}
        outcome = run_json("triage", tiny, code=0, env=env, cold=True)
    assert outcome["flow_run_url"].startswith(fleet.prefect.removesuffix("/api"))
    assert "'PATH'" in next(home.rglob("engine.log")).read_text()
    assert (SECRET in json.dumps(outcome), holding_it(home)) == (False, [])
