"""Megatron's indexed dataset: `.bin` and `.idx`, with our `.json` and `.names` beside them (docs/api.md)."""

import hashlib
import json
import mmap
import os
import struct
from array import array
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from megalite.files import atomic_file, write_behind, writing
from megalite.messages import UserError

FORMAT_VERSION = 2
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, Megatron's version, type code, items, document bounds
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_WRITTEN_TYPES = (1, 8, 4)  # the narrowest first
_CHECKED_AT_ONCE = 1 << 22  # items, so that a huge index costs no memory
_REBUILD = "Copy the dataset's files again, all together, or preprocess again."


class Document(NamedTuple):
    name: str
    items: Sequence[np.ndarray]
    chain_lengths: Sequence[int] = ()  # of a complex


@dataclass(eq=False)
class Corpus:
    """Items of tokens, grouped into documents. The arrays keep their memory map alive."""

    label: str  # for messages
    tokens: np.ndarray
    lengths: np.ndarray  # of each item
    offsets: np.ndarray  # of each item, in bytes
    bounds: np.ndarray  # document d holds items bounds[d] to bounds[d + 1]
    fingerprint: str
    description: dict[str, Any] = field(default_factory=dict)  # empty for a pair that Megatron made

    @classmethod
    def in_memory(cls, label: str, documents: Iterable[Sequence[np.ndarray]], **description: Any) -> "Corpus":
        documents = list(documents)
        items = [item for document in documents for item in document]
        tokens = np.concatenate(items)
        lengths = np.array([len(item) for item in items], np.int32)
        offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * tokens.itemsize
        bounds = np.cumsum([0, *map(len, documents)])
        return cls(label, tokens, lengths, offsets, bounds, _fingerprint([tokens.view(np.uint8)]), description)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.span(index, index + 1)

    @property
    def num_documents(self) -> int:
        return len(self.bounds) - 1

    @property
    def content(self) -> str:
        """`alignments`, `sequences`, `text`, `sentences`, `pairs` or `records`. Megatron's are one of the texts."""
        return self.description.get("content", "sentences" if len(self) > self.num_documents else "text")

    def span(self, first: int, stop: int) -> np.ndarray:
        """The tokens of a run of items."""
        if first >= stop:
            return self.tokens[:0]
        start = int(self.offsets[first]) // self.tokens.itemsize
        last = int(self.offsets[stop - 1]) // self.tokens.itemsize
        return self.tokens[start : last + int(self.lengths[stop - 1])]

    def fingerprint_of(self, documents: range) -> str:
        return f"{self.fingerprint}[{documents.start}:{documents.stop}]"

    def name(self, document: int) -> str:
        return self._read_line(document)[0]

    def chain_lengths(self, document: int) -> Sequence[int]:
        return self._read_line(document)[1:]

    def _read_line(self, document: int) -> list[Any]:
        line = json.loads(self._names[document]) if document < len(self._names) else f"item_{document}"
        return line if isinstance(line, list) else [line]

    @cached_property
    def _names(self) -> list[bytes]:
        path = Path(self.label + ".names")
        return path.read_bytes().splitlines() if self.description and path.exists() else []

    def warm_up(self) -> None:
        self.tokens[:: mmap.PAGESIZE // self.tokens.itemsize].sum()


def find_prefix(path: str) -> str | None:
    """The prefix of the dataset that `path` names, with or without `_text_document` or an ending; else None."""
    if os.path.isfile(path):
        return path[:-4] if path.endswith((".bin", ".idx")) else None
    if os.path.isdir(path):
        return None
    candidates = [path, path + "_text_document", path + "_text_sentence"]
    found = [one for one in candidates if os.path.exists(one + ".idx") or os.path.exists(one + ".bin")]
    if len(found) > 1 and path not in found:
        raise UserError(f"{path} could be {found[0]} or {found[1]}, and one may be stale. Name the one that you mean.")
    return found[0] if found else None


def open_corpus(prefix: str) -> Corpus:
    """Map a dataset, after checking that its files are whole and belong together."""
    index = _map(prefix + ".idx")
    content = _map(prefix + ".bin")
    if len(index) < _HEADER.size or index[: len(_MAGIC)].tobytes() != _MAGIC:
        raise UserError(f"{prefix}.idx is cut short, or is not a memory-mapped Megatron index. {_REBUILD}")
    _, version, code, items, documents = _HEADER.unpack(index[: _HEADER.size].tobytes())
    if version != 1 or code not in _TYPES:
        raise UserError(f"{prefix}.idx has version {version} and type code {code}, which are unknown. {_REBUILD}")
    cuts = [_HEADER.size, _HEADER.size + 4 * items, _HEADER.size + 12 * items]
    expected = cuts[-1] + 8 * documents
    if len(index) != expected:
        raise UserError(f"{prefix}.idx has {len(index):,} bytes, but its header promises {expected:,}. {_REBUILD}")
    lengths, offsets, bounds = map(np.ndarray.view, np.split(index, cuts)[1:], ("<i4", "<i8", "<i8"))

    dtype = np.dtype(_TYPES[code])
    if not _is_consistent(lengths, offsets, bounds, dtype.itemsize):
        raise UserError(f"{prefix}.idx is damaged: its lengths, offsets and bounds disagree. {_REBUILD}")
    expected = int(lengths.sum(dtype=np.int64)) * dtype.itemsize
    if len(content) != expected:
        raise UserError(f"{prefix}.bin has {len(content):,} bytes, but {prefix}.idx describes {expected:,}. {_REBUILD}")
    fingerprint = _fingerprint([content, index])
    description = _read_description(prefix)
    if description.get("fingerprint", fingerprint) != fingerprint:
        raise UserError(f"{prefix}.bin and .idx are not the files that {prefix}.json describes. {_REBUILD}")
    return Corpus(prefix, content.view(dtype), lengths, offsets, bounds, fingerprint, description)


def write_corpus(prefix: str, documents: Iterable[Document], vocab_size: int, description: dict[str, Any]) -> None:
    """Write a dataset. The `.idx` appears last, so an interrupted job leaves nothing that opens."""
    fitting = (code for code in _WRITTEN_TYPES if vocab_size - 1 <= np.iinfo(_TYPES[code]).max)
    code = next(fitting, _WRITTEN_TYPES[-1])
    dtype = np.dtype(_TYPES[code])
    lengths = array("i")
    bounds = array("q", [0])
    with writing(Path(prefix + ".bin")), ExitStack() as stack:
        index, about, names, content = (
            stack.enter_context(atomic_file(Path(prefix + ending))) for ending in (".idx", ".json", ".names", ".bin")
        )
        write = stack.enter_context(write_behind(content))
        for document in documents:
            for item in document.items:
                if len(item) >= 2**31:
                    raise UserError(f"{document.name} has {len(item):,} tokens; an item holds under 2^31. Thin it.")
                write(np.ascontiguousarray(item, dtype).data)
                lengths.append(len(item))
            bounds.append(len(lengths))
            line = [document.name, *document.chain_lengths] if document.chain_lengths else document.name
            names.write(json.dumps(line).encode() + b"\n")
        sizes = np.array(lengths, "<i4")
        index.write(_HEADER.pack(_MAGIC, 1, code, len(sizes), len(bounds)))
        for part in (sizes, (np.cumsum(sizes, dtype="<i8") - sizes) * dtype.itemsize, np.array(bounds, "<i8")):
            index.write(part.data)
        fingerprint = _fingerprint([_map_written(content), _map_written(index)])
        about.write(json.dumps({"version": FORMAT_VERSION, "fingerprint": fingerprint, **description}).encode())
        for file in (about, names):
            file.flush()  # a full disk shows here, while an older dataset of this name is still whole
        Path(prefix + ".idx").unlink(missing_ok=True)


def _map(path: str) -> np.ndarray:
    try:
        return np.asarray(np.memmap(path, np.uint8, "r")) if os.path.getsize(path) else np.empty(0, np.uint8)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}, so the dataset is not whole. {_REBUILD}") from None


def _map_written(file: BinaryIO) -> np.ndarray:
    file.flush()
    return _map(file.name)


def _is_consistent(lengths: np.ndarray, offsets: np.ndarray, bounds: np.ndarray, itemsize: int) -> bool:
    if not len(bounds) or bounds[0] != 0 or bounds[-1] != len(lengths) or np.any(bounds[1:] < bounds[:-1]):
        return False
    end = 0
    for start in range(0, len(lengths), _CHECKED_AT_ONCE):
        piece = slice(start, start + _CHECKED_AT_ONCE)
        sizes = lengths[piece].astype(np.int64) * itemsize
        ends = end + np.cumsum(sizes)
        if sizes.min() < 0 or not np.array_equal(offsets[piece], ends - sizes):
            return False
        end = int(ends[-1])
    return True


def _fingerprint(files: Sequence[np.ndarray]) -> str:
    """A hash of each file's size and of 64 blocks spread over it: as quick for a terabyte as for a kilobyte."""
    digest = hashlib.sha256()
    for content in files:
        digest.update(struct.pack("<Q", len(content)))
        for block in range(64):
            start = max(0, len(content) - 4096) * block // 63
            digest.update(content[start : start + 4096].data)
    return digest.hexdigest()[:16]


def _read_description(prefix: str) -> dict[str, Any]:
    path = Path(prefix + ".json")
    if not path.exists():
        return {}
    try:
        description = json.loads(path.read_bytes())
        newer = description["version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or does not describe a megalite dataset. {_REBUILD}") from None
    if newer:
        raise UserError(f"{path} has format {description['version']}; this megalite reads {FORMAT_VERSION}. Upgrade.")
    return description
