"""Finding and opening the user's files: folders, compression and tar archives."""

import dataclasses
import io
import os
import posixpath
import shutil
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from megalite.files import note_inputs
from megalite.messages import UserError, notice

MOST_EXPANSION = 700  # compressed input may grow this many times,
FREE_BYTES = 1 << 27  # beyond its first bytes
HEAD_BYTES = 1 << 16
_COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".tgz")


@dataclass(frozen=True)
class Input:
    path: Path  # for a member of an archive, only a name for messages
    name: str  # its path below the folder or archive that the user named, or its own name
    in_folder: bool = False  # found by a search, so it may be of a kind that the user did not mean
    keeps_ending: bool = False  # another input has the same name but for the ending
    spool: IO[bytes] | None = None  # the content of what can be read only once: a pipe, or a member of an archive

    def split_name(self) -> tuple[str, str]:
        """Into its start and its ending, less the one that compression added."""
        start, ending = posixpath.splitext(self.name)
        return posixpath.splitext(start) if ending.lower() in _COMPRESSED_ENDINGS else (start, ending)

    @property
    def ending(self) -> str:
        return self.split_name()[1].lower()

    @property
    def stem(self) -> str:
        """What its items are named after."""
        if self.keeps_ending:
            return self.name
        start, ending = self.split_name()
        return start if ending[1:2].isalpha() else start + ending

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, decompressed."""
        with ExitStack() as stack:
            try:
                # By its descriptor, so that xopen goes by the content: browsers unpack a .gz and keep its name.
                raw: Any = self.spool or stack.enter_context(open(os.open(self.path, os.O_RDONLY), "rb"))
            except OSError as error:
                raise UserError(f"{self.path}: {error.strerror}. Check the path and its permissions.") from None
            raw.seek(0)
            yield io.BufferedReader(_Guarded(xopen(raw, "rb", threads=0), raw, self.path))

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    @cached_property
    def head(self) -> bytes:
        with self.open() as file:
            return file.read(HEAD_BYTES)


class _Guarded(io.RawIOBase):
    """Turns a decompressor's failure into a message, and refuses content that expands without end."""

    def __init__(self, content: Any, raw: IO[bytes], path: Path) -> None:
        self.content = content
        self.raw = raw
        self.path = path
        self.given = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size = self.content.readinto(buffer)
        except Exception as error:  # each decompressor has kinds of its own
            raise UserError(f"{self.path} is damaged or cut short ({error}). Copy or download it again.") from None
        self.given += size
        if self.given > FREE_BYTES and self.given > FREE_BYTES + MOST_EXPANSION * self.raw.tell():
            raise UserError(
                f"{self.path} expands over {MOST_EXPANSION} times. If it is real data, decompress it first."
            )
        return size


def _spool(content: IO[bytes]) -> IO[bytes]:
    spool = tempfile.SpooledTemporaryFile(1 << 24)  # noqa: SIM115
    shutil.copyfileobj(content, spool, 1 << 20)
    return spool


def _is_wanted(name: str, include: Sequence[str] | None) -> bool:
    if any(part.startswith(".") or part == "__MACOSX" for part in name.split("/")):
        return False
    return not include or any(fnmatchcase(name, glob) or fnmatchcase(name, f"*/{glob}") for glob in include)


def find_inputs(paths: Sequence[str], include: Sequence[str] | None = None) -> list[Input]:
    """The named files, and those below the named folders in sorted order, less hidden ones. No two share a stem."""
    found: list[Input] = []
    seen: set[str] = set()  # through the earlier paths. Links within one folder are the user's own choice.
    for path in paths:
        below = {source: os.path.realpath(source.path) for source in _find_at(Path(path), include)}
        repeated = [source for source, real_path in below.items() if real_path in seen]
        if repeated:
            more = f", and so are {len(repeated) - 1:,} more files" if len(repeated) > 1 else ""
            notice(f"{repeated[0].path} is given twice{more}. Each file is read once.")
        found += [source for source, real_path in below.items() if real_path not in seen]
        seen.update(below.values())
    note_inputs(source.path for source in found)

    if len({one.name for one in found}) < len(found):
        root = os.path.commonpath([os.path.abspath(one.path.parent) for one in found])
        found = [dataclasses.replace(one, name=Path(os.path.relpath(one.path, root)).as_posix()) for one in found]
    stems = Counter(one.stem for one in found)
    return [dataclasses.replace(one, keeps_ending=True) if stems[one.stem] > 1 else one for one in found]


def find_input(path: str) -> Input:
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder, and one file is needed here. Name the file.")
    return find_inputs([path])[0]


def _find_at(path: Path, include: Sequence[str] | None) -> list[Input]:
    if path.is_dir():
        wanted = [
            source for source in _walk(path, "", set()) if _is_wanted(source.name, include) or _is_archive(source)
        ]
        if not wanted:
            matching = f" that match --include {' '.join(include)}" if include else ""
            raise UserError(f"the folder {path} holds no files{matching}. Check the path.")
        return wanted
    if path.is_file():
        return [Input(path, path.name)]
    if not path.exists():
        raise UserError(f"{path}: no such file or folder. Check the path.")
    with path.open("rb") as pipe:
        return [Input(path, path.name, spool=_spool(pipe))]


def _walk(folder: Path, prefix: str, parents: set[Path]) -> Iterator[Input]:
    real_folder = folder.resolve()
    if real_folder in parents:  # a link that leads back up
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}. Check its permissions.") from None
    for entry in entries:
        if entry.is_dir() and not entry.name.startswith("."):
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", parents | {real_folder})
        elif entry.is_file() or (entry.is_symlink() and not os.path.exists(entry)):  # a broken link is reported
            yield Input(folder / entry.name, prefix + entry.name, in_folder=True)


def _is_archive(source: Input) -> bool:
    if source.ending == ".tar" or source.name.lower().endswith(".tgz"):
        return not source.path.name.startswith(".")
    return not source.in_folder and source.head[257:262] == b"ustar"


def unpack(inputs: Iterable[Input], include: Sequence[str] | None = None) -> Iterator[Input]:
    """The inputs, with each archive's files in its place. Nothing is written under a member's own name."""
    for source in inputs:
        if not _is_archive(source):
            yield dataclasses.replace(source)  # a copy, so that a list of millions does not keep each head
            continue
        try:
            yield from _members(source, include)
        except tarfile.TarError as error:
            raise UserError(f"{source.path} is damaged or cut short ({error}). Copy or download it again.") from None


def _members(source: Input, include: Sequence[str] | None) -> Iterator[Input]:
    with source.open() as file, tarfile.open(fileobj=file, mode="r|") as archive:
        for member in iter(archive.next, None):
            archive.members.clear()  # type: ignore[attr-defined]
            name = "/".join(part for part in member.name.split("/") if part not in ("", ".", ".."))
            if member.isdir() or not _is_wanted(name, include):
                continue
            content = archive.extractfile(member) if member.isfile() and not member.issparse() else None
            if content is None:
                notice(f"{source.path} holds links or special files, which are left out.")
            else:
                within = f"{source.stem}/{name}" if source.in_folder else name
                yield Input(source.path / name, within, in_folder=True, spool=_spool(content))
