"""Reading vLLM's log: its lines, its memory figures and its kernels."""

import re
from typing import NamedTuple

from dropgate.runtime.values import Frozen

_PREFIXES = (
    r"[\w.-]*[-_](\d+|server|openai) +\| |vllm\w* +\| ",  # Compose
    r"[A-Z][a-z]{2} [ \d]\d [\d:]{8} \S+ [\w.-]+\[\d+\]: ",  # journald
    r"\[pod/[^\]]*\] ",
    r"\[?\d{4}-\d\d-\d\d[T ][\d:.,]+(Z|[+-][\d:]{4,5})?\]? (std(out|err) [FP] |\| )?",
    r"\((?:[\w:\-]+ (?:\w+=\w+ )?pid=\d+[^)]*|(?:Engine|API|Worker|Vllm|VLLM)[\w:\-]*)\) ?",
    r"\[rank\d+\]: ?",
    r"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL):? [\d\-: .,]*\[?[\w./\-]+:\d+\] ?",
    r"\[(?P<torch>W)\d{3,4} [\d:.]+ [\w.]+:\d+\] ",
)
_PREFIX = re.compile(f"^(?:{'|'.join(_PREFIXES)})*")


class Line(NamedTuple):
    level: str
    """Empty for a line that no logger wrote."""
    text: str


class BootFigures(Frozen):
    weights_gib: float | None = None
    available_kv_gib: float | None = None
    kv_tokens: int | None = None
    max_concurrency: float | None = None
    kernels: tuple[str, ...] = ()


def read_lines(log: str) -> list[Line]:
    """Without colours, and without what loggers, workers and container runtimes put before each."""
    found = (_PREFIX.match(line) for line in re.sub(r"\x1b\[[\d;]*m", "", log).splitlines())
    return [
        Line(match["level"] or "WARNING" * bool(match["torch"]), match.string[match.end() :])
        for match in found
        if match
    ]


def boot_figures(log: str) -> BootFigures:
    def numbers(pattern: str) -> list[float]:
        return [float(text.replace(",", "")) for text in re.findall(pattern, log)]

    tokens = numbers(r"KV cache size: ([\d,]+) tokens")
    available = numbers(r"Available KV cache memory: (-?[\d.]+) GiB") or numbers(r"Explicitly set \(([\d.]+)/")
    kernel = re.compile(r"Using .{1,80}(backend|GEMM|[Kk]ernel)\w*|Selected \w+ for \w+")
    kernels = [match[0] for line in read_lines(log) if (match := kernel.match(line.text))]
    # Later releases log one table in their place: kind, count, backend, modules.
    kernels += [f"{kind}: {name}" for kind, name in re.findall(r" (attention|linear|moe) +\| +\d+ \| (.+?) +\|", log)]
    return BootFigures(
        weights_gib=max(numbers(r"Model loading took ([\d.]+) ?Gi?B"), default=None),
        available_kv_gib=min(available, default=None),
        kv_tokens=int(min(tokens)) if tokens else None,
        max_concurrency=min(numbers(r"tokens per request: ([\d.]+)x"), default=None),
        kernels=tuple(dict.fromkeys(kernels)),
    )
