"""An `.npz` archive in which every byte is checked, read without trusting its sizes."""

import io
import math
import os
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

_CHUNK = 2**20
_SEAL = 8  # The archive's comment: a checksum in hexadecimal.
_HEADER = "{{'descr': '{}', 'fortran_order': False, 'shape': {}, }}"
_HEADER_LIMIT = 1024


def _storage(dtype: np.dtype) -> np.dtype:
    """Little-endian, and raw bytes for what NumPy does not know, such as bfloat16."""
    known = dtype.isbuiltin != 2
    return dtype.newbyteorder("<") if known else np.dtype(f"V{dtype.itemsize}")


def _as_stored(array: np.ndarray) -> np.ndarray:
    storage = _storage(array.dtype)
    return array.view(storage) if storage.kind == "V" else array.astype(storage, copy=False)


def _bytes(array: np.ndarray) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def checksum(array: np.ndarray) -> int:
    """The CRC-32 of the bytes that would be stored."""
    return zlib.crc32(_bytes(_as_stored(array)))


def _seal(file: BinaryIO, members: list[zipfile.ZipInfo], directory: int) -> bytes:
    """A checksum of all that the members' own checksums leave out: the zip's headers."""
    size = file.seek(0, os.SEEK_END)
    ends = [member.header_offset for member in members[1:]] + [directory]
    position = crc = 0
    gaps = [(end - member.compress_size, end) for member, end in zip(members, ends, strict=True)]
    for start, end in [*gaps, (size - _SEAL, size)]:
        file.seek(position)
        for offset in range(position, min(start, size), _CHUNK):
            crc = zlib.crc32(file.read(min(_CHUNK, start - offset)), crc)
        position = end
    return b"%08x" % crc


def write(file: BinaryIO, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = bytes(_SEAL)
        for name, array in arrays:
            array = _as_stored(array)
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
            with archive.open(zipfile.ZipInfo(name + ".npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                member.write(_bytes(array))
    seal = _seal(file, archive.infolist(), archive.start_dir)
    file.seek(-_SEAL, os.SEEK_END)
    file.write(seal)


def directory_size(file: BinaryIO) -> int:
    """The bytes in the zip's list of members, all of which a `Reader` parses."""
    file.seek(max(file.seek(0, os.SEEK_END) - 2**17, 0))  # A comment has less than 64 KiB.
    record = file.read().rpartition(b"PK\5\6")[2]
    return int.from_bytes(record[8:12], "little")


class Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._archive = zipfile.ZipFile(file)

    def check_seal(self) -> None:
        archive = self._archive
        seal = _seal(self._file, archive.infolist(), archive.start_dir)
        self._file.seek(-_SEAL, os.SEEK_END)
        if not self._file.read() == archive.comment == seal:
            raise ValueError("its zip headers are damaged, or another program rewrote it")

    def _member(self, name: str) -> zipfile.ZipInfo:
        try:
            member = self._archive.getinfo(zipfile.ZipInfo(name + ".npy").filename)
        except KeyError:
            raise ValueError(f"it has no {name}: it is damaged, or no minopt checkpoint") from None
        if member.compress_type != zipfile.ZIP_STORED or member.compress_size != member.file_size:
            raise ValueError(f"its {name} is compressed or damaged")
        return member

    def size(self, name: str) -> int:
        """The least number of bytes in a member's array."""
        return self._member(name).file_size - _HEADER_LIMIT

    def text(self, name: str) -> bytes:
        """A member that holds one string of bytes."""
        stream = io.BytesIO(self._archive.read(self._member(name)))
        np.lib.format.read_magic(stream)
        np.lib.format.read_array_header_1_0(stream)
        return stream.read()

    def check_size(self, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        header = self._member(name).file_size - math.prod(shape) * np.dtype(dtype).itemsize
        if not 0 < header <= _HEADER_LIMIT:
            raise ValueError(f"its {name} does not have the size of {dtype}{list(shape)}")

    def array(self, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        """A member that must have this type, which alone decides what is allocated."""
        array = np.empty(shape, _storage(np.dtype(dtype)))
        target = _bytes(array)
        with self._archive.open(self._member(name)) as stream:
            np.lib.format.read_magic(stream)
            # Compared as text: NumPy's parser is slow, and leaves cycles for the collector.
            header = stream.read(int.from_bytes(stream.read(2), "little"))
            if header.rstrip() != _HEADER.format(array.dtype.str, shape).encode():
                raise ValueError(f"its {name} is not the {dtype}{list(shape)} that it lists")
            for start in range(0, len(target), _CHUNK):
                target[start : start + _CHUNK] = stream.read(_CHUNK)
            if stream.read(1):  # Reaching the end also verifies the checksum.
                raise ValueError(f"its {name} is too long")
        return array.view(dtype) if array.dtype.kind == "V" else array.astype(dtype, copy=False)
