"""All that programs can name: commands, flags, config keys and flow parameters.

Run as a script, it prints them for the dropgate on the import path.
"""

import ast
import inspect
import json
import typing

import typer
from pydantic import BaseModel

from dropgate import paths
from dropgate.cli import app
from dropgate.config.site import Site
from dropgate.evaluation.suite import Suite


def commands():
    group = typer.main.get_command(app)
    return {
        name: sorted(spelling for option in command.params for spelling in (*option.opts, *option.secondary_opts))
        for name, command in group.commands.items()
    }


def config_keys():
    def keys(kind, at):
        if inspect.isclass(kind) and issubclass(kind, BaseModel):
            for name, field in kind.model_fields.items():
                yield f"{at}.{name}"
                yield from keys(field.annotation, f"{at}.{name}")
        for inner in typing.get_args(kind):
            yield from keys(inner, at)

    return sorted({*keys(Site, "site"), *keys(Suite, "suite")})


def flows():
    """Each flow's parameters in their order, with their defaults."""
    found = {}
    for path in sorted(paths.bundled("flows").glob("*.py")):
        (function,) = (node for node in ast.parse(path.read_bytes()).body if getattr(node, "name", "") == path.stem)
        for argument in function.args.args:
            argument.annotation = None
        found[path.stem] = ast.unparse(function.args).split(", ")
    return found


if __name__ == "__main__":
    print(json.dumps({each.__name__: each() for each in (commands, config_keys, flows)}))
