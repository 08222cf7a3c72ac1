"""Finding and opening the user's files."""

import bz2
import codecs
import gzip
import lzma
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megalite.messages import UserError

_COMPRESSED = {b"\x1f\x8b": gzip.decompress, b"BZh": bz2.decompress, b"\xfd7zXZ\0": lzma.decompress}
_COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz")


@dataclass(frozen=True)
class Input:
    path: Path
    name: str  # its path below the folder that the user named, or its own name
    in_folder: bool  # found by a search, so it may be of a kind that the user did not mean

    @property
    def plain_name(self) -> Path:
        """The name without the ending that compression added."""
        name = Path(self.name)
        return name.with_suffix("") if name.suffix.lower() in _COMPRESSED_ENDINGS else name

    def read(self) -> bytes:
        """The content, decompressed, with UTF-16 turned into UTF-8, no byte-order mark, and \\n for line ends."""
        try:
            data = self.path.read_bytes()
        except OSError as error:
            raise UserError(f"{self.path}: {error.strerror}. Check the path and its permissions.") from None
        try:
            data = next((undo(data) for magic, undo in _COMPRESSED.items() if data.startswith(magic)), data)
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                data = data.decode("utf-16").encode()
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{self.path} is damaged or cut short ({error}). Copy or download it again.") from None
        data = data.removeprefix(codecs.BOM_UTF8)
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def find_inputs(paths: Sequence[str]) -> list[Input]:
    """The named files, and those below the named folders in sorted order, less hidden ones."""
    found = []
    for path in map(Path, paths):
        if path.is_dir():
            below = [Input(file, file.relative_to(path).as_posix(), True) for file in _walk(path, set())]
            if not below:
                raise UserError(f"the folder {path} holds no files. Check the path.")
            found += below
        elif path.exists():
            found.append(Input(path, path.name, False))
        else:
            raise UserError(f"{path}: no such file or folder. Check the path.")
    return found


def _walk(folder: Path, parents: set[Path]) -> list[Path]:
    if folder.resolve() in parents:  # a link that leads back up
        return []
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}. Check its permissions.") from None
    files = []
    for entry in entries:
        if not entry.name.startswith("."):
            files += _walk(Path(entry), parents | {folder.resolve()}) if entry.is_dir() else [Path(entry)]
    return files
