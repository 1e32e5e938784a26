"""Suite files."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from dropgate import paths
from dropgate.config.files import Section, added_key, load_yaml, suggest
from dropgate.config.site import Lower, NearFile, site_path
from dropgate.config.units import Count, Points, Share
from dropgate.engine.client.remote import checked_url, checked_variable
from dropgate.errors import InputError

Match = Literal["exact", "contains", "number", "math", "choice", "regex", "json", "judge"]


class JudgeChoice(Section):
    url: Annotated[str, AfterValidator(checked_url)]
    model: str
    rubric: Annotated[str, Field(min_length=1)]
    key_variable: Annotated[str, AfterValidator(checked_variable)] | None = None
    """The name of the variable that holds its key. With none, no key is sent."""
    head_to_head: bool = True
    """If false, items with no answer are marked by the rubric alone."""
    max_tokens: Count = 4096
    concurrency: Count = 16
    body: dict[str, Any] = Field(default_factory=dict)


class SuiteTask(Section):
    name: str
    """An lm-eval task, group or tag; or, with `file`, a name of the team's own."""
    when: Literal["always", "tools", "images"] = "always"
    file: NearFile | None = None
    prompt: str | tuple[str, ...] | None = None
    """The file's column, or several, which are joined in this order."""
    ignore: tuple[str, ...] = added_key(())
    answer: str | None = None
    match: Annotated[Match, Lower] = "contains"
    """Given for one of lm-eval's tasks, it takes the place of that task's filter and metric."""
    json_schema: dict[str, Any] | None = added_key(None)
    judge: JudgeChoice | None = added_key(None)
    slices: tuple[str, ...] | None = added_key(None)
    """The columns that the score is broken down by."""
    max_tokens: Count = 256
    metric: str | None = None
    filter: str | None = None
    floor: Share | None = None
    margin_points: Points | None = None
    margin_percent: Points | None = None
    blocking: bool = True
    items: Count | None = None
    """Use only this many, drawn with the suite's seed."""
    repeats: Count = 1
    config: dict[str, Any] = Field(default_factory=dict)
    """Keys of lm-eval's task configuration to override, such as `num_fewshot`."""

    @model_validator(mode="after")
    def _one_margin(self) -> Self:
        if self.margin_points and self.margin_percent:
            raise ValueError("give margin_points or margin_percent, not both")
        if self.file is None and (keys := self.model_fields_set & {"prompt", "answer", "ignore", "max_tokens"}):
            raise ValueError(f"{min(keys)} belongs to a task with a file; override lm-eval's tasks under config")
        if self.file is None and self.graded and (self.filter or self.metric):
            raise ValueError("give match, or lm-eval's filter and metric, not both")
        if (self.match == "judge") != (self.judge is not None):
            raise ValueError("match: judge and a judge, with its url, model and rubric, go together")
        if self.json_schema is not None and self.match != "json":
            raise ValueError("json_schema needs match: json")
        return self

    @field_validator("slices", "ignore", mode="before")
    @classmethod
    def _one_column(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    @property
    def graded(self) -> bool:
        """By dropgate, and not by lm-eval."""
        return self.file is not None or "match" in self.model_fields_set


class Suite(Section):
    format: Literal[1] = 1
    seed: int = 0
    include: tuple[NearFile, ...] = ()
    """Folders of the team's own lm-eval tasks."""
    tasks: tuple[SuiteTask, ...] = Field(min_length=1)

    def tasks_for(self, *, tools: bool, images: bool) -> list[SuiteTask]:
        return [task for task in self.tasks if {"always": True, "tools": tools, "images": images}[task.when]]

    @field_validator("tasks", mode="before")
    @classmethod
    def _bare_names(cls, tasks: Any) -> Any:
        return (
            [{"name": task} if isinstance(task, str) else task for task in tasks] if isinstance(tasks, list) else tasks
        )

    @field_validator("tasks")
    @classmethod
    def _can_decide(cls, tasks: tuple[SuiteTask, ...]) -> tuple[SuiteTask, ...]:
        names = [task.name for task in tasks]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"{twice} is listed twice")
        if tasks and not any(task.blocking and task.when == "always" for task in tasks):
            raise ValueError("no task blocks, so every model would pass")
        return tasks


def find_suite(name: str, relative_to: Path = Path()) -> Path:
    """A file, or a name: in `suites/` beside the site file, else one that ships."""
    if name.lower().endswith((".yaml", ".yml")) or "/" in name:
        return (relative_to / Path(name).expanduser()).resolve()
    folders = (paths.bundled("evals", "suites"), site_path().parent / "suites")
    known = {path.stem: path.resolve() for folder in folders for path in sorted(folder.glob("*.y*ml"))}
    if name not in known:
        raise InputError(f"There is no suite {name!r}.", suggest(name, known))
    return known[name]


def load_suite(path: Path) -> Suite:
    return load_yaml(path, Suite)
