"""llm-compressor's recipes, and the modules that they must leave alone."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import yaml

from dropgate import paths
from dropgate.checkpoint.headers import Tensor
from dropgate.config.files import read_yaml, suggest
from dropgate.config.schemes import FALLBACK_SCHEME, NVFP4, SCHEMES, Format, scheme_name
from dropgate.config.site import site_path
from dropgate.errors import InputError
from dropgate.fit.inventory import LAYER

HEAD = "re:.*lm_head$"
BUDGET = "extra_bytes_percent"
MOST_EXTRA_PERCENT = 300
ROUNDS, CORRECTS = "QuantizationModifier", "GPTQModifier"


@dataclass(frozen=True)
class Group:
    scheme: str
    targets: tuple[str, ...]
    ignore: tuple[str, ...]
    """Its modifier's."""


@dataclass(frozen=True)
class Recipe:
    name: str
    document: Mapping[str, Any]
    extra_percent: float = 0
    """How much larger the output may be, for keeping the layers that suffer most in FP8 or 16 bits."""

    @cached_property
    def groups(self) -> list[Group]:
        return [
            Group(scheme, _patterns(targets), _patterns(settings.get("ignore")))
            for settings in _quantising(self.document)
            for scheme, targets in _schemes(settings)
        ]

    @property
    def scheme(self) -> str:
        """The narrowest."""
        return min((group.scheme for group in self.groups), key=list(SCHEMES).index)

    @property
    def format(self) -> Format:
        return SCHEMES[self.scheme].format

    @property
    def calibrated(self) -> bool:
        weighs_inputs = "imatrix" in str(self.document)
        return SCHEMES[self.scheme].calibrates_inputs or not self.only_rounds or weighs_inputs or self.extra_percent > 0

    @property
    def only_quantises(self) -> bool:
        """It smooths or rotates nothing and adds no scales for the cache, so its weights stay near the source's."""
        modifiers = _modifiers(self.document)
        return all(name in (ROUNDS, CORRECTS) and not each.get("kv_cache_scheme") for name, each in modifiers)

    @property
    def only_rounds(self) -> bool:
        return self.only_quantises and all(name == ROUNDS for name, _ in _modifiers(self.document))

    def group_of(self, module: str, *, own_ignore: bool = True) -> int | None:
        """As vLLM chooses: the first that names it, or else the first that takes every linear layer."""
        open_ = [(n, g) for n, g in enumerate(self.groups) if not (own_ignore and is_ignored(module, g.ignore))]
        named = (number for number, group in open_ if is_ignored(module, group.targets))
        return next(named, next((number for number, group in open_ if "Linear" in group.targets), None))

    def ignoring(self, tensors: Mapping[str, Tensor], layers: int) -> list[str]:
        """The recipe's own list, and the patterns of quant/ignore.yaml that this checkpoint may have a use for."""
        shipped = yaml.safe_load(paths.bundled("quant", "ignore.yaml").read_bytes())
        modules = {module_of(name) for name, tensor in tensors.items() if len(tensor.shape) > 1}
        used = [
            pattern
            for group in shipped.values()
            for pattern in group
            if not tensors or any(is_ignored(m, [pattern]) for m in modules)
        ]
        numbers = {
            int(match[1][:9]) for name in modules if (match := LAYER.search(name)) and not is_ignored(name, used)
        }
        drafts = [f"re:.*layers\\.{number}\\..*" for number in sorted(numbers) if number >= layers]
        own = [pattern for pattern in self.groups[0].ignore if all(pattern in group.ignore for group in self.groups)]
        return list(dict.fromkeys([*own, HEAD, *used, *drafts]))

    def with_ignore(self, patterns: list[str]) -> Mapping[str, Any]:
        document = copy.deepcopy(self.document)
        for settings in _quantising(document):
            settings["ignore"] = list(dict.fromkeys([*_patterns(settings.get("ignore")), *patterns]))
        return document

    def keeping(self, in_fp8: Sequence[str], as_they_are: Sequence[str], *, all_of_it: bool) -> "Recipe":
        """With its budget spent on these targets. If nothing is left in NVFP4, the output does not claim any."""
        document = self.with_ignore(list(as_they_are))
        if in_fp8:
            (settings,) = _quantising(document)
            settings["scheme"] = {FALLBACK_SCHEME: list(in_fp8)} | ({} if all_of_it else {self.scheme: ["Linear"]})
        return Recipe(self.name, document)


def module_of(tensor_name: str) -> str:
    return tensor_name.removesuffix(".weight")


def is_ignored(module: str, patterns: Iterable[str]) -> bool:
    """As compressed-tensors reads them: a whole name, or after `re:` a regular expression from its start."""
    return any(re.match(p[3:], module) if p.startswith("re:") else p == module for p in patterns)


def load_recipe(name: str) -> Recipe:
    """From `recipes/` beside the site file, else one that ships. `NAME@5` gives it a budget of 5% more bytes."""
    folders = (paths.bundled("quant", "recipes"), site_path().parent / "recipes")
    known = {path.stem: path for folder in folders for path in sorted(folder.glob("*.y*ml"))}
    stem, at, budget = (name, "", "") if name in known else name.partition("@")
    if (path := known.get(stem) or known.get(stem.lower())) is None:
        raise InputError(f"There is no recipe {stem!r}.", suggest(stem, [*known, "auto", "none"]))
    written = read_yaml(path)
    try:
        document = {  # llm-compressor passes over, in silence, a stage or a group that lacks its suffix.
            _named(stage, "stage"): {_named(group, "modifiers"): each for group, each in groups.items()}
            for stage, groups in written.items()
            if stage != BUDGET
        }
        extra = _percent(budget if at else written.get(BUDGET, 0), name if at else f"{path}: {BUDGET}")
        recipe = Recipe(f"{path.stem}@{extra:g}" if at else path.stem, document, extra)
        patterns = [pattern for group in recipe.groups for pattern in (*group.targets, *group.ignore)]
        for pattern in patterns:
            is_ignored("", [pattern])
        if not patterns:
            raise ValueError("no modifier has a scheme")
    except (AttributeError, TypeError, ValueError, KeyError, re.error) as error:
        raise InputError(f"{path} is not an llm-compressor recipe: {' '.join(str(error).split())}") from None
    if unknown := [group.scheme for group in recipe.groups if group.scheme not in SCHEMES]:
        raise InputError(f"{path}: the scheme {unknown[0]} cannot be verified.", f"Use: {', '.join(SCHEMES)}.")
    named = all(isinstance(settings.get("scheme"), str) for settings in _quantising(document))
    if extra and not (named and recipe.format is NVFP4 and [g.targets for g in recipe.groups] == [("Linear",)]):
        raise InputError(f"{name}: a budget of bytes needs a recipe with one NVFP4 scheme, for the target Linear.")
    return recipe


def _named(key: str, suffix: str) -> str:
    return key if key.endswith(f"_{suffix}") else f"{key}_{suffix}"


def _percent(written: object, where: str) -> float:
    text = ("" if written is None else str(written)).removesuffix("%").strip()
    if not re.fullmatch(r"\d{1,3}(\.\d{1,6})?", text) or float(text) > MOST_EXTRA_PERCENT:
        raise InputError(f"{where}: {text[:40]!r} is not a percentage from 0 to {MOST_EXTRA_PERCENT}.")
    return float(text)


def _modifiers(document: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [modifier for stage in document.values() for group in stage.values() for modifier in group.items()]


def _quantising(document: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [settings for _, settings in _modifiers(document) if settings.get("scheme") or settings.get("config_groups")]


def _schemes(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """With their targets."""
    scheme = settings.get("scheme") or {}
    presets = {scheme: settings.get("targets") or "Linear"} if isinstance(scheme, str) else scheme
    yield from ((name.upper(), targets) for name, targets in presets.items())
    yield from ((scheme_name(group), group["targets"]) for group in (settings.get("config_groups") or {}).values())


def _patterns(written: str | Iterable[str] | None) -> tuple[str, ...]:
    return (written,) if isinstance(written, str) else tuple(written or ())
