"""The `.etrun` file: a zip of two JSON documents. Reading one runs no code."""

import io
import itertools
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from explorer.errors import FolderGiven, MissingFile, NotPermitted, WrongValue
from explorer.record import migrations
from explorer.record.integrity import broken_reference
from explorer.record.run import Record
from explorer.util.collector import without_collections
from explorer.util.files import StrPath, write_atomically

FORMAT = "etrun"
VERSION = 2
# A model of 2,600 ops unpacks to 9 MB.
MAX_UNPACKED_BYTES = 256 * 2**20
_MAX_MANIFEST_BYTES = 2**16
MAX_NESTING = 32
# Real runs take about 20 bytes a value, so they meet the limit on bytes first.
MAX_VALUES = 2**24

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
_CHUNK_BYTES = 2**16
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_NOT_PUNCTUATION_OR_DIGITS = bytes(set(range(256)) - set(b'[]{},".0123456789'))
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")
# As signed bytes, these are 1 and -1.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_LONG_INTEGER = re.compile(rb"[\[,:]-?(\d{19,})(?=[\],}])")


class RunFileError(WrongValue):
    """The file is not a run that this version can open, or the run cannot be saved as one."""


@dataclass(frozen=True)
class _Manifest:
    format: str
    version: int


@without_collections()
def write(record: Record, path: StrPath) -> Path:
    """Save a record as an `.etrun` file.

    Raises `RunFileError`, and writes nothing, for a record that `read` would refuse.
    """
    manifest, document = msgspec.json.encode(_Manifest(FORMAT, VERSION)), encode_json(record)
    if (size := len(manifest) + len(document)) > MAX_UNPACKED_BYTES:
        raise RunFileError(
            f"this run is too large to save: it takes {size:,} bytes, and a saved run may unpack "
            f"to {MAX_UNPACKED_BYTES:,}"
        )
    try:
        _decoded(document)
    except RunFileError as error:
        raise RunFileError(f"this run was not saved, since it would not open: it {error}") from None
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", manifest)
        archive.writestr("record.json", document)
    return write_atomically(path, buffer.getvalue())


def encode_json(value: object) -> bytes:
    """JSON for any record or page. Text from a broken file name or message may not be UTF-8."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        import json

        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        return text.encode("utf-8", "replace")


@without_collections()
def read(path: StrPath) -> Record:
    """Open an `.etrun` file of any format version. Raises `RunFileError` for a damaged one."""
    source = Path(path).expanduser()
    if not source.exists():
        raise MissingFile(f"there is no saved run at {source}")
    if source.is_dir():
        raise FolderGiven(f"{source} is a folder, not a saved run")
    if not os.access(source, os.R_OK):
        raise NotPermitted(f"{source} is not readable")
    with source.open("rb") as file:
        looks_like_zip = file.read(2) == b"PK"
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_archive(archive)
        except RunFileError as error:
            raise RunFileError(f"{source.name} {error}") from None
        except MemoryError:
            raise RunFileError(f"{source.name} is too large for the memory that is free") from None
        except _ZIP_ERRORS as error:
            if looks_like_zip:
                raise RunFileError(f"{source.name} is truncated or damaged: {error}") from None
            cause = "is not a zip archive" if source.stat().st_size else "is empty"
            raise RunFileError(f"{source.name} is not an .etrun file: it {cause}") from None


def _read_archive(archive: zipfile.ZipFile) -> Record:
    if "manifest.json" not in archive.namelist():
        raise RunFileError("is not an .etrun file: it is a zip archive with no manifest.json")
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > MAX_UNPACKED_BYTES:
        raise RunFileError(
            f"is too large: it unpacks to {unpacked:,} bytes, and the limit is "
            f"{MAX_UNPACKED_BYTES:,}"
        )
    stated = _member(archive, "manifest.json", _MAX_MANIFEST_BYTES)
    if problem := exceeded(stated):
        raise RunFileError(problem)
    try:
        manifest = msgspec.json.decode(stated, type=_Manifest)
    except msgspec.DecodeError as error:
        raise RunFileError(f"is not an .etrun file: its manifest is foreign ({error})") from None
    if manifest.format != FORMAT or manifest.version < 1:
        raise RunFileError(
            f"is not an .etrun file: its format is {manifest.format!r}, version {manifest.version}"
        )
    if manifest.version > VERSION:
        raise RunFileError(
            f"was saved by a newer release (format {manifest.version}; this one reads up to "
            f"{VERSION}). Upgrade executorch-explorer to open it."
        )
    document = _member(archive, "record.json", MAX_UNPACKED_BYTES)
    if manifest.version < VERSION:
        document = _migrated(document, manifest.version)
    return _decoded(document)


def _decoded(document: bytes) -> Record:
    if problem := exceeded(document):
        raise RunFileError(problem)
    try:
        record = msgspec.json.decode(document, type=Record)
    except msgspec.DecodeError as error:
        raise RunFileError(f"is damaged: {error}") from None
    migrations.complete(record)
    if problem := broken_reference(record):
        raise RunFileError(f"is damaged: {problem}")
    return record


def _migrated(document: bytes, version: int) -> bytes:
    if problem := exceeded(document, integers=False):
        raise RunFileError(problem)
    try:
        return encode_json(migrations.migrated(msgspec.json.decode(document, type=dict), version))
    except msgspec.DecodeError as error:
        raise RunFileError(f"is damaged: {error}") from None
    except (TypeError, LookupError, AttributeError, ValueError) as error:
        # Nothing has checked the old document's types, so this is where its damage shows.
        raise RunFileError(f"is damaged: it does not fit format {version} ({error!r})") from None


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    if name not in archive.namelist():
        raise RunFileError(f"is damaged: {name} is missing")
    info = archive.getinfo(name)
    # Only deflate can be unpacked in bounded steps, whatever size the archive claims.
    if info.compress_type not in (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED):
        raise RunFileError(f"is damaged: {name} uses a compression other than deflate")
    if info.file_size > limit:
        raise RunFileError(f"is too large: {name} unpacks to more than {limit:,} bytes")
    # The member is read in steps, and never past the size that it claims.
    with archive.open(name) as member, io.BytesIO() as data:
        shutil.copyfileobj(member, data)
        return data.getvalue()


def exceeded(document: bytes, *, integers: bool = True) -> str | None:
    """Which limit a JSON document exceeds, in words, or None.

    It checks the number of values, the nesting and the size of integers, without decoding.
    """
    skeleton = _without_strings(b"".join(map(_punctuation, _chunks(document))))
    if skeleton is None:
        return f"is too large: it holds more than {MAX_VALUES:,} values"
    # A decoder recurses, even through fields that it skips.
    steps = memoryview(skeleton.translate(_DEPTH_STEPS, _NOT_BRACKETS)).cast("b")
    if max(itertools.accumulate(steps[: 2 * MAX_VALUES]), default=0) > MAX_NESTING:
        return f"is nested too deeply: the limit is {MAX_NESTING} levels"
    if integers and b"L" in skeleton:
        long_ones = _LONG_INTEGER.finditer(_without_strings(_unescaped(document)) or b"")
        if any(len(each[1]) > 19 or int(each[1]) >= 2**63 for each in long_ones):
            return "is damaged: it holds an integer of more than 64 bits"
    return None


def _chunks(document: bytes) -> Iterator[bytes]:
    """The document in small pieces, cut at commas so that no number or escape is split."""
    start = 0
    while end := document.find(b",", start + _CHUNK_BYTES) + 1:
        yield document[start:end]
        start = end
    yield document[start:]


def _unescaped(text: bytes) -> bytes:
    return text.replace(b"\\\\", b"").replace(b'\\"', b"")


def _punctuation(chunk: bytes) -> bytes:
    """The chunk's punctuation, which is quick to scan, with `L` for each possible long integer."""
    short = _unescaped(chunk).translate(_DIGITS_TO_ZEROS, _NOT_PUNCTUATION_OR_DIGITS)
    # A float's fraction can be as long.
    short = short.replace(b".0000", b".").replace(b"0" * 19, b"L")
    return short.translate(None, b".0").replace(b'""', b"")


def _without_strings(unescaped: bytes) -> bytes | None:
    """The JSON outside the strings, or None as soon as it holds too many values."""
    kept, values, in_string = [], 0, False
    for start in range(0, len(unescaped), _CHUNK_BYTES):
        pieces = unescaped[start : start + _CHUNK_BYTES].split(b'"')
        outside = b"".join(pieces[int(in_string) :: 2]).translate(None, b" \t\r\n")
        in_string ^= len(pieces) % 2 == 0
        kept.append(outside)
        values += sum(map(outside.count, b",[{"))
        if values > MAX_VALUES:
            return None
    return b"".join(kept)
