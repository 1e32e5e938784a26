"""Which dropgate this is. Installs from git share a version number, so a digest of the code goes with it."""

import functools
import hashlib
from importlib.metadata import version
from pathlib import Path


@functools.cache
def build() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        if "bundled" not in path.relative_to(package).parts:  # Those are the operator's to edit.
            digest.update(path.read_bytes())
    return f"{version('dropgate')} ({digest.hexdigest()[:8]})"
