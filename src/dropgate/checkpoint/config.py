"""config.json as vLLM sees it: overrides applied, the language model's part found, and defaults filled in."""

import functools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dropgate import paths

Json = Mapping[str, Any]
TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
MAX_SIZE = 2**40


class BadConfigError(ValueError):
    """A size is missing or makes no sense. Callers turn it into a finding or into bad input."""


@contextmanager
def reading_config() -> Iterator[None]:
    """A stranger's JSON can hold any type in any place."""
    try:
        yield
    except BadConfigError:
        raise
    except (TypeError, LookupError, AttributeError, ValueError, ArithmeticError) as error:
        raise BadConfigError(f"a value is of the wrong kind ({type(error).__name__}: {str(error)[:200]})") from error


@functools.cache
def shipped_defaults() -> Mapping[str, Json]:
    return dict(json.loads(paths.bundled("configs", "model_defaults.json").read_bytes())["defaults"])


@dataclass(frozen=True)
class Sizes:
    """One section of a config. Families spell the same size differently, so each look-up takes several names."""

    written: Json
    defaults: Json

    def get(self, *names: str) -> Any:
        for name in names:
            if self.written.get(name) is not None:
                return self.written[name]
        # A key that is written as null switches its default off.
        return next((self.defaults[name] for name in names if name in self.defaults and name not in self.written), None)

    def number(self, *names: str, default: int | None = None) -> int:
        value = self.get(*names)
        if value is None and default is not None:
            return default
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < MAX_SIZE:
            raise BadConfigError(f"{names[0]} is {'missing' if value is None else repr(value)[:60]}")
        return int(value)

    def positive(self, *names: str, default: int | None = None) -> int:
        if (value := self.number(*names, default=default)) == 0:
            raise BadConfigError(f"{names[0]} is 0")
        return value


class ModelConfig:
    def __init__(self, config: Json, overrides: Json | None = None) -> None:
        self.raw = _merged(config, overrides or {})
        inner = next((self.raw[name] for name in TEXT_SECTIONS if isinstance(self.raw.get(name), dict)), None)
        self.model_type = str(self.raw.get("model_type", ""))
        text = self.raw if inner is None else inner
        self.family = str(text.get("model_type") or self.model_type).removesuffix("_text")
        self.text = Sizes(text, shipped_defaults().get(self.family, {}))
        vision = self.raw.get("vision_config")
        self.vision = Sizes(vision, {}) if isinstance(vision, dict) else None

    @property
    def architectures(self) -> list[str]:
        named = self.raw.get("architectures")
        return [str(name) for name in named] if isinstance(named, list) else []

    @property
    def dtype(self) -> str | None:
        found = (section.get(name) for section in (self.raw, self.text.written) for name in ("dtype", "torch_dtype"))
        return next((str(dtype) for dtype in found if dtype), None)

    @property
    def tied(self) -> bool:
        for section in (self.text.written, self.raw, self.text.defaults):
            if section.get("tie_word_embeddings") is not None:
                return bool(section["tie_word_embeddings"])
        return False

    @property
    def quantization(self) -> Json:
        sections = (self.raw, self.text.written)
        found = (section.get(name) for section in sections for name in ("quantization_config", "compression_config"))
        return next((block for block in found if isinstance(block, dict)), {})

    @property
    def ropes(self) -> dict[str, Json]:
        """RoPE settings by layer type, or under "" when all layers share them."""
        rope = self.text.get("rope_scaling", "rope_parameters")
        if not isinstance(rope, dict):
            return {"": {}}
        by_type: dict[str, Json] = {name: value for name, value in rope.items() if isinstance(value, dict)}
        return by_type or {"": rope}


def main_config(documents: Mapping[str, Json]) -> Json:
    """config.json, or else Mistral's params.json in the same words."""
    params = documents.get("params.json")
    if "config.json" in documents or not params:
        return documents.get("config.json", {})
    names = {"dim": "hidden_size", "n_layers": "num_hidden_layers", "hidden_dim": "intermediate_size"}
    names |= {"n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads"}
    names |= {"tied_embeddings": "tie_word_embeddings", "vision_encoder": "vision_config"}
    family = "mistral-experts" if params.get("moe") else "mistral"
    basis = {"model_type": family, "architectures": ["MistralForCausalLM"], "sliding_window": None}
    return basis | {"max_position_embeddings": 128_000} | {names.get(key, key): value for key, value in params.items()}


def rope_type(rope: Json) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def _merged(base: Json, changes: Json) -> dict[str, Any]:
    merged = dict(base)
    for name, value in changes.items():
        is_section = name.endswith("_config") and isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = _merged(base[name], value) if is_section else value
    return merged
