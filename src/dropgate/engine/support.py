"""What one vLLM release can load and parse, read from its source without importing it.

`python -m dropgate.engine.support` writes configs/engines/ for the default releases.
"""

import ast
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Literal

from dropgate import paths
from dropgate.config.site import EngineChoice
from dropgate.engine.environment import Engine, choose_engine, installed_packages, pins_for, release_of
from dropgate.environments import run_uv
from dropgate.values import Frozen


class Support(Frozen):
    format: Literal[1] = 1
    version: str
    architectures: frozenset[str]
    """That generate text."""
    through_transformers: frozenset[str]
    """That vLLM has no code for, but may run through its Transformers backend."""
    model_types: frozenset[str]
    """Whose config loads with no code from the repo."""
    tool_parsers: frozenset[str]
    reasoning_parsers: frozenset[str]
    obeys_tokenizer_class: bool
    """Its transformers builds a declared LlamaTokenizer even over a byte-level vocabulary, as early 5.x did."""


def shipped_support() -> list[Support]:
    """Oldest first."""
    found = [Support.model_validate_json(path.read_bytes()) for path in paths.bundled("configs", "engines").glob("*")]
    return sorted(found, key=lambda support: release_of(support.version))


def support_of(engine: Engine) -> Support | None:
    """None for an engine that is neither shipped nor installed yet; its boot then decides."""
    shipped = next((support for support in shipped_support() if support.version == engine.version), None)
    if shipped and not engine.location:
        return shipped
    packages = installed_packages(engine)
    try:
        return read_support(packages, engine.version) if packages else None
    except (OSError, KeyError):  # A release whose source is laid out in another way.
        return None


def read_support(packages: Path, version: str) -> Support:
    models = _tables(packages / "vllm/model_executor/models/registry.py")
    tables = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
    native = {name for table in tables for name in models[table]}
    auto = packages / "transformers/models/auto"
    classes = _tables(auto / "modeling_auto.py")
    generating = ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")
    configs = [
        _tables(path).get("CONFIG_MAPPING_NAMES", {}) for path in auto.glob("*auto*.py") if "model" not in path.name
    ]
    own_configs = _tables(packages / "vllm/transformers_utils/config.py")["_CONFIG_REGISTRY"]
    backend = packages / "transformers/tokenization_utils_tokenizers.py"
    return Support(
        obeys_tokenizer_class=backend.exists() and b"_tokenizer_json_has_byte_level" not in backend.read_bytes(),
        version=version,
        architectures=frozenset(native),
        through_transformers=frozenset(
            {name for table in generating for name in classes[table].values() if name} - native
        ),
        model_types=frozenset(name for table in (*configs, own_configs) for name in table),
        tool_parsers=frozenset(_tables(packages / "vllm/tool_parsers/__init__.py")["_TOOL_PARSERS_TO_REGISTER"]),
        reasoning_parsers=frozenset(_tables(packages / "vllm/reasoning/__init__.py")["_REASONING_PARSERS_TO_REGISTER"]),
    )


def _tables(path: Path) -> dict[str, dict[str, str]]:
    """A module's top-level tables with text keys: dicts, calls with keywords, and lists of pairs."""
    tables: dict[str, dict[str, str]] = {}
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            tables.setdefault(ast.unparse(target), {}).update(_entries(statement.value))
    return tables


def _entries(node: ast.expr) -> dict[str, str]:
    def text(value: ast.expr | None) -> str:
        return value.value if isinstance(value, ast.Constant) and isinstance(value.value, str) else ""

    found: dict[str, str] = {}
    if isinstance(node, ast.Dict):
        found = {text(key): text(value) for key, value in zip(node.keys, node.values, strict=True)}
    elif isinstance(node, ast.List):
        found = {text(pair.elts[0]): text(pair.elts[-1]) for pair in node.elts if isinstance(pair, ast.Tuple)}
    elif isinstance(node, ast.Call):
        found = {keyword.arg: text(keyword.value) for keyword in node.keywords if keyword.arg}
        for inner in (*node.args, *(keyword.value for keyword in node.keywords if keyword.arg is None)):
            found |= _entries(inner)
    return {key: value for key, value in found.items() if key}


def _write(engine: Engine) -> None:
    pinned = re.findall(r"^transformers==\S+", pins_for(engine).read_text(), re.MULTILINE)
    with tempfile.TemporaryDirectory() as scratch:
        wanted = (f"{engine.package}=={engine.version}", *pinned)
        run_uv("pip", "install", "--no-deps", "--python", sys.executable, "--target", scratch, *wanted)
        support = read_support(Path(scratch), engine.version)
    fields = (f'"{name}": {json.dumps(value, default=sorted)}' for name, value in support)
    text = "{" + ",\n ".join(fields) + "}\n"
    paths.bundled("configs", "engines", f"vllm-{engine.version}.json").write_text(text)


if __name__ == "__main__":
    for on_cpu in (True, False):
        _write(choose_engine(EngineChoice(), on_cpu=on_cpu))
