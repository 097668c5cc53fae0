"""Zip archives, which both ``.npz`` files and PyTorch checkpoints are."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator

from robustcore._core import StoredFile
from robustcore._files.base import (
    MAX_DESCRIPTION_BYTES,
    MAX_ENTRIES,
    BadFileError,
    Upload,
    check_limit,
)
from robustcore._text import quote

SIGNATURE = b"PK\x03\x04"
# Before each member: the signature, fields that the directory repeats, and two lengths to skip.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_CHUNK_BYTES = 1 << 20
# What a member costs beyond its bytes in the directory, in the units of an upload's budget.
_MEMBER_COST = 100


class _Directory(io.RawIOBase):
    """A file for ``zipfile``, which takes in the whole directory with one read, however large."""

    def __init__(self, file: StoredFile, upload: Upload) -> None:
        self._file, self._upload, self._position = file, upload, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("a position lies before the file's start")
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        wanted = self._file.size - self._position if size is None or size < 0 else size
        check_limit("bytes of zip directory", wanted, MAX_DESCRIPTION_BYTES)
        self._upload.spend(wanted)
        data = self._file.read(self._position, wanted)
        self._position += len(data)
        return data


def members_of(file: StoredFile, upload: Upload) -> dict[str, zipfile.ZipInfo]:
    """The archive's files by name."""
    listed = zipfile.ZipFile(_Directory(file, upload)).infolist()
    check_limit("members", len(listed), MAX_ENTRIES)
    upload.spend(_MEMBER_COST * len(listed))
    members = {}
    for member in listed:
        name = member.filename
        if name in members:
            raise BadFileError(f"has two members named {quote(name)}")
        if member.flag_bits & _ENCRYPTED:
            raise BadFileError("is encrypted")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadFileError(f"compresses {quote(name)} by a method other than deflate")
        if upload.is_own and is_stored(member):
            for _ in chunks_of(file, member):
                pass
        if not name.endswith("/"):
            members[name] = member
    return members


def is_stored(member: zipfile.ZipInfo) -> bool:
    return member.compress_type == zipfile.ZIP_STORED


def stored_span(file: StoredFile, member: zipfile.ZipInfo) -> int:
    """Where a member's ``compress_size`` bytes start."""
    if 0 <= member.header_offset <= file.size - _LOCAL_HEADER.size:
        header = file.read(member.header_offset, _LOCAL_HEADER.size)
        signature, name, extra = _LOCAL_HEADER.unpack(header)
        start: int = member.header_offset + _LOCAL_HEADER.size + name + extra
        sizes_agree = member.file_size == member.compress_size or not is_stored(member)
        if signature == SIGNATURE and sizes_agree and start + member.compress_size <= file.size:
            return start
    raise BadFileError("does not match its zip directory")


def head_of(file: StoredFile, member: zipfile.ZipInfo, length: int) -> bytes:
    """The first bytes of a compressed member."""
    # A block of a stream starts with its codes, which take up to a few hundred bytes.
    packed = file.read(stored_span(file, member), min(member.compress_size, 2 * length + 1024))
    return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, length)


def chunks_of(file: StoredFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """A member's bytes, which must have the size and the checksum that the directory claims."""
    start, size, checksum = stored_span(file, member), 0, 0
    end, inflater = start + member.compress_size, zlib.decompressobj(-zlib.MAX_WBITS)
    for position in range(start, end, _CHUNK_BYTES):
        packed, is_drained = file.read(position, min(_CHUNK_BYTES, end - position)), False
        while not is_drained and size <= member.file_size:
            chunk = packed if is_stored(member) else inflater.decompress(packed, _CHUNK_BYTES)
            packed = inflater.unconsumed_tail
            is_drained = is_stored(member) or len(chunk) < _CHUNK_BYTES
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
            yield chunk
        if inflater.eof or size > member.file_size:
            break
    if (size, checksum) != (member.file_size, member.CRC):
        raise BadFileError(f"is damaged: member {quote(member.filename)} fails its checksum")
