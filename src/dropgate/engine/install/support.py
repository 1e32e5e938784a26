"""What one vLLM release can load and parse, read from its source without importing it.

`python -m dropgate.engine.install.support` writes configs/engines/ for the default releases.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Literal

from pydantic import Field

from dropgate import paths
from dropgate.checkpoint.metadata import stamp_of
from dropgate.config.site import EngineChoice
from dropgate.engine.install.environment import Engine, choose_engine, installed_packages, pins_for, release_of
from dropgate.engine.install.source_tables import Prefixes, tables, texts_like, weight_prefixes
from dropgate.runtime.damage import read_stored
from dropgate.runtime.environments import run_uv
from dropgate.runtime.values import Frozen, fingerprint
from dropgate.template.thinking import OPENING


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
    quantizations: frozenset[str] = frozenset()
    deprecated_quantizations: frozenset[str] = frozenset()
    modelopt_algorithms: frozenset[str] = frozenset()
    think_markers: dict[str, frozenset[str]] = Field(default_factory=dict)
    """By reasoning parser, what opens the thinking that it splits off."""
    seeing: frozenset[str] = frozenset()
    """The architectures that take images through transformers' own processors."""
    weight_prefixes: dict[str, Prefixes] = Field(default_factory=dict)
    """Of those that keep their language model under `language_model.model`."""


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
        return _read_once(packages, engine.version) if packages else None
    except (OSError, KeyError):  # A release whose source is laid out in another way.
        return None


def _read_once(packages: Path, version: str) -> Support:
    """Parsing takes seconds, so the answer is kept for as long as the install and this code are the same."""
    files = (
        packages / "vllm/model_executor/models/registry.py",
        Path(__file__),
        Path(__file__).with_name("source_tables.py"),
    )
    memo = paths.cache("support") / f"{fingerprint(version, [stamp_of(file) for file in files])}.json"
    if (support := read_stored(memo, Support)) is None:
        paths.write_atomically(memo, (support := read_support(packages, version)).model_dump_json())
    return support


def read_support(packages: Path, version: str) -> Support:
    models = tables(packages / "vllm/model_executor/models/registry.py")
    kinds = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
    native = {name for table in kinds for name in models[table]}
    auto = packages / "transformers/models/auto"
    classes = tables(auto / "modeling_auto.py")
    generating = ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")
    configs = [
        tables(path).get("CONFIG_MAPPING_NAMES", {}) for path in auto.glob("*auto*.py") if "model" not in path.name
    ]
    own_configs = tables(packages / "vllm/transformers_utils/config.py")["_CONFIG_REGISTRY"]
    backend = packages / "transformers/tokenization_utils_tokenizers.py"
    methods = tables(packages / "vllm/model_executor/layers/quantization/__init__.py")
    modelopt = tables(packages / "vllm/model_executor/layers/quantization/modelopt.py")
    parsers = tables(packages / "vllm/reasoning/__init__.py")["_REASONING_PARSERS_TO_REGISTER"]
    seeing = set(models["_MULTIMODAL_MODELS"]) & set(classes[generating[1]].values())
    renames = weight_prefixes(packages / "vllm/model_executor/models")
    return Support(
        quantizations=frozenset(methods.get("QuantizationMethods", ())),
        deprecated_quantizations=frozenset(methods.get("DEPRECATED_QUANTIZATION_METHODS", ())),
        modelopt_algorithms=frozenset(
            name for table in ("QUANT_ALGOS", "LINEAR_ALGOS") for name in modelopt.get(table, ())
        ),
        think_markers={
            name: found for name, file in parsers.items() if (found := _markers(packages / "vllm", name, file))
        },
        seeing=frozenset(seeing),
        weight_prefixes={
            n: renames[n] for n in sorted(seeing) if "language_model.model." in renames.get(n, {}).values()
        },
        obeys_tokenizer_class=backend.exists() and b"_tokenizer_json_has_byte_level" not in backend.read_bytes(),
        version=version,
        architectures=frozenset(native),
        through_transformers=frozenset(
            {name for table in generating for name in classes[table].values() if name} - native
        ),
        model_types=frozenset(name for table in (*configs, own_configs) for name in table),
        tool_parsers=frozenset(tables(packages / "vllm/tool_parsers/__init__.py")["_TOOL_PARSERS_TO_REGISTER"]),
        reasoning_parsers=frozenset(parsers),
    )


def _markers(vllm: Path, parser: str, module: str) -> frozenset[str]:
    files = (vllm / "reasoning" / f"{module}.py", vllm / "parser" / f"{parser}.py")
    return frozenset(marker for file in files for marker in texts_like(OPENING, file))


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
