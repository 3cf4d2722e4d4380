"""Replaces a file all at once, or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from typing import BinaryIO

if os.name == "posix":
    import fcntl

# The errors with which network and FUSE mounts decline an operation that they do not support, as
# opposed to those of a failing or full disk.
_UNSUPPORTED_ERRORS = {
    errno.EACCES,
    errno.EBADF,
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.ENOTTY,
    errno.EOPNOTSUPP,
    errno.EPERM,
}


@contextlib.contextmanager
def _ignore_unsupported() -> Iterator[None]:
    """Suppresses an `OSError` that only says that the file system declines the operation."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRORS:
            raise


def _sync(descriptor: int) -> None:
    """Waits until an open file or folder is physically on disk."""
    if os.name == "posix" and hasattr(fcntl, "F_FULLFSYNC"):
        with _ignore_unsupported():  # On macOS, `fsync` leaves the data in the drive's cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: str) -> None:
    """Waits until a folder's list of files is on disk, where the system supports that."""
    if os.name == "posix":
        with _ignore_unsupported():
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)


def _existing_permissions(path: str) -> int | None:
    """Returns the permissions of the file at `path`, or None if there is no such file.

    It raises if `path` names a folder, a pipe or a device.
    """
    if os.path.basename(path) in ("", os.curdir, os.pardir) or os.path.isdir(path):
        example = os.path.join(path, "run.npz")
        raise IsADirectoryError(f"{path!r} names a folder: give a file's name, such as {example!r}")
    try:
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(mode):  # The rename would destroy a pipe or a device.
        raise FileExistsError(f"cannot write {path}: it exists and is no regular file")
    return stat.S_IMODE(mode)


def _open_nameless(folder: str, mode: int) -> int | None:
    """Returns the descriptor of a new file that has no name, or None if the system has none such.

    Linux removes such a file even if this process is killed, so no partial file is left behind.
    """
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # Not every file system has them.
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


@contextlib.contextmanager
def _create_durably(path: str, mode: int, nameless_fd: int | None = None) -> Iterator[BinaryIO]:
    """Yields a new file to write, which is on disk at `path` once the block has ended.

    If `nameless_fd` is given, that file is the one written, and it gets its name only at the end.
    """

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, mode) if nameless_fd is None else nameless_fd

    with open(path, "x+b", opener=opener) as file:
        yield file
        file.flush()
        _sync(file.fileno())
        if nameless_fd is not None:
            try:
                # The absolute path makes `src_dir_fd` irrelevant, but without it Python would link
                # the symbolic link in /proc, and not the file that it points to.
                os.link(f"/proc/self/fd/{nameless_fd}", path, src_dir_fd=nameless_fd)
            except OSError:  # Not every file system has links. A real fault fails the copy too.
                file.seek(0)
                with _create_durably(path, mode) as copy:
                    shutil.copyfileobj(file, copy)


@contextlib.contextmanager
def atomic_write(path: str) -> Iterator[BinaryIO]:
    """Yields a new file to write, which replaces `path` once it is complete and on disk.

    If the block raises, an earlier file at `path` is unchanged. Its permissions carry over.
    """
    old_mode = _existing_permissions(path)
    path = os.path.realpath(path)  # A symbolic link stays one.
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot write {path}: there is no folder {folder}")
    temporary_path = os.path.join(folder, f".minopt-{secrets.token_hex(8)}.tmp")
    # A private file stays private even where `chmod` is refused.
    mode = 0o666 if old_mode is None else old_mode | 0o600
    try:
        with _create_durably(temporary_path, mode, _open_nameless(folder, mode)) as file:
            yield file
        if old_mode is not None:
            with _ignore_unsupported():
                os.chmod(temporary_path, old_mode)
        os.replace(temporary_path, path)
    finally:
        with contextlib.suppress(OSError):
            os.chmod(temporary_path, mode)  # Windows does not remove a read-only file.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary_path)
    _sync_folder(folder)  # The rename is durable only once the folder is on disk too.
