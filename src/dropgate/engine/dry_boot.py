"""The dry boot: vLLM builds a model for a named GPU, with no GPU and no weights. `dry/` is its inside."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psutil

from dropgate import paths
from dropgate.checkpoint.companions import ADAPTERS, Companions, at_folders
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.config.catalogue import GpuSpec
from dropgate.config.flags import Flags
from dropgate.engine.diagnosis.causes import AGAIN
from dropgate.engine.diagnosis.root_cause import RootCause, root_cause
from dropgate.engine.install.environment import Engine, engine_python
from dropgate.engine.install.toolchain import compiler_settings
from dropgate.errors import DropgateError
from dropgate.fit.measured import Measured
from dropgate.runtime import progress
from dropgate.runtime.damage import read_stored
from dropgate.runtime.processes import Child, child_environment
from dropgate.runtime.values import GIB, Frozen, fingerprint

INSIDE = Path(__file__).with_name("dry")
LIMIT_S = 300
"""For one question. An answer takes seconds."""
SIZING = ("--gpu-memory-utilization", "--kv-cache-memory-bytes", "--num-gpu-blocks-override", "--cpu-offload-gb")
"""The answer holds for any amount of memory, so these are left out of the question."""
_unanswered: dict[str, "Answer"] = {}
"""What went wrong on our side is not stored, but neither is it tried twice by one command."""


@dataclass(frozen=True)
class Question:
    checkpoint: Checkpoint
    flags: Flags
    trust_remote_code: bool = False
    companions: Companions = field(default_factory=dict)
    planned: bool = False
    """The checkpoint is what a conversion should give, and is not there yet."""

    @property
    def has_tokenizer(self) -> bool:
        return any(
            name.startswith(("tokenizer", "tekken", "vocab")) for name in self.checkpoint.source.metadata_files()
        )

    @property
    def engine_flags(self) -> Flags:
        own = Flags.of(kv_cache_memory_bytes=GIB, skip_tokenizer_init=not self.has_tokenizer)
        own |= Flags.of(trust_remote_code=self.trust_remote_code)
        return self.flags.without(*SIZING, ADAPTERS, "--chat-template") | own


class Failure(Frozen):
    step: Literal["start", "flags", "config", "processor", "model", "weights", "cache", "kernels"]
    log: str
    on_purpose: bool = False


class Answer(Frozen):
    measured: Measured | None = None
    cards: int = 1
    attention_backend: str | None = None
    kernels: tuple[str, ...] = ()
    nvfp4_kernels: tuple[str, ...] = ()
    through_transformers: str = ""
    """The architecture, if vLLM has no entry for it and has fallen back on transformers' code."""
    loaded: bool = False
    """Every tensor has found its place, and every parameter that vLLM tracks its tensor."""
    failure: Failure | None = None

    @property
    def trouble(self) -> RootCause | None:
        return root_cause(self.failure.log) if self.failure else None

    @property
    def refusal(self) -> RootCause | None:
        """Only what vLLM raises on purpose, for a cause that we know. Any other trouble may be the stand-in's."""
        cause = self.trouble if self.failure and self.failure.on_purpose else None
        if cause and cause.in_loader and self.cards == 1:  # Nothing was split, so the tensor itself does not suit.
            return cause.model_copy(update={"fault": "model", "topic": "structure", "fix": AGAIN})
        return cause if cause and cause.fault in ("model", "card", "flags") else None


def dry_boot(engine: Engine, gpu: str, spec: GpuSpec, *questions: Question) -> list[Answer]:
    """Never raises for trouble of its own: the answer then has a failure that is no refusal."""
    code = [path.read_text(encoding="utf-8") for path in sorted(INSIDE.glob("*.py"))]
    variables = {
        name: value for name, value in os.environ.items() if name.startswith(("VLLM_", "CUDA_HOME", "CUDA_PATH"))
    }
    context = (code, engine.model_dump(), gpu, spec.compute_capability, round(spec.memory_gib), variables)
    keys = [fingerprint(context, _identity(question)) for question in questions]
    new = {key: question for key, question in zip(keys, questions, strict=True) if _recall(key) is None}
    if new:
        progress.say(f"Asking {engine} about {gpu}, with no GPU and no weights.")
        for key, answer in zip(new, _ask(engine, gpu, spec, list(new.values())), strict=True):
            if answer.measured or answer.refusal:
                paths.write_atomically(_memo(key), answer.model_dump_json())
            else:
                _unanswered[key] = answer
    return [known for key in keys if (known := _recall(key))]


def _identity(question: Question) -> object:
    files = [
        (
            each.metadata_digest,
            each.documents,
            each.whole and [(name, t.dtype, t.shape) for name, t in each.tensors.items()],
        )
        for each in (question.checkpoint, *question.companions.values())
    ]
    return files, question.engine_flags.given


def _memo(key: str) -> Path:
    return paths.cache("dry-boots") / f"{key}.json"


def _recall(key: str) -> Answer | None:
    return read_stored(_memo(key), Answer) or _unanswered.get(key)


def _ask(engine: Engine, gpu: str, spec: GpuSpec, questions: Sequence[Question]) -> list[Answer]:
    try:
        python, said = engine_python(engine), "There is no Python beside its executable."
    except DropgateError as error:
        python, said = None, error.message
    with tempfile.TemporaryDirectory(prefix="dropgate-") as folder:
        scratch = Path(folder)
        answers = [scratch / str(number) / "answer.json" for number in range(len(questions))]
        if python:
            name = f"NVIDIA {gpu.removeprefix('NVIDIA ').upper().replace('-', ' ')}"
            facts = {"name": name, "capability": spec.compute_capability, "memory_bytes": int(spec.memory_gib * GIB)}
            job = {"gpu": None if spec.is_cpu else facts, "orders": list(map(_order, questions, answers))}
            (scratch / "job.json").write_text(json.dumps(job))
            said = _run(python, engine, scratch, LIMIT_S * len(questions))
        silent = Answer(failure=Failure(step="start", log=said))
        return [Answer.model_validate_json(path.read_bytes()) if path.exists() else silent for path in answers]


def _order(question: Question, answer: Path) -> dict[str, object]:
    checkpoint, companions = question.checkpoint, enumerate(question.companions.items())
    model = _lay_out(checkpoint, answer.with_name("model"), with_code=question.trust_remote_code)
    folders = {name: _lay_out(each, answer.with_name(f"companion-{number}")) for number, (name, each) in companions}
    arguments = ["--model", str(model), *at_folders(question.engine_flags, folders).argv(None)]
    return {"arguments": arguments, "has_weights": checkpoint.whole, "answer": str(answer)}


def _lay_out(checkpoint: Checkpoint, folder: Path, *, with_code: bool = False) -> Path:
    """Its small files, and weights files that end after their headers."""
    files = {name: json.dumps(document).encode() for name, document in checkpoint.documents.items()}
    for shard in checkpoint.shards if checkpoint.whole else ():
        entries = {
            name: {"dtype": t.dtype, "shape": t.shape, "data_offsets": [t.start, t.start + t.size_bytes]}
            for name, t in shard.tensors.items()
        }
        header = json.dumps(entries).encode()
        files[shard.name] = len(header).to_bytes(8, "little") + header
    for name in {
        *files,
        *(each for each in checkpoint.source.metadata_files() if with_code or not each.endswith(".py")),
    }:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name in files:
            (folder / name).write_bytes(files[name])
        else:
            (folder / name).symlink_to((checkpoint.folder / name).resolve())
    return folder


def _run(python: Path, engine: Engine, scratch: Path, limit_s: float) -> str:
    """The end of its output."""
    (scratch / "dropgate_dry").symlink_to(INSIDE)
    # vLLM's extensions load only where a library has the driver's name. Any will do, since none of it is called.
    libc = next(
        each.path for each in psutil.Process().memory_maps() if Path(each.path).name.startswith(("libc.", "libc-"))
    )
    (scratch / "libcuda.so.1").symlink_to(libc)
    env = compiler_settings(engine) | {"VLLM_CACHE_ROOT": str(paths.cache("vllm"))} | child_environment()
    env |= {"PYTHONPATH": str(scratch), "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "NO_COLOR": "1"}
    env["CUDA_VISIBLE_DEVICES"] = ""  # It hides real GPUs, and keeps vLLM from swapping Triton for a placeholder.
    for variable, first in (("LD_LIBRARY_PATH", scratch), ("PATH", python.parent)):
        env[variable] = os.pathsep.join(filter(None, (str(first), env.get(variable))))
    with Child([python, "-P", "-m", "dropgate_dry", scratch / "job.json"], env=env, log=scratch / "log") as inside:
        try:
            inside.wait(limit_s)
        except subprocess.TimeoutExpired:
            return f"It had no answer after {limit_s:.0f} s."
    return inside.output(last_bytes=20_000)
