"""The `.etrun` file: a zip of two JSON documents. Reading one runs no code."""

import io
import os
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from explorer.errors import FolderGiven, MissingFile, NotPermitted, WrongValue
from explorer.record import json_limits, migrations
from explorer.record.bulk import without_collections
from explorer.record.files import StrPath, write_atomically
from explorer.record.integrity import broken_reference
from explorer.record.run import Record

FORMAT = "etrun"
VERSION = 2
# A model of 2,600 ops unpacks to 9 MB.
MAX_UNPACKED_BYTES = 256 * 2**20
_MAX_MANIFEST_BYTES = 2**16

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


class RunFileError(WrongValue):
    """The file is not a run that this version can open, or the run cannot be saved as one."""


@dataclass(frozen=True)
class _Manifest:
    format: str
    version: int


@without_collections()
def write(record: Record, path: StrPath) -> Path:
    """Raises `RunFileError`, and writes nothing, for a record that `read` would refuse."""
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
    if problem := json_limits.exceeded(stated):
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
    if problem := json_limits.exceeded(document):
        raise RunFileError(problem)
    try:
        record = msgspec.json.decode(document, type=Record)
    except msgspec.DecodeError as error:
        raise RunFileError(f"is damaged: {error}") from None
    if problem := broken_reference(record):
        raise RunFileError(f"is damaged: {problem}")
    return record


def _migrated(document: bytes, version: int) -> bytes:
    if problem := json_limits.exceeded(document, integers=False):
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
    # It is read in steps, and never past the size that it claims.
    with archive.open(name) as member, io.BytesIO() as data:
        shutil.copyfileobj(member, data)
        return data.getvalue()
