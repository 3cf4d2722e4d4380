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

# How network and FUSE mounts say "not here", as opposed to a failing or full disk.
_REFUSALS = {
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
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise


def _sync(descriptor: int) -> None:
    if os.name == "posix" and hasattr(fcntl, "F_FULLFSYNC"):
        with _unless_refused():  # On macOS, `fsync` leaves the data in the drive's cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: str) -> None:
    if os.name == "posix":
        with _unless_refused():
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)


def _old_mode(path: str) -> int | None:
    """The permissions of the file at `path`, if there is one. Anything else is an error."""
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
    """On Linux, a file that disappears even if this process is killed."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # Not every file system has them.
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


@contextlib.contextmanager
def _creating(path: str, mode: int, nameless: int | None = None) -> Iterator[BinaryIO]:
    """A new file that ends up on disk at `path`. If `nameless`, it is named only once whole."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, mode) if nameless is None else nameless

    with open(path, "x+b", opener=opener) as file:
        yield file
        file.flush()
        _sync(file.fileno())
        if nameless is not None:
            try:
                # Without a `dir_fd`, which an absolute path ignores, Python links the link.
                os.link(f"/proc/self/fd/{nameless}", path, src_dir_fd=nameless)
            except OSError:  # Not every file system has links. A real fault fails the copy too.
                file.seek(0)
                with _creating(path, mode) as copy:
                    shutil.copyfileobj(file, copy)


@contextlib.contextmanager
def atomic_write(path: str) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once it is whole and on disk."""
    old_mode = _old_mode(path)
    path = os.path.realpath(path)  # A symbolic link stays one.
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot write {path}: there is no folder {folder}")
    draft = os.path.join(folder, f".minopt-{secrets.token_hex(8)}.tmp")
    # A private file stays private even where `chmod` is refused.
    mode = 0o666 if old_mode is None else old_mode | 0o600
    try:
        with _creating(draft, mode, _open_nameless(folder, mode)) as file:
            yield file
        if old_mode is not None:
            with _unless_refused():
                os.chmod(draft, old_mode)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.chmod(draft, mode)  # Windows does not remove a read-only file.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    _sync_folder(folder)  # The rename is durable only once the folder is on disk too.
