"""The classifier's training, validation and test sets, and the tokenizer and the classes that they decide."""

import re
from collections.abc import Sequence

from megalite.config import Config, Settings
from megalite.data.generated import generated_text, topic_of
from megalite.data.samples import Order
from megalite.data.scripts import provide
from megalite.data.sources import SPLITS
from megalite.data.splits import Provided, Splits
from megalite.data.tokenizing import choose_tokenizer, find_given_tokenizer
from megalite.formats.columns import ColumnSettings
from megalite.formats.entries import skip_bad
from megalite.formats.examples import Example, ExampleReader
from megalite.formats.proteins import looks_like_protein
from megalite.formats.readers import MOST_SEGMENTS, Record, Text
from megalite.keys import derive_key
from megalite.messages import UserError, notice
from megalite.model.bert.framing import ExampleEncoder, count_segments
from megalite.model.bert.settings import EncoderSettings
from megalite.model.finetune.labels import find_classes
from megalite.model.finetune.samples import LabelledSamples
from megalite.model.finetune.settings import ClassifierSettings
from megalite.model.finetune.splits import follow_published_splits, hold_out, note_leaks
from megalite.tokenizer import Tokenizer, build_tokenizer, find_tokenizer_type, learn_tokenizer

_GENERATED_EXAMPLES = 600
_PROTEIN_SHARE = 0.9  # a table with so many proteins is one of proteins, and its other rows are faults


def make_datasets(settings: Settings) -> Provided:
    task = settings[ClassifierSettings]
    paths = dict(zip(SPLITS, settings.data.paths_by_split, strict=True))
    has_files = any(paths.values())
    reader = ExampleReader(settings.input, settings[ColumnSettings], labelled=True, given=settings.given)
    files: dict[str, list[Example | UserError]] = {
        split: list(reader.read(paths[split])) if paths[split] else [] for split in SPLITS
    }
    if not has_files:
        files["train"] += _generate_examples()

    records = [example.record for examples in files.values() for example in skip_bad(examples)]
    tokenizer = _choose_tokenizer([record.texts[0] for record in records[: len(files["train"]) or None]], settings)
    encoder_form = settings[EncoderSettings]
    has_visits = encoder_form.num_tokentypes is None and any(record.numbers for record in records)
    segments = count_segments(encoder_form, MOST_SEGMENTS + 1 if has_visits else 0)
    room = settings.network.seq_length - 2
    encoder = ExampleEncoder(tokenizer, room, segments, task.keep_ends, settings.input.skip_bad)
    parts = {
        split: list(encoder.encode(examples, paths[split][0] if paths[split] else "the generated data"))
        for split, examples in files.items()
    }

    parts = follow_published_splits(parts, settings)
    decided = {
        "tokenizer": tokenizer,
        "num_tokentypes": segments,
        "labels": task.labels or find_classes(parts["train"], is_known_to_be_classes=task.task == "class"),
        "text_column": settings[ColumnSettings].text_column or reader.text_header,  # to know the header of new data
    }
    settings = settings.replace(**decided)
    parts = hold_out(parts, settings)
    if has_files:
        note_leaks(parts)
    datasets = []
    for split in SPLITS:
        order = Order(derive_key(settings.length.seed, split), shuffled=split == "train")
        datasets.append(LabelledSamples(parts[split], order, settings[ClassifierSettings]) if parts[split] else None)
    return Provided(datasets, decided)


def build_datasets(config: Config) -> Splits:
    """The training, validation and test sets that `config` describes; None for one that has no data."""
    return provide(make_datasets, config, sizes=[0, 0, 0], packed=True)


def _generate_examples() -> list[Example]:
    notice("no --train-data-path: training on GENERATED sentences, labelled by their topic.")
    sentences = [document[0] for document in generated_text()[:_GENERATED_EXAMPLES]]
    return [
        Example(Record(f"generated sentence {number}", str(number), [sentence]), topic_of(sentence))
        for number, sentence in enumerate(sentences, 1)
    ]


def _choose_tokenizer(texts: Sequence[Text], settings: Settings) -> Tokenizer:
    """The pretrained model's, else what the flags name, else what suits the texts."""
    if settings.tokenizer or settings.saved_tokenizer:
        return choose_tokenizer(settings)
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
