"""Which examples are for training, for validation and for the test."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Sequence

from megalite.config import Settings
from megalite.data.leaks import describe_leak
from megalite.data.sources import SPLITS, parse_split, split_documents
from megalite.keys import derive_key
from megalite.messages import UserError, count, notice
from megalite.model.bert.framing import Encoded
from megalite.model.finetune.settings import DEFAULT_SPLIT, ClassifierSettings
from megalite.model.finetune.tasks import make_task

Parts = dict[str, list[Encoded]]  # by split


def follow_published_splits(files: Parts, settings: Settings) -> Parts:
    """`files` has what each split's own flag names. Where the examples say which split they are in, that holds."""
    if not any(example.source.split for examples in files.values() for example in examples):
        return files
    if "split" in settings.given:
        if "split_column" in settings.given:
            raise UserError("--split and --split-column exclude each other. Drop one of them.")
        notice("the data say which split each example is in, but --split divides them anew. Drop it to follow them.")
        return files

    parts: Parts = {"train": [example for example in files["train"] if example.source.split in (None, "train")]}
    for split in SPLITS[1:]:
        own_marked = [example for example in files[split] if example.source.split == split]
        parts[split] = own_marked or files[split] or [one for one in files["train"] if one.source.split == split]
    sizes = ", ".join(f"{len(examples):,} {split}" for split, examples in parts.items())
    notice(f"following the data's own split: {sizes}. --split-column none ignores it.")
    return parts


def hold_out(parts: Parts, settings: Settings) -> Parts:
    """Divide the training examples by `--split` or, where there is no validation set, set a tenth aside."""
    if "split" in settings.given:
        return _stratify(parts["train"], settings.data.split, settings)
    if parts["valid"] or not parts["train"]:
        return parts
    divided = _stratify(parts["train"], DEFAULT_SPLIT, settings)
    size = count(len(divided["valid"]), "example")
    share = "a stratified tenth" if settings[ClassifierSettings].task == "class" else "a tenth"
    notice(f"no --valid-data-path: {share} of the training set, {size}, picks the model.")
    return divided | {"test": parts["test"]}


def _stratify(examples: Sequence[Encoded], split: str, settings: Settings) -> Parts:
    """Each class is divided by the weights. A class too small to divide stays in the first part.

    Its members are ordered by a hash of their text, so adding an example moves at most one at each boundary.
    """
    task = settings[ClassifierSettings]
    key = derive_key(settings.length.seed, "split")
    generator = random.Random(key)

    def rank(index: int) -> float | bytes:
        if not task.splits_by_hash:
            return generator.random()
        return hashlib.blake2b(examples[index].digest, digest_size=8, key=key.to_bytes(8, "little")).digest()

    members = defaultdict(list)
    for index, number in enumerate(make_task(task).find_strata(examples)):
        members[number].append(index)
    weights = parse_split(split)
    chosen: dict[str, list[int]] = {name: [] for name in SPLITS}
    for number in sorted(members):
        ordered = sorted(members[number], key=rank)
        for name, places in zip(SPLITS, split_documents(len(ordered), weights), strict=True):
            chosen[name] += ordered[places.start : places.stop]
    return {name: [examples[index] for index in sorted(indices)] for name, indices in chosen.items()}


def note_leaks(parts: Parts) -> None:
    trained_on = {example.digest for example in parts["train"]}
    for split in SPLITS[1:]:
        leaked = [example for example in parts[split] if example.digest in trained_on]
        if leaked:
            notice(describe_leak(split, len(leaked), len(parts[split]), f", such as {leaked[0].place}"))
