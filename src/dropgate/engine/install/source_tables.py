"""Tables and constants in vLLM's and transformers' source, read without importing it."""

import ast
import re
from pathlib import Path

Prefixes = dict[str, str | None]


def tables(path: Path) -> dict[str, dict[str, str]]:
    """A module's top-level tables with text keys: dicts, calls with keywords, and lists of texts or of pairs."""
    found: dict[str, dict[str, str]] = {}
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            found.setdefault(ast.unparse(target), {}).update(_entries(statement.value))
    return found


def texts_like(pattern: re.Pattern[str], path: Path) -> set[str]:
    nodes = ast.walk(ast.parse(path.read_bytes())) if path.exists() else ()
    return {text for node in nodes if pattern.fullmatch(text := _text(node).strip())}


def weight_prefixes(folder: Path) -> dict[str, Prefixes]:
    """By class, how its loader renames a checkpoint's prefixes. Only where that is all that it renames, and its table
    is written out or inherited."""
    sources = (
        source for path in sorted(folder.glob("*.py")) if b"ForConditionalGeneration" in (source := path.read_bytes())
    )
    classes = {
        node.name: node for source in sources for node in ast.parse(source).body if isinstance(node, ast.ClassDef)
    }

    def of_class(name: str) -> Prefixes | None:
        if name not in classes:
            return None
        for statement in classes[name].body:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "hf_to_vllm_mapper":
                return of_expression(statement.value)
        return next((of_class(ast.unparse(base)) for base in classes[name].bases if ast.unparse(base) in classes), None)

    def of_expression(node: ast.expr) -> Prefixes | None:
        if isinstance(node, ast.BinOp):
            left, right = of_expression(node.left), of_expression(node.right)
            return None if left is None or right is None else left | right
        if isinstance(node, ast.Attribute):
            return of_class(ast.unparse(node.value))
        given = {keyword.arg: keyword.value for keyword in node.keywords} if isinstance(node, ast.Call) else {}
        if "orig_to_new_prefix" not in given or given.keys() & {"orig_to_new_regex", "orig_to_new_renaming"}:
            return None
        try:
            others = ast.literal_eval(given["orig_to_new_substr"]) if "orig_to_new_substr" in given else {}
            return (
                None if any("model" in part for part in others) else dict(ast.literal_eval(given["orig_to_new_prefix"]))
            )
        except ValueError:
            return None

    return {name: prefixes for name in classes if (prefixes := of_class(name))}


def _text(node: ast.AST | None) -> str:
    if isinstance(node, ast.Tuple) and node.elts:
        return _text(node.elts[0])
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _entries(node: ast.expr) -> dict[str, str]:
    found: dict[str, str] = {}
    if isinstance(node, ast.Dict):
        found = {_text(key): _text(value) for key, value in zip(node.keys, node.values, strict=True)}
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):  # A Literal.
        found = dict.fromkeys(map(_text, node.slice.elts), "")
    elif isinstance(node, ast.List):
        found = {_text(each): _text(each.elts[-1]) if isinstance(each, ast.Tuple) else "" for each in node.elts}
    elif isinstance(node, ast.Call):
        found = {keyword.arg: _text(keyword.value) for keyword in node.keywords if keyword.arg}
        for inner in (*node.args, *(keyword.value for keyword in node.keywords if keyword.arg is None)):
            found |= _entries(inner)
    return {key: value for key, value in found.items() if key}
