"""A home with real MLflow on SQLite and the scripted engine, in which the real flows run and mishaps can be had.

Each command runs in a fork, so that it starts at once and a kill is a real one. Prefect, which a fork cannot take
along, is left out: a task is a plain call.
"""

import json
import os
import pickle
import shutil
import signal
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException

from dropgate import DropgateError
from dropgate.checkpoint.scan import scan
from dropgate.orchestration import tasks
from dropgate.orchestration.orchestrator import load_flow
from dropgate.outcome.run import UnjudgedError
from dropgate.pipeline import approval, bench_run
from dropgate.registry.store import Registry
from dropgate.runtime import progress
from tests.support.scripted import on_fake_engine
from tests.support.tiny import Tiny

SLOT, ITEMS, MARGIN = "chat", 40, 4
CALLS = ("create_run", "log_batch", "create_model_version", "set_tag", "set_registered_model_alias")
TASK = """
task: sums
dataset_path: json
dataset_kwargs: {{data_files: {{test: {items}}}}}
test_split: test
output_type: generate_until
doc_to_text: prompt
doc_to_target: "{answer}"
generation_kwargs: {{until: [], max_gen_toks: 16}}
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""


@dataclass(frozen=True)
class Model:
    right: int
    """Of the items."""
    licence: str = "mit"
    dies_at: int | None = None


MODELS = {
    "best": Model(36),
    "good": Model(35, "other"),
    "fair": Model(34),
    "crashing": Model(37, dies_at=20),
    "poor": Model(6),
}


@dataclass(frozen=True)
class Criteria:
    floor: int = 4
    """In items."""
    only_mit: bool = False
    inverted: bool = False
    """The included task's file wants the other answer."""
    approval: bool = False


class Terminated(BaseException):
    pass


class Stock:
    """What is made once: the models, and a database with its tables. One triage in this process then fills the caches
    of imports and queries, which every fork inherits."""

    def __init__(self, folder, patch):
        self.folder, self.names = folder, {}
        patch.setenv("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")  # No connection may cross a fork.
        for name in ("DROPGATE_HOME", "DROPGATE_HOST", "FAKE_DEATH"):
            patch.setenv(name, "")
        patch.setattr(tasks, "Task", lambda function, **_: function)
        for name in ("create_markdown_artifact", "create_link_artifact"):
            patch.setattr(bench_run, name, lambda *_, **__: None)
        patch.setattr(approval, "load_flow", lambda name: self.flows[name])
        for seed, (name, model) in enumerate(MODELS.items()):
            tiny = Tiny(folder / name, seed)
            tiny.edit("generation_config.json", right=model.right, dies_at=model.dies_at)
            tiny.write("README.md", f"---\nlicense: {model.licence}\n---\n")
            self.names[scan(tiny.read()).value] = name
        self.items = self.write_items(copies=1)
        mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
        self.flows = {name: load_flow(name).fn for name in ("triage", "promote")}
        World(self).write_criteria(Criteria())
        self.flows["triage"](str(folder / "best"))
        self.flows["triage"](str(folder / "fair"))

    def write_items(self, copies):
        """A model's score is the same on any number of copies. With several, it can pass on part of them."""
        rows = (json.dumps({"prompt": f"Sum number {n}?" + "?" * copy}) for copy in range(copies) for n in range(ITEMS))
        (path := self.folder / f"items-{copies}.jsonl").write_text("\n".join(rows))
        return path


class World:
    def __init__(self, stock):
        home = stock.folder / "home"
        self.stock, self.home, self.latest = stock, home, home / "latest"
        self._models = 0
        shutil.rmtree(home, ignore_errors=True)
        (home / "tasks").mkdir(parents=True)
        shutil.copy(stock.folder / "mlflow.db", home)
        os.environ.update(DROPGATE_HOME=str(home), DROPGATE_HOST="bench", FAKE_DEATH=str(home / "died"))
        self.registry = Registry()
        self.client = self.registry.connection.client

    def write_criteria(self, terms):
        answer = "It is 5." if terms.inverted else "It is 4."
        (self.home / "tasks/sums.yaml").write_text(TASK.format(items=self.stock.items, answer=answer))
        task = {"name": "sums", "floor": terms.floor / ITEMS, "margin_points": 100 * MARGIN / ITEMS}
        (self.home / "suite.yaml").write_text(json.dumps({"include": ["tasks"], "tasks": [task]}))
        slot = {"suite": "suite.yaml", "policy": {"approval": terms.approval}, **on_fake_engine(self.stock.folder)}
        site = {"hosts": {"bench": {}}, "slots": {SLOT: slot}, "allow": {"licences": ["mit"] * terms.only_mit}}
        (self.home / "site.yaml").write_text(json.dumps(site))

    def model(self, **settings):
        """A new one for the scripted engine."""
        self._models += 1
        model = Tiny(self.home / f"model-{self._models}", self._models)
        model.edit("generation_config.json", **settings)
        return str(model.folder)

    def spent(self, outcome):
        """Boots and chat requests, by whose they were."""
        spent = Counter()
        for who, name in (("candidate", "engine.log"), ("incumbent", "baseline_engine.log")):
            with self.registry.runs.artifact(outcome.run_id, name) as log:
                text = log.read_text() if log else ""
            spent.update({f"{who} boots": text.count("--served-model-name"), who: text.count("POST /v1/chat")})
        return +spent

    def overwrite_latest(self, name):
        shutil.copytree(self.stock.folder / name, self.latest, dirs_exist_ok=True)

    def production(self):
        """Its number and tags, from MLflow's own client."""
        with suppress(MlflowException):
            return self.client.get_model_version_by_alias(SLOT, "production")
        return None

    def command(self, work, *, moment=None, fault=None, env=None):
        """What `work` returns or raises, or None if it was killed; and whether `fault` struck, at its `moment`: a stage
        that begins, or just before or after a call to MLflow."""
        answer, struck = self.home / "answer", self.home / "struck"
        for path in (answer, struck, self.home / "died"):
            path.unlink(missing_ok=True)
        if (child := os.fork()) == 0:
            try:
                for name, value in (env or {}).items():
                    os.environ.pop(name) if value is None else os.environ.update({name: value})
                self._arm(moment, fault, struck)
                answer.write_bytes(pickle.dumps(_result_of(work)))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return pickle.loads(answer.read_bytes()) if answer.exists() else None, struck.exists()

    def _arm(self, moment, fault, struck):
        def reach(now):
            if now == moment and not struck.exists():
                struck.touch()
                fault()

        def watched(name, method):
            @wraps(method)
            def call(*arguments, **options):
                reach(f"before {name}")
                result = method(*arguments, **options)
                reach(f"after {name}")
                return result

            return call

        def terminate(*_):
            raise Terminated

        signal.signal(signal.SIGTERM, terminate)
        for name in CALLS:
            setattr(mlflow.MlflowClient, name, watched(name, getattr(mlflow.MlflowClient, name)))
        progress.listener.stage_began = reach


def _result_of(work):
    try:
        return work()
    except UnjudgedError as error:
        return error.outcome
    except (DropgateError, KeyboardInterrupt, Terminated) as error:
        return error
    except BaseException:
        return AssertionError(traceback.format_exc())


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def lose_a_sigterm():
    with suppress(Terminated):
        signal.raise_signal(signal.SIGTERM)


def lose_mlflow(moment):
    def away(*_, **__):
        raise MlflowException("Max retries exceeded")

    for name, member in vars(mlflow.MlflowClient).copy().items():
        if callable(member) and not name.startswith("_"):
            setattr(mlflow.MlflowClient, name, away)
    if " " in moment:  # The call that is being made fails too, or its answer is lost.
        away()


def damage(path, how):
    data = Path(path).read_bytes()
    spoilt = {"garbage": b"not this kind of file" * 99, "cut": data[: len(data) // 2 + 1]}
    Path(path).write_bytes(spoilt.get(how) or data[:100] + bytes(byte ^ 0x55 for byte in data[100:]))
