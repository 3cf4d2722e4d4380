"""Replaces a file all at once, or not at all."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def _existing_permissions(path: str) -> int | None:
    """Returns the permissions of the file at `path`, or None. It raises if it must be kept."""
    if os.path.basename(path) in ("", os.curdir, os.pardir) or os.path.isdir(path):
        example = os.path.join(path, "run.npz")
        raise IsADirectoryError(f"{path!r} names a folder: give a file's name, such as {example!r}")
    if not os.path.exists(path):
        return None
    if not os.path.isfile(path):  # The rename would destroy a pipe or a device.
        raise FileExistsError(f"cannot write {path}: it exists and is no regular file")
    mode = stat.S_IMODE(os.stat(path).st_mode)
    if not mode & stat.S_IWUSR:  # A rename asks only for the folder's permission.
        raise PermissionError(f"cannot write {path}: it is read-only. Use another name, or chmod")
    return mode


def _sync_folder(folder: Path) -> None:
    """Waits until a folder's list of files is on disk. Windows and some mounts decline that."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


@contextlib.contextmanager
def atomic_write(path: str) -> Iterator[BinaryIO]:
    """Yields a new file to write, which replaces `path` once it is complete and on disk.

    If the block raises, an earlier file at `path` is unchanged. Its permissions carry over.
    """
    old_mode, target = _existing_permissions(path), Path(path).resolve()  # A link stays one.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    name = os.fsencode(target.name)[:230].decode(errors="ignore")  # A name has 255 bytes at most.
    draft = target.with_name(f"{name.lstrip('.')}.{secrets.token_hex(8)}.tmp")
    mode = 0o666 if old_mode is None else old_mode  # A private file's draft is private.
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    if old_mode is not None:
        with contextlib.suppress(OSError):  # Some mounts have no permissions.
            os.chmod(target, old_mode)
    _sync_folder(target.parent)  # The rename is durable only once the folder is on disk too.
