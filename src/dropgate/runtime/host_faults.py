"""Names the fault of this host that lies behind a library's error, which often says something else."""

import errno
import os
import tempfile
from contextlib import suppress

from dropgate import paths
from dropgate.errors import InfrastructureError, InputError
from dropgate.runtime.values import MIB

ROOM_BYTES = 16 * MIB
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAKE_ROOM = "Free some space, as with `dropgate gc`, and run the same command again."


def host_fault(error: BaseException | None = None) -> InfrastructureError | None:
    """Another process, such as Prefect's server, may have met the full disk. So it is tried here."""
    if isinstance(error, MemoryError):
        return InfrastructureError("dropgate ran out of memory.", "Give it more, or use a smaller file of items.")
    for folder in (paths.home, paths.cache, tempfile.gettempdir):
        where = None
        try:
            with suppress(InputError), tempfile.TemporaryFile(dir=(where := folder())) as file:
                os.posix_fallocate(file.fileno(), 0, ROOM_BYTES)
        except OSError as trouble:
            if trouble.errno in NO_ROOM:
                return InfrastructureError(f"The disk that holds {where or trouble.filename} is full.", MAKE_ROOM)
    return None


def database_advice(name: str, said: str) -> str:
    """By SQLite's own words. Only a damaged file is to be restored: a backup lacks the latest records."""
    path = paths.home() / name
    if "is locked" in said or "is busy" in said:
        return f"Another program holds a lock on {path}. Close it, and run the command again; nothing is lost."
    if "malformed" in said or "not a database" in said:
        return f"{path} is damaged. Restore it from a backup: only it knows what is in production."
    return f"Check this host's disk, and that this user may write to {paths.home()}."
