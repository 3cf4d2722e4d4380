"""Replaces a file all at once, or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from typing import BinaryIO


def _open_nameless(folder: str) -> int | None:
    """On Linux, a file that disappears even if this process is killed."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # Not every file system has them.
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once it is whole and on disk."""
    path = os.path.realpath(path)  # A symbolic link stays one.
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot write {path}: there is no folder {folder}")
    draft = os.path.join(folder, f".minopt-{secrets.token_hex(8)}.tmp")
    nameless = _open_nameless(folder)
    try:
        with open(draft, "x+b") if nameless is None else open(nameless, "r+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:
                # Without a `dir_fd`, which an absolute path ignores, Python links the link.
                os.link(f"/proc/self/fd/{nameless}", draft, src_dir_fd=nameless)
        if os.path.isfile(path):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    if os.name == "posix":  # The rename is durable only once the folder is on disk too.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
