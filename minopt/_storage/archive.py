"""Writes and reads `.npz` archives, in which each member has the zip format's own checksum.

The reader checks a member's size and header before it reads any data.
"""

import math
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

    def __init__(self, file: BinaryIO) -> None:
        try:
            self._archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None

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

    def size(self, name: str) -> int:
        """Returns a lower bound on the bytes in a member's array, without reading the member."""
        return self._member(name).file_size - _HEADER_LIMIT

    def text(self, name: str) -> bytes:
        """Returns the contents of a member that holds one string of bytes."""
        with self._archive.open(self._member(name)) as stream:
            _read_header(stream)
            return stream.read()

    def _check_size(self, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        """Raises unless a member has the size of such an array and a header. It reads no data."""
        header_size = self._member(name).file_size - math.prod(shape) * np.dtype(dtype).itemsize
        if not 0 < header_size <= _HEADER_LIMIT:
            raise ValueError(f"its {name} does not have the size of {dtype}{list(shape)}")

    def array(self, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        """Reads a member and returns its array, or raises if that has another dtype or shape."""
        self._check_size(name, dtype, shape)
        storage = _storage_dtype(np.dtype(dtype))
        with self._archive.open(self._member(name)) as stream:
            if _read_header(stream) != (shape, False, storage):
                raise ValueError(f"its {name} is not the {dtype}{list(shape)} that it lists")
            array = np.frombuffer(stream.read(), storage).reshape(shape)  # It checks the CRC too.
        return array.view(dtype) if storage.kind == "V" else array.astype(dtype, copy=False)
