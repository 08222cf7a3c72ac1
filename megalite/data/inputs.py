"""Finding and opening the user's files: folders, compression and tar archives."""

import bz2
import dataclasses
import gzip
import io
import lzma
import os
import posixpath
import shutil
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from megalite.messages import UserError, notice, require

MOST_EXPANSION, FREE_BYTES = 700, 1 << 27  # compressed input may grow this many times, beyond its first bytes
HEAD_BYTES = 1 << 16


def _zstd(file: IO[bytes]) -> Any:
    return require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd").open(file)


_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": _zstd,
}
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
        start, ending = self.split_name()
        return self.name if self.keeps_ending else start if ending[1:2].isalpha() else start + ending

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, decompressed."""
        with ExitStack() as stack:
            try:
                raw = stack.enter_context(nullcontext(self.spool) if self.spool else self.path.open("rb"))
            except OSError as error:
                raise UserError(f"{self.path}: {error.strerror}. Check the path and its permissions.") from None
            raw.seek(0)
            magic, _ = raw.read(6), raw.seek(0)
            opener = next((opener for start, opener in _OPENERS.items() if magic.startswith(start)), None)
            yield io.BufferedReader(_Guarded(stack.enter_context(opener(raw)) if opener else raw, raw, self.path))

    @cached_property
    def head(self) -> bytes:
        with self.open() as file:
            return file.read(HEAD_BYTES)


class _Guarded(io.RawIOBase):
    def __init__(self, content: Any, raw: IO[bytes], path: Path) -> None:
        self.content, self.raw, self.path, self.given = content, raw, path, 0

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
    found = []
    for path in dict.fromkeys(map(Path, paths)):
        if path.is_dir():
            wanted = [one for one in _walk(path, "", set()) if _is_wanted(one.name, include) or _is_archive(one)]
            if not wanted:
                matching = f" that match --include {' '.join(include)}" if include else ""
                raise UserError(f"the folder {path} holds no files{matching}. Check the path.")
            found += wanted
        elif path.is_file():
            found.append(Input(path, path.name))
        elif path.exists():
            with path.open("rb") as pipe:
                found.append(Input(path, path.name, spool=_spool(pipe)))
        else:
            raise UserError(f"{path}: no such file or folder. Check the path.")
    if len({one.name for one in found}) < len(found):
        root = os.path.commonpath([os.path.abspath(one.path.parent) for one in found])
        found = [dataclasses.replace(one, name=Path(os.path.relpath(one.path, root)).as_posix()) for one in found]
    stems = Counter(one.stem for one in found)
    return [dataclasses.replace(one, keeps_ending=True) if stems[one.stem] > 1 else one for one in found]


def find_input(path: str) -> Input:
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder, and one file is needed here. Name the file.")
    return find_inputs([path])[0]


def _walk(folder: Path, prefix: str, parents: set[Path]) -> Iterator[Input]:
    if (real := folder.resolve()) in parents:  # a link that leads back up
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}. Check its permissions.") from None
    for entry in entries:
        if entry.is_dir() and not entry.name.startswith("."):
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", parents | {real})
        elif entry.is_file() or (entry.is_symlink() and not os.path.exists(entry)):  # a broken link is reported
            yield Input(folder / entry.name, prefix + entry.name, True)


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
            with source.open() as file, tarfile.open(fileobj=file, mode="r|") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    name = "/".join(part for part in member.name.split("/") if part not in ("", ".", ".."))
                    if member.isdir() or not _is_wanted(name, include):
                        continue
                    if member.isfile() and not member.issparse() and (content := archive.extractfile(member)):
                        within = f"{source.stem}/{name}" if source.in_folder else name
                        yield Input(source.path / name, within, True, spool=_spool(content))
                    else:
                        notice(f"{source.path} holds links or special files, which are left out.")
        except tarfile.TarError as error:
            raise UserError(f"{source.path} is damaged or cut short ({error}). Copy or download it again.") from None
