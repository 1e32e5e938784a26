"""Why a vLLM process stopped, from its log. What is not recognised is `unknown`, and is never blamed on the model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from dropgate.engine.diagnosis.causes import HOST, RULES, Fault, Rule, Topic
from dropgate.engine.diagnosis.log import Line, read_lines
from dropgate.runtime.values import Frozen

_EXCEPTION = re.compile(
    r"(?:[\w.]+\.)?(?:\w*(?:Error|Exception)|OutOfResources)(?::|\(|$)|\S+( serve)?: error: |.*\bfailed with error '"
    r"|ptxas .*; error +:"
)
_ECHO = re.compile(
    r"See root cause above|See stack trace for root cause|(core|WorkerProc) initialization failed|EngineDeadError"
    r"|RuntimeError: (cancelled|Executor failed|Engine process failed to start)|RPC call to .* timed out|CancelledError"
)
_CRASH = re.compile(r"Segfault|Segmentation fault|terminate called|Fatal Python error")
_SURVIVED = re.compile(r"Failed to import|[Ff]alling back|retrying|Exception ignored|Error retrieving|is disabled")
_LOADER = re.compile(r"in (load_weights?|_load_module|_load_param|\w*weight_loader\w*|load_\w+_weight)$")
_COMPANION = re.compile(r"spec_decode|drafter|speculator|eagle|_mtp\.py|/mtp\.py|config/speculative|/lora/")
_OVERRIDES = re.compile(
    r"(?:non-default args: .*'|vllm serve .*--)"
    r"(hf[_-]overrides|rope[_-]scaling|load[_-]format|config[_-]format|tokenizer[_-]mode|model[_-]impl|quantization)\b"
)
MOST_CHARACTERS = 4000
"""Of one error that the rules see."""
UNKNOWN = "Nothing here shows whose fault it is. Boot a known good model on this host: `dropgate doctor --boot`."


class RootCause(Frozen):
    fault: Fault
    text: str
    raised: bool = False
    """The log holds an exception; the process was not just killed."""
    fix: str = ""
    topic: Topic = ""
    in_loader: bool = False
    """It came from the code that puts the model's own tensors in their places."""

    @property
    def out_of_memory(self) -> bool:
        return self.topic == "memory"

    @property
    def port_taken(self) -> bool:
        return self.topic == "port"


@dataclass(frozen=True)
class _Error:
    text: str
    frames: tuple[str, ...]
    handled: bool
    """Another was raised while it was being handled."""
    about_draft: bool


def root_cause(log: str, status: int | None = None) -> RootCause:
    """A log ends with "see above", so its first error counts, unless a later one is recognised and it is not."""
    lines = read_lines(log)
    errors = list(_errors(lines))
    causes = [_judge(error, log) for error in errors if not error.handled]
    if causes:
        known = [cause for cause in causes if cause.fault != "unknown"]
        # A loader's complaint often stands on another: a full disk, a failed import, a lost network.
        doubts = (_judge(error, log) for error in errors if error.handled)
        others = [each for each in known if each.fault != "model"] + [each for each in doubts if each.fault == "host"]
        return next(iter(others or known or causes))
    text = [line.text.strip() for line in lines if line.level in ("", "ERROR", "CRITICAL") and line.text[:1].strip()]
    for said in (each for each in text if not _SURVIVED.search(each) and not _ECHO.search(each)):
        if (rule := _rule_for(said)) and (rule in HOST or len(text) <= 3):
            return RootCause(fault=rule.fault, text=said[:600], fix=rule.fix, topic=rule.topic)
    if crash := next(filter(_CRASH.search, text), None):
        return RootCause(fault="unknown", text=crash[:300], raised=True, fix=UNKNOWN)
    if status == 137 or re.search(r"exit code:? -9\b|Failed core proc\(s\): \{'\w+': -9\}", log):
        killed = "the process was killed, most likely for lack of host memory"
        return RootCause(fault="host", text=killed, fix="Give the host or its container more memory.")
    last = next((line.text for line in reversed(lines) if line.text.strip()), "it wrote nothing")[:300]
    return RootCause(fault="unknown", text=last if status is None else f"exit status {status}; {last}", fix=UNKNOWN)


def _errors(lines: list[Line]) -> Iterator[_Error]:
    frames: list[str] = []
    statement = ""
    drafting = survived = False
    for index, (level, text) in enumerate(lines):
        drafting |= text.startswith(("Loading drafter model", "Loading draft model"))
        if text.startswith("Traceback"):
            frames, survived = [], index > 0 and _SURVIVED.search(lines[index - 1].text) is not None
        elif text.lstrip().startswith("File "):
            frames.append(text.strip())
        elif text.lstrip().startswith("assert "):
            statement = text.strip()
        elif _EXCEPTION.match(text):
            if level in ("", "ERROR", "CRITICAL") and not survived and not _ECHO.search(text):
                after = [line.text for line in lines[index + 1 : index + 3]]
                handled = any(line.startswith("During handling of the above") for line in after)
                bare = text.strip() == "AssertionError" and statement
                yield _Error(
                    f"{text}: {statement}" if bare else _message(lines, index), tuple(frames), handled, drafting
                )
            frames, statement, survived = [], "", False


def _message(lines: list[Line], index: int) -> str:
    """With the lines that go on from it, as pydantic's, NCCL's and CUDA's do."""
    parts = [lines[index].text]
    for level, text in lines[index + 1 : index + 5]:
        ends = text.lstrip().startswith(("Traceback", "File ", "During handling", "The above", "[")) or not text.strip()
        if ends or level != lines[index].level or _EXCEPTION.match(text):
            break
        parts.append(text)
    # pydantic quotes its whole input, and a refusal lists all that would have been taken.
    text = re.sub(
        r"\[type=\w+, input_value=.*|(Supported architectures|Must be one of|chose from).*", "", " ".join(parts)
    )
    return " ".join(text.split())[:MOST_CHARACTERS]


def _rule_for(text: str) -> Rule | None:
    # Names of tensors and paths are the publisher's or the user's words, and may hold any of ours.
    bare = re.sub(r"(from checkpoint:|The available parameters).*", r"\1", text)
    return next((rule for rule in RULES if re.search(rule.pattern, bare)), None)


def _judge(error: _Error, log: str) -> RootCause:
    frames, text = " ".join(error.frames), error.text[:600]
    rule = _rule_for(error.text)
    if (rule is None or rule.fault == "model") and (error.about_draft or _COMPANION.search(frames)):
        rule = _rule_for("draft")
    if rule is None:
        in_loader = any(map(_LOADER.search, error.frames[-6:]))
        return RootCause(fault="unknown", text=text, raised=True, fix=UNKNOWN, in_loader=in_loader)
    if rule.fault == "model" and (flag := _OVERRIDES.search(log)):
        fix = f"--{flag[1].replace('_', '-')} changes how the checkpoint is read: try without it. Otherwise: {rule.fix}"
        return RootCause(fault="unknown", text=text, raised=True, fix=fix)
    return RootCause(fault=rule.fault, text=text, raised=True, fix=_with_gpu(rule, error.text), topic=rule.topic)


def _with_gpu(rule: Rule, text: str) -> str:
    least = re.search(r"(?:Min(?:imum)?|Required) capabilit\w+:? \[?(\d{2,3})|of at least (\d+)\.(\d)", text)
    if rule.fault != "card" or least is None:
        return rule.fix
    capability = int(least[1] or least[2] + least[3]) / 10
    example = (
        "b200" if capability > 9 else "h100-sxm" if capability > 8.9 else "l40s" if capability > 8 else "a100-80gb"
    )
    return f"Use a GPU of compute capability {capability:g} or more, such as {example}."
