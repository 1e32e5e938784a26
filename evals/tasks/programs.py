"""HumanEval, scored in dropgate's sandbox. lm-eval's own version runs the model's code in its own process."""

import re
from typing import Any

import datasets

from dropgate.errors import InputError
from dropgate.evaluation.code_sandbox import runs_to_its_end


def humaneval(generated_code: bool = False, path: str = "openai/openai_humaneval", **options: Any) -> Any:
    if not generated_code:
        raise InputError(
            "code_humaneval runs code that the model writes.", "Set allow.generated_code in the site file."
        )
    runs_to_its_end("")  # Raises now, and not after the boot, if there is no sandbox.
    return datasets.load_dataset(path, data_files=options.get("data_files"))


def passes_tests(doc: dict[str, Any], replies: list[str]) -> dict[str, float]:
    """The prompt goes first for its imports and helpers; the reply's own definition then replaces its stub."""
    blocks = re.findall(r"```[\w+]*\n(.*?)(?:```|\Z)", replies[0], re.DOTALL) or replies[:1]
    code = next((block for block in reversed(blocks) if f"def {doc['entry_point']}" in block), blocks[0])
    code = re.sub(r"^from __future__ .*$", "", code, flags=re.MULTILINE)
    return {
        "pass": float(runs_to_its_end(f"{doc['prompt']}\n{code}\n\n{doc['test']}\n\ncheck({doc['entry_point']})\n"))
    }
