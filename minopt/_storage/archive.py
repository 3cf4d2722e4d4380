"""Writes and reads `.npz` archives, in which each member has the zip format's own checksum.

The reader checks a member's size and header before it reads any data.
"""

import math
import types
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

_HEADER_LIMIT = 1024  # The most bytes that a member's `.npy` header may have.


def _storage_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which arrays of `dtype` are stored.

    That is its little-endian form, or raw bytes for one that NumPy lacks, such as bfloat16.
    """
    is_native = dtype.isbuiltin != 2  # NumPy gives 2 for a dtype that an extension defines.
    return dtype.newbyteorder("<") if is_native else np.dtype(f"V{dtype.itemsize}")


def _as_stored(array: np.ndarray) -> np.ndarray:
    """Returns `array` as little-endian, or as raw bytes if NumPy lacks its dtype, as for bfloat16.

    It makes a copy only if the byte order must change.
    """
    storage = _storage_dtype(array.dtype)
    return array.view(storage) if storage.kind == "V" else array.astype(storage, copy=False)


def _byte_view(array: np.ndarray) -> Any:
    """Returns a flat `memoryview` of the bytes of `array`, or of a copy if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def checksum(array: np.ndarray) -> int:
    """Returns the CRC-32 of the bytes that would be stored for `array`."""
    return zlib.crc32(_byte_view(_as_stored(array)))


def write(file: BinaryIO, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes an uncompressed archive with a member for each named array."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            array = _as_stored(array)
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
            with archive.open(zipfile.ZipInfo(name + ".npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                member.write(_byte_view(array))


def _read_header(stream: Any) -> tuple[Any, ...]:
    """Returns the shape, the order and the dtype that a member claims to have."""
    np.lib.format.read_magic(stream)
    return np.lib.format.read_array_header_1_0(stream)


class Reader:
    """Reads single members of an archive that `write` made, and raises if they are damaged."""

    def __init__(self, file: BinaryIO, limit: int) -> None:
        """`limit` is the most bytes that a member which is read as text may have."""

        def read_directory(size: int = -1) -> bytes:
            # `zipfile` asks at once for as much as the file claims. An entry of the directory is
            # less than three times as long as the manifest's.
            self._check_limit(size // 3)
            return file.read(size)

        self._limit = limit
        view: Any = types.SimpleNamespace(
            read=read_directory, seek=file.seek, tell=file.tell, seekable=file.seekable
        )
        try:
            self._archive = zipfile.ZipFile(view)
        except zipfile.BadZipFile as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None
        view.read = file.read

    def _check_limit(self, size: int) -> None:
        if size > self._limit:
            raise ValueError("its list of entries is larger than the limit for `like`")

    def __contains__(self, name: str) -> bool:
        return name + ".npy" in self._archive.NameToInfo

    def _member(self, name: str) -> zipfile.ZipInfo:
        """Returns the zip's record of the array `name`, or raises if it is absent or compressed."""
        try:
            member = self._archive.getinfo(zipfile.ZipInfo(name + ".npy").filename)
        except KeyError:
            raise ValueError(f"it has no {name}: it is damaged, or no minopt checkpoint") from None
        if member.compress_type != zipfile.ZIP_STORED or member.compress_size != member.file_size:
            raise ValueError(f"its {name} is compressed or damaged")
        return member

    def text(self, name: str) -> bytes:
        """Returns the contents of a member that holds one string of bytes."""
        self._check_limit(self._member(name).file_size - _HEADER_LIMIT)
        with self._archive.open(self._member(name)) as stream:
            _read_header(stream)
            return stream.read()

    def array(self, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        """Reads a member and returns its array, or raises if that has another dtype or shape."""
        header_size = self._member(name).file_size - math.prod(shape) * np.dtype(dtype).itemsize
        if not 0 < header_size <= _HEADER_LIMIT:
            raise ValueError(f"its {name} does not have the size of {dtype}{list(shape)}")
        storage = _storage_dtype(np.dtype(dtype))
        with self._archive.open(self._member(name)) as stream:
            if _read_header(stream) != (shape, False, storage):
                raise ValueError(f"its {name} is not the {dtype}{list(shape)} that it lists")
            array = np.frombuffer(stream.read(), storage).reshape(shape)  # It checks the CRC too.
        return array.view(dtype) if storage.kind == "V" else array.astype(dtype, copy=False)
