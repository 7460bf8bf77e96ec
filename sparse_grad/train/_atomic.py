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
        # Whoever opened it before it had the old file's permissions could read all that follows.
        mode = 0o600 if target.exists() else 0o666
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(OSError):
                _copy_access(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and access list of `old`, or else less access, never more."""
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):  # only root may do the second
        with suppress(OSError):
            os.chown(new, owner, group)
    if new.stat().st_gid == status.st_gid:
        shutil.copystat(old, new)
    else:  # the new group gets what everyone has
        new.chmod(status.st_mode & 0o707 | (status.st_mode & 0o007) << 3)


def _remove_abandoned(directory: Path, prefix: str) -> None:
    """Delete what killed writers left. A live writer holds a lock, which it takes before its first byte."""
    for partial in directory.glob(f"{escape(prefix)}{'[0-9a-f]' * 16}.partial"):
        with suppress(OSError), open(partial, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_size:
                partial.unlink()


def _sync_directory(directory: Path) -> None:
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:  # it may be written to, but not listed
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # the file system can't sync directories
            raise
    finally:
        os.close(descriptor)
