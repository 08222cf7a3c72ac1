"""Fine-tuning's training, validation and test sets, and the task, the tokenizer and the labels that they decide."""

import dataclasses
import re
from collections.abc import Sequence
from itertools import islice

from megalite.config import Config, Settings
from megalite.config.flags import flag_name
from megalite.data.generated import generated_text, topic_of
from megalite.data.samples import Order
from megalite.data.scripts import provide
from megalite.data.sources import SPLITS
from megalite.data.splits import Provided, Splits
from megalite.data.tokenizing import choose_tokenizer, find_given_tokenizer
from megalite.formats.columns import ColumnSettings
from megalite.formats.entries import map_entries, skip_bad
from megalite.formats.examples import Example, ExampleReader
from megalite.formats.proteins import looks_like_protein
from megalite.formats.readers import MOST_SEGMENTS, Record, Text
from megalite.formats.residues import ResidueFiles
from megalite.keys import derive_key
from megalite.messages import UserError, notice
from megalite.model.bert.framing import count_segments
from megalite.model.bert.settings import EncoderSettings
from megalite.model.finetune.alignments import Alignments
from megalite.model.finetune.samples import LabelledSamples
from megalite.model.finetune.settings import ClassifierSettings
from megalite.model.finetune.splits import Parts, follow_published_splits, hold_out, note_leaks
from megalite.model.finetune.tasks import choose_task, make_task
from megalite.model.finetune.tasks.base import Source
from megalite.model.finetune.views import Viewer
from megalite.model.msa.settings import MSASettings
from megalite.specs import Values
from megalite.tokenizer import ProteinTokenizer, Tokenizer, build_tokenizer, find_tokenizer_type, learn_tokenizer

Files = dict[str, list[Example | UserError]]  # by the split whose flag names them

_GENERATED_EXAMPLES = 600
_PROTEIN_SHARE = 0.9  # a table with so many proteins is one of proteins, and its other rows are faults
_TASKS_OF_FLAGS = {
    "label_file": ("token",),
    "mask_file": ("token",),
    "label_separator": ("multilabel",),
    "decimal_mark": ("regression",),
    "pooling": ("class", "regression", "multilabel"),
    "keep_ends": ("class", "regression", "multilabel"),
}


def make_datasets(settings: Settings) -> Provided:
    files, reader = _read_files(settings)
    source = Source(reader.label_headers, reader.delimiter)
    decided = dict(_decide_form(files, settings))
    decided["text_column"] = settings[ColumnSettings].text_column or reader.text_header  # to know new data's header
    settings = settings.replace(**decided)
    _note_unused_flags(settings)

    parts = follow_published_splits(_encode(files, settings), settings)
    task = make_task(settings[ClassifierSettings])
    decided["select_by"] = task.select_by
    if not task.labels:
        if not parts["train"]:
            raise UserError("there is no training set to learn the labels from. Give one, or --load a fine-tuned run.")
        decided |= task.learn(parts["train"], source)
    settings = settings.replace(**decided)

    parts = hold_out(parts, settings)
    if any(settings.data.paths_by_split):
        note_leaks(parts)
    return Provided(_make_samples(parts, source, settings), decided)


def _read_files(settings: Settings) -> tuple[Files, ExampleReader]:
    flags = settings[ClassifierSettings]
    columns = settings[ColumnSettings]
    if flags.alignments:
        columns = dataclasses.replace(columns, text_column=columns.text_column or "mutant")
    reader = ExampleReader(
        settings.input,
        columns,
        not flags.label_file,
        settings.given,
        needs_text=not flags.alignments,
        reads_splits=True,
    )
    if not any(settings.data.paths_by_split):
        if flags.alignments or flags.label_file:
            raise UserError("--alignments and --label-file go with a table or FASTA of examples. Add --data-path.")
        return {"train": list(_generate_examples()), "valid": [], "test": []}, reader

    residue_files = ResidueFiles(flags.label_file, flags.mask_file, reader)
    alignments = Alignments.read(flags.alignments) if flags.alignments else None
    files = {}
    for split, paths in zip(SPLITS, settings.data.paths_by_split, strict=True):
        examples = residue_files.attach(reader.read(paths) if paths else [])
        files[split] = list(alignments.attach(examples) if alignments else examples)
    return files, reader


def _decide_form(files: Files, settings: Settings) -> Values:
    """What the encoding depends on. The training files decide, if there are any."""
    flags = settings[ClassifierSettings]
    everything = [example for examples in files.values() for example in skip_bad(examples)]
    if not everything:
        raise next(error for errors in files.values() for error in errors if isinstance(error, UserError))
    examples = list(skip_bad(files["train"])) or everything
    encoder = settings[EncoderSettings]
    has_visits = encoder.num_tokentypes is None and any(example.record.numbers for example in everything)
    return {
        "task": choose_task(examples, flags),
        "tokenizer": _choose_tokenizer([example.record.texts[0] for example in examples], settings),
        "num_tokentypes": count_segments(encoder, MOST_SEGMENTS + 1 if has_visits else 0),
    }


def _note_unused_flags(settings: Settings) -> None:
    flags = settings[ClassifierSettings]
    for name, tasks in _TASKS_OF_FLAGS.items():
        if getattr(flags, name) != getattr(ClassifierSettings, name) and flags.task not in tasks:
            notice(f"{flag_name(name)} has no effect on the task {flags.task}.")
    for name in ("max_tokens", "max_aligns", "msa_shuffle", "row_choice", "relative_position_bias"):
        is_changed = getattr(settings[MSASettings], name) != getattr(MSASettings, name)
        if is_changed and name in settings.given and not flags.alignments:
            notice(f"{flag_name(name)} has no effect without --alignments.")
    if flags.lora_alpha is not None and not flags.lora_rank:
        notice("--lora-alpha has no effect without --lora-rank.")


def _encode(files: Files, settings: Settings) -> Parts:
    task = make_task(settings[ClassifierSettings])
    viewer = Viewer.of(settings)
    parts = {}
    for (split, examples), paths in zip(files.items(), settings.data.paths_by_split, strict=True):
        origin = paths[0] if paths else "the generated data"
        parts[split] = list(viewer.encode(map_entries(task.check, examples), choose_tokenizer(settings), origin))
    return parts


def _make_samples(parts: Parts, source: Source, settings: Settings) -> list[LabelledSamples | None]:
    """All the splits' targets are read together, since a whole column decides what its commas mean."""
    task = make_task(settings[ClassifierSettings])
    targets = iter(task.make_targets([example for split in SPLITS for example in parts[split]], source))
    datasets = []
    for split in SPLITS:
        examples = parts[split]
        order = Order(derive_key(settings.length.seed, split), shuffled=split == "train")
        own_targets = list(islice(targets, len(examples)))
        datasets.append(LabelledSamples(examples, own_targets, order, task, Viewer.of(settings)) if examples else None)
    return datasets


def build_datasets(config: Config) -> Splits:
    """The training, validation and test sets that `config` describes; None for one that has no data."""
    return provide(make_datasets, config, sizes=[0, 0, 0], packed=True)


def _generate_examples() -> list[Example]:
    notice("no --train-data-path: training on GENERATED sentences, labelled by their topic.")
    sentences = [document[0] for document in generated_text()[:_GENERATED_EXAMPLES]]
    return [
        Example(Record(f"generated sentence {number}", str(number), [sentence]), [topic_of(sentence)])
        for number, sentence in enumerate(sentences, 1)
    ]


def _choose_tokenizer(texts: Sequence[Text], settings: Settings) -> Tokenizer:
    """The pretrained model's, else what the flags name, else what suits the texts."""
    if settings.tokenizer or settings.saved_tokenizer:
        return choose_tokenizer(settings)
    if settings[ClassifierSettings].alignments:
        return ProteinTokenizer()
    flags = settings.tokenizing
    given = find_given_tokenizer(flags)
    if given:
        return given
    kind = find_tokenizer_type(flags) or _guess_tokenizer_type(texts, any(settings.data.paths_by_split))
    return build_tokenizer(kind, flags) or learn_tokenizer(kind, texts, flags.vocab_size, "the training set")


def _guess_tokenizer_type(texts: Sequence[Text], has_files: bool) -> str:
    strings = [text for text in texts if isinstance(text, str)]
    if len(strings) < len(texts) or not has_files:
        return "Codes"
    proteins = sum(bool(re.fullmatch("[A-Z]*", text)) or looks_like_protein(text) for text in strings)
    if proteins >= _PROTEIN_SHARE * len(strings):
        return "Protein"
    notice("no tokenizer is named, so SentencePiece learns one from the text.")
    return "SentencePieceTokenizer"
