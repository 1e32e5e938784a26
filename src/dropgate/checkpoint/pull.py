"""Fetching the weights."""

import shutil
from threading import Semaphore

from dropgate.checkpoint import hub, scan
from dropgate.checkpoint.downloads import note_use
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.errors import InfrastructureError
from dropgate.runtime import progress
from dropgate.runtime.threads import side_by_side
from dropgate.runtime.values import GIB

SPARE_BYTES = GIB // 2
PARALLEL_FILES = 4


def bytes_to_pull(checkpoint: Checkpoint) -> int:
    source = checkpoint.source
    return sum(hub.bytes_missing(source, shard.name) for shard in checkpoint.shards) if source.commit else 0


def pull(checkpoint: Checkpoint) -> int:
    """Returns the number of bytes that had to be fetched. Each shard is scanned as it arrives."""
    source = checkpoint.source
    if source.commit is None:
        return 0
    needed = bytes_to_pull(checkpoint)
    free = shutil.disk_usage(checkpoint.folder).free
    if needed and needed + SPARE_BYTES > free:
        raise InfrastructureError(
            f"The weights need {needed / GIB:.1f} GiB more, and the hub cache's disk has {free / GIB:.1f} GiB free.",
            "Free some space, or point HF_HOME at a larger disk.",
        )
    note_use(source.name, source.commit, fetched=needed > 0)
    turns, scanners = Semaphore(PARALLEL_FILES), Semaphore(scan.PARALLEL_FILES)

    def fetch(name: str) -> None:
        with turns:
            hub.download(source, name, advance)
        if needed:
            with scanners:
                scan.scan_ahead(checkpoint, name)

    with progress.bar("downloading", needed, "bytes") as advance:
        side_by_side(fetch, (shard.name for shard in checkpoint.shards))
    return needed
