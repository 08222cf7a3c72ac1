"""The list of a checkpoint's files, with their sizes and hashes."""

import hashlib
import json
from pathlib import Path
from typing import TypedDict

from megalite.messages import UserError
from megalite.mpu.grid import Axis

MANIFEST = "manifest.json"
STATE = "state.json"


class Entry(TypedDict):
    bytes: int
    sha256: str


def describe_file(path: Path) -> Entry:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def find_damage(folder: Path, ranks: Axis) -> str | None:
    """What is wrong with a checkpoint, if anything. The ranks share the hashing, and all get the same answer."""
    try:
        damage = _find_my_damage(folder, ranks)
    except OSError as error:  # says nothing about the checkpoint, so it must not be set aside
        raise UserError(f"cannot read {error.filename or folder}: {error.strerror}. Check its permissions.") from None
    return next(filter(None, ranks.gather_objects(damage)), None)


def _find_my_damage(folder: Path, ranks: Axis) -> str | None:
    try:
        listed = json.loads((folder / MANIFEST).read_bytes())["files"]
        sizes = {name: int(entry["bytes"]) for name, entry in listed.items()}
    except FileNotFoundError:
        return f"{folder / MANIFEST} is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{folder / MANIFEST} is cut short or garbled"
    unlisted = {STATE, *(path.name for path in folder.glob("*.safetensors"))} - sizes.keys()
    if unlisted:
        return f"{folder / min(unlisted)} is not in the manifest"
    for name in sorted(listed)[ranks.rank :: ranks.size]:
        path = folder / name
        if not path.is_file():
            return f"{path} is missing"
        size = path.stat().st_size
        if size != sizes[name]:
            return f"{path} has {size:,} bytes instead of {sizes[name]:,}"
        if describe_file(path) != listed[name]:
            return f"{path} has changed since it was written"
    return None
