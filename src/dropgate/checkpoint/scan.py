"""After the pull: the checkpoint's digest, and what its tensors' values show."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import Semaphore

from dropgate import paths
from dropgate.checkpoint.config import ModelConfig
from dropgate.checkpoint.headers import Tensor
from dropgate.checkpoint.metadata import GONE, Checkpoint, stamp_of
from dropgate.checkpoint.scales import AGAIN, judge_scales
from dropgate.checkpoint.stream import SCALE, FileScan, scan_file
from dropgate.errors import FilesChangedError, TransientError
from dropgate.findings import Finding, Staged, block, some, warn
from dropgate.runtime import progress
from dropgate.runtime.damage import read_stored
from dropgate.runtime.threads import side_by_side
from dropgate.runtime.values import fingerprint

SCAN_FORMAT = 2
PARALLEL_FILES = min(os.cpu_count() or 1, 8)
"""Hashing is the slow part, and takes a core for each file."""
WAIT = "Run it again once the files are at rest, or on a copy that nothing writes to."
MASK = re.compile(r"attn\.bias$|masked_bias$|mask$|(in|out)put_(min|max)$")
"""Buffers in which infinity is a proper value."""
RIGHTLY_ZERO = re.compile(r"bias|norm|zero|gate$|sinks|lora_|[._][kvq]_scale|offset|(in|out)put_(min|max)$")


def scan(checkpoint: Checkpoint) -> Staged[str]:
    """The value is the digest: the same for the same files, from the hub or in a folder."""
    tensors = {shard.name: shard.tensors for shard in checkpoint.shards}
    total = sum(checkpoint.source.files[name].size_bytes for name in checkpoint.files)
    turns = Semaphore(PARALLEL_FILES)

    def one(name: str) -> FileScan:
        with turns:
            return _scan_verified(checkpoint, name, tensors.get(name, {}), advance)

    with progress.bar("scanning", total, "bytes") as advance:
        scans = side_by_side(one, checkpoint.files)
    digest = fingerprint({name: result.sha256 for name, result in scans.items()})
    seen = list(scans.values())
    findings = (*_values(seen), *judge_scales(checkpoint, seen), *_tied_head(checkpoint, seen))
    return Staged(digest, f"{len(checkpoint.tensors):,} tensors, digest {digest[:12]}", findings)


def scan_ahead(checkpoint: Checkpoint, name: str) -> None:
    """Of one shard, for `scan` to find remembered. Whatever goes wrong here is for `scan` to meet and to report."""
    tensors = next(shard.tensors for shard in checkpoint.shards if shard.name == name)
    with suppress(FilesChangedError, OSError):
        _scan_remembered(checkpoint, name, tensors, lambda _: None)


@contextmanager
def holding(checkpoint: Checkpoint, digest: str) -> Iterator[None]:
    """For all work that reads a checkpoint in the name of its digest: raises unless the files had that digest from
    start to end. Whatever else went wrong meanwhile then says nothing."""

    def stamps() -> dict[str, str]:
        return {name: stamp_of(checkpoint.folder / name) for name in checkpoint.files}

    def sha256(name: str) -> str:
        if before[name] != checkpoint.stamps.get(name, before[name]):  # The same bytes may have been written again.
            return scan_file(checkpoint.folder / name, {}, lambda _: None).sha256
        return _scan_remembered(checkpoint, name, tensors.get(name, {}), lambda _: None).sha256

    before, tensors = stamps(), {shard.name: shard.tensors for shard in checkpoint.shards}
    changed = FilesChangedError(f"The files in {checkpoint.folder} have changed since they were digested.", WAIT)
    untouched = before.items() <= checkpoint.stamps.items()
    if not untouched and (GONE in before.values() or fingerprint({name: sha256(name) for name in before}) != digest):
        raise changed
    try:
        yield
    except Exception as error:
        if stamps() != before:
            raise changed from error
        raise
    if stamps() != before:
        raise changed


def _scan_verified(
    checkpoint: Checkpoint, name: str, tensors: Mapping[str, Tensor], advance: progress.Advance
) -> FileScan:
    source = checkpoint.source
    expected = source.files[name].sha256
    result = _scan_remembered(checkpoint, name, tensors, advance)
    if expected in (None, result.sha256):
        return result
    from dropgate.checkpoint import hub

    progress.say(f"{name} does not match the hub's checksum; fetching it again.")
    hub.download(source, name, again=True)
    result = _scan_remembered(checkpoint, name, tensors, lambda _: None)
    if result.sha256 != expected:
        raise TransientError(f"{name} arrived damaged twice.", "Check the network, any proxy, and this host's disk.")
    return result


def _scan_remembered(
    checkpoint: Checkpoint, name: str, tensors: Mapping[str, Tensor], advance: progress.Advance
) -> FileScan:
    path = checkpoint.folder / name
    stamp = stamp_of(path)
    changed = FilesChangedError(f"{path} changed while it was being read.", WAIT)
    if stamp != checkpoint.stamps.get(name, stamp):  # `tensors` are another file's.
        raise changed
    memo = paths.cache("scans") / f"{fingerprint(SCAN_FORMAT, stamp)}.json"
    if tensors and (remembered := read_stored(memo, FileScan)):
        advance(path.stat().st_size)
        return remembered
    result = scan_file(path, tensors, advance)
    if stamp_of(path) != stamp:
        raise changed
    if tensors:
        paths.write_atomically(memo, result.model_dump_json())
    return result


def _values(scans: list[FileScan]) -> Iterator[Finding]:
    if bad := [name for scan in scans for name in scan.non_finite if not MASK.search(name)]:
        yield block("non-finite-weights", f"NaN or Inf in {some(bad)}.", AGAIN)
    zero = [name for scan in scans for name in scan.all_zero]
    if empty := [name for name in zero if not SCALE.search(name) and not RIGHTLY_ZERO.search(name)]:
        yield warn("zero-weights", f"All zero: {some(empty)}.", "Harmless for a dead expert; the suite will tell.")
    if huge := [n for scan in scans for n in scan.huge if not MASK.search(n) and "scale" not in n]:
        yield warn("outlier-weights", f"Values of a billion or more in {some(huge)}.", "Suspect damaged data.")


def _tied_head(checkpoint: Checkpoint, scans: list[FileScan]) -> Iterator[Finding]:
    checksums = {name: value for scan in scans for name, value in scan.checksums.items()}
    heads = {value for name, value in checksums.items() if name.endswith("lm_head.weight")}
    embeddings = {value for name, value in checksums.items() if name.endswith("embed_tokens.weight")}
    if ModelConfig(checkpoint.config).tied and heads and embeddings and not heads & embeddings:
        yield warn(
            "tied-head-differs",
            "config.json ties the output head to the embedding, but the checkpoint holds a different head.",
            'Set "tie_word_embeddings": false; some engines discard the head otherwise.',
        )
