"""The commands that a release and every later commit are both given, in this order, on that release's home."""

import json
import re

from tests.releases.archive import HOME
from tests.support.command import run

AS_ITS_OWNER = {"DROPGATE_HOST": "bench", "LOGNAME": "operator"}
JUDGED = ("verdict", "tasks", "against_source", "drift", "digest", "candidate", "evidence", "reused", "terms")
MOVED = ("promoted", "version", "incumbent_version")
COMMANDS = {
    "status --recent 50": ("slots", "recent"),
    "report {failed} -o {home}/report.html": ("path",),
    "report {converted} -o {home}/converted.html": ("path",),
    "compare {first} {second}": ("verdict", "tasks", "flips", "items"),
    "compare {first} {failed}": ("verdict", "tasks", "flips", "items"),
    "serve chat --print": ("command", "version", "engine"),
    "gc --budget 0 --dry-run": ("kept_bytes",),
    "promote {failed}": ("error",),
    "triage {home}/models/first": (*JUDGED, *MOVED),
    "triage {home}/models/wrong": (*JUDGED, *MOVED),
    "triage {home}/models/first --quantize fp8 --no-promote": (*JUDGED, *MOVED, "savings"),
    "promote {waiting}": (*JUDGED, *MOVED, "run_id"),
    "rollback chat --reason drill": ("slot", "version", "replaced", "why", "rollback"),
    "rollback chat --to 2": ("slot", "model", "version", "replaced"),
    "serve chat --print --port 9": ("command", "version"),
    "sweep {home}/models/first --recipe fp8": ("results",),
    "sweep {home}/models/absent": ("error",),
    "check {home}/models/first": ("verdict",),
    "fit {home}/models/first --gpu l4 --quantize fp8": ("fits", "gpu"),
    "size {home}/models/first": (),
    "doctor": ("host", "role"),
    "init --force": ("path",),
}
"""Each with the fields that must keep their values. All the others must still be there."""
CLOCKS = ("at_s", "started_s", "used_s")


def answer(command, home, runs, **options):
    """With what differs from one replay to the next made the same."""
    env = AS_ITS_OWNER | {"DROPGATE_HOME": home} | options.pop("env", {})
    result = run(*command.format(home=home, **runs).split(), "--json", env=env, **options)
    assert result.stdout, result.stderr
    text = result.stdout.replace(str(home), HOME)
    known = "|".join(runs.values())
    text = re.sub(rf'("run_id": ")(?!{known})[0-9a-f]{{32}}', r"\1another", text)
    timeless = json.loads(text, object_hook=lambda found: found | dict.fromkeys(found.keys() & CLOCKS, 0))
    return {"exit_code": result.returncode, "json": timeless}


def fields(value, at=""):
    """The path of every field, such as `slots[].production.version`."""
    if isinstance(value, list):
        return {path for item in value for path in fields(item, f"{at}[]")}
    if not isinstance(value, dict):
        return set()
    return {path for name, inner in value.items() for path in (f"{at}.{name}", *fields(inner, f"{at}.{name}"))}


def as_far_as(old, new):
    """`new` without the fields that have been added since `old`, and with `old`'s last digits in its floats."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: as_far_as(old[name], new[name]) for name in old if name in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    if isinstance(old, float) and isinstance(new, float) and abs(old - new) <= 1e-9:
        return old
    return new
