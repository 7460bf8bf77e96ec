"""Replace a file so that a kill, a power cut or a full disk leaves either the old one or the new one."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path` once the block has ended without an error."""
    target = Path(os.path.realpath(path))  # keep a symbolic link, and replace what it points to
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(target.parent))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a directory", os.fspath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"path must be a regular file, got {os.fspath(path)!r}")
    prefix = f".{target.name[:48]}."
    _remove_abandoned(target.parent, prefix)
    partial = target.with_name(f"{prefix}{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(OSError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _remove_abandoned(directory: Path, prefix: str) -> None:
    """Delete what killed writers left. A live writer holds a lock, which it takes before its first byte."""
    for partial in directory.glob(f"{escape(prefix)}{'[0-9a-f]' * 16}.partial"):
        with suppress(OSError), open(partial, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_size:
                partial.unlink()


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # the file system can't sync directories
            raise
    finally:
        os.close(descriptor)
