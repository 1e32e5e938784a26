"""A load test's run in MLflow, in an experiment apart from the verdicts."""

from pathlib import Path

from dropgate.registry.markdown import as_markdown_text
from dropgate.registry.store import Registry
from dropgate.speed.figures import LoadTest


def publish(registry: Registry, test: LoadTest, folder: Path) -> LoadTest:
    """A metric's step is the concurrency."""
    (folder / "loadtest.json").write_text(test.model_dump_json(indent=1))
    plot(test, folder / "latency-against-throughput.png")
    tags = {
        name: str(value) for name, value in test.model_dump(exclude={"levels", "misses"}, exclude_none=True).items()
    }
    steps = {level.concurrency: level.model_dump(exclude={"concurrency"}, exclude_none=True) for level in test.levels}
    tags["mlflow.note.content"] = as_markdown_text(test.summary)
    run_id, url = registry.log_speed(f"{test.slot} v{test.version} on {test.host}", tags, steps, folder)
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
            axes.annotate(f"{level.concurrency} at once", point, (-10, 7), textcoords="offset points")
        axes.margins(0.15)
        axes.set(xlabel="output tokens a second", ylabel=f"{label}, ms", xlim=(0, None), ylim=(0, None))
        axes.legend()
    figure.savefig(path, dpi=110)
