"""What lm-eval's results file says of the samples beside it."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, ValidationError

from dropgate.errors import InputError
from dropgate.runtime.values import Frozen

STAMP = r"_\d{4}-\d\d-\d\dT[\d.-]+"


class Results(Frozen):
    model_config = ConfigDict(extra="ignore")

    group_subtasks: dict[str, list[str]] = Field(default_factory=dict)
    higher_is_better: dict[str, dict[str, bool | None]] = Field(default_factory=dict)
    shots: dict[str, int | None] = Field(default_factory=dict, alias="n-shot")
    configs: dict[str, dict[str, Any]] = Field(default_factory=dict)
    chat_template: Any = None
    chat_template_sha: str | None = None
    fewshot_as_multiturn: bool | None = None
    system_instruction: str | None = None

    def asking(self, task: str) -> dict[str, object]:
        """How the task was put, as far as the file says. Two models may each have a chat template of their own."""
        shots = self.shots.get(task, self.configs.get(task, {}).get("num_fewshot"))
        said: dict[str, object] = {} if shots is None else {"examples": shots}
        if self.model_fields_set & {"chat_template", "chat_template_sha"}:
            said["chat template"] = chat = self.chat_template is not None or bool(self.chat_template_sha)
            said["system instruction"] = self.system_instruction or None
            if chat and shots:
                said["examples as turns"] = bool(self.fewshot_as_multiturn)
        return said


def read_results(folder: Path, stamp: str = "") -> dict[str, Results]:
    """By the time in their names, which their samples share; oldest first. `--output_path` may give the rest."""
    named = (
        (re.search(rf"({STAMP}|(?<=^results)_.*)\.json$", path.name), path) for path in folder.glob(f"*{stamp}.json")
    )
    found = {}
    for at, path in sorted((match[1], path) for match, path in named if match):
        try:
            found[at] = Results.model_validate(json.loads(path.read_bytes()))
        except (ValidationError, ValueError, RecursionError):
            raise InputError(f"{path} is not one of lm-eval's results files.") from None
    return found
