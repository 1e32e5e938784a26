"""A load test's run in MLflow, in an experiment apart from the verdicts."""

import shutil
import time
from pathlib import Path

from dropgate import paths
from dropgate.errors import TransientError
from dropgate.loadtest.figures import LoadTest
from dropgate.registry.store import Registry
from dropgate.reports.markdown import as_markdown_text
from dropgate.runtime import progress


def publish(registry: Registry, test: LoadTest, folder: Path) -> LoadTest:
    """A metric's step is the concurrency."""
    (folder / "loadtest.json").write_text(test.model_dump_json(indent=1))
    plot(test, folder / "latency-against-throughput.png")
    tags = {
        name: str(value) for name, value in test.model_dump(exclude={"levels", "misses"}, exclude_none=True).items()
    }
    steps = {level.concurrency: level.model_dump(exclude={"concurrency"}, exclude_none=True) for level in test.levels}
    tags["mlflow.note.content"] = as_markdown_text(test.summary)
    try:
        run_id, url = registry.runs.log_speed(f"{test.slot} v{test.version} on {test.host}", tags, steps, folder)
    except TransientError as error:
        kept = shutil.copytree(folder, paths.home("loadtests") / time.strftime("%Y%m%d-%H%M%S"))
        progress.say(f"{error.message} The figures are kept in {kept}.")
        return test
    return test.model_copy(update={"run_id": run_id, "url": url})


def plot(test: LoadTest, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(f"{test.slot}, version {test.version}, on {test.host} ({test.gpu})", parse_math=False)
    speeds = [level.tokens_per_s for level in test.levels]
    panels = {"ttft": "first token", "itl": "between tokens", "latency": "whole request"}
    for axes, (name, label) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for percentile, style in ((50, "o-"), (99, "o--")):
            times = [getattr(level, f"{name}_p{percentile}_ms") for level in test.levels]
            axes.plot(speeds, times, style, label=f"p{percentile}")
        for level, point in zip(test.levels, zip(speeds, times, strict=True), strict=True):
            axes.annotate(f"{level.concurrency} at once", point, (-20, 9), textcoords="offset points")
        axes.set(
            xlabel="output tokens a second",
            ylabel=f"{label}, ms",
            xlim=(0, 1.25 * max(speeds)),
            ylim=(0, 1.2 * max(times)),
        )
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
