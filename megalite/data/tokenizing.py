"""Which tokenizer a job uses."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from megalite.config import Settings
from megalite.config.flags import flag_name
from megalite.config.groups import InputSettings, TokenizerSettings
from megalite.data.cache import cached, stamp_inputs
from megalite.data.generated import generated_text
from megalite.data.indexed import find_prefix, open_corpus
from megalite.data.paths import parse_sources
from megalite.files import read_json, write_file
from megalite.formats.entries import SKIP_HINT, raise_at_bad, skip_bad
from megalite.formats.inputs import Input, find_inputs
from megalite.formats.proteins import TOKENS
from megalite.formats.survey import read_all, survey
from megalite.messages import UserError, notice
from megalite.specs import find_spec
from megalite.tokenizer import (
    ProteinTokenizer,
    Tokenizer,
    build_tokenizer,
    find_tokenizer_type,
    learn_tokenizer,
    restore_tokenizer,
)
from megalite.tokenizer.fast import read_vocabulary


def choose_tokenizer(settings: Settings) -> Tokenizer:
    """The dataset's own tokenizer, else the checkpoint's, else what the flags name or the raw files need."""
    if settings.tokenizer:
        return settings.tokenizer
    words = next(filter(None, settings.data.paths_by_split), [])
    paths = [path for source in parse_sources(words) for path in source.paths]
    tokenizer = _find_recorded_tokenizer(paths, settings) or find_given_tokenizer(settings.tokenizing)
    if tokenizer:
        return tokenizer

    flags = _settle_type(settings)
    tokenizer = build_tokenizer(flags.tokenizer_type, flags) if flags.tokenizer_type else None
    if tokenizer:
        return tokenizer
    raw_paths = [path for path in paths if not find_prefix(path)]
    if raw_paths:
        return _learn_from_files(raw_paths, flags, settings)
    if settings.model_type is None:
        return ProteinTokenizer()
    if paths:
        raise UserError(f"{paths[0]} does not record its tokenizer. Give the flags that it was made with.")
    texts = (sentence for document in generated_text() for sentence in document)
    return learn_tokenizer(flags.tokenizer_type or "Codes", texts, flags.vocab_size, "the generated text")


def _find_recorded_tokenizer(paths: Sequence[str], settings: Settings) -> Tokenizer | None:
    saved = settings.saved_tokenizer
    stored = (open_corpus(prefix).description.get("tokenizer") for prefix in map(find_prefix, paths) if prefix)
    description = next(filter(None, stored), saved)
    if not description:
        return None
    tokenizer = restore_tokenizer(description)
    if saved and saved != description:
        restore_tokenizer(saved).check_same(tokenizer, "the checkpoint", paths[0])
    named = settings.given & vars(settings.tokenizing).keys()
    if named:
        notice(f"the data or the checkpoint bring their tokenizer, {tokenizer}: {flag_name(min(named))} is not read.")
    return tokenizer


def _settle_type(settings: Settings) -> TokenizerSettings:
    """The flags, with the type that they and the model imply."""
    flags = settings.tokenizing
    kind = find_tokenizer_type(flags)
    is_chosen = "tokenizer_type" in settings.given
    if kind and kind.startswith("BertWordPiece") and not is_chosen and not flags.vocab_file:
        kind = None  # Megatron's scripts name it as a default, even for alignments

    spec = find_spec(settings.model_type)
    required = spec.tokenizer_type if spec else None
    if flags.vocab_file and read_vocabulary(Path(flags.vocab_file)) == TOKENS:
        required = "MSA"
    if required and is_chosen and kind != required:
        notice(f"--tokenizer-type {kind} has no effect: these data have their own vocabulary, {required}.")
    return dataclasses.replace(flags, tokenizer_type=required or kind)


def _learn_from_files(paths: Sequence[str], flags: TokenizerSettings, settings: Settings) -> Tokenizer:
    inputs = find_inputs(paths, settings.input.include)
    key = settings.model_type, stamp_inputs(inputs, settings.input), vars(settings.input), vars(flags)
    with cached(settings.data, "tokenizer", key) as path:
        with suppress(UserError):  # not learned yet
            return restore_tokenizer(read_json(path.with_suffix(".json")))
        content = survey(inputs, settings.input, flags.tokenizer_type, no_alignments=bool(settings.model_type))
        tokenizer = make_tokenizer(inputs, content, flags, settings.input)
        write_file(path.with_suffix(".json"), json.dumps(tokenizer.describe()))
        return tokenizer


def find_given_tokenizer(flags: TokenizerSettings) -> Tokenizer | None:
    """That of `--tokenizer-from`: a dataset, a run, or a checkpoint in one."""
    if not flags.tokenizer_from:
        return None
    path = Path(flags.tokenizer_from)
    states = [state for state in (path / "state.json", *path.glob("iter_*[0-9]/state.json")) if state.is_file()]
    prefix = find_prefix(str(path))
    description = None
    if states:
        description = read_json(max(states)).get("tokenizer")
    elif prefix:
        description = open_corpus(prefix).description.get("tokenizer")
    if not description:
        raise UserError(f"--tokenizer-from {path} is no dataset or run that has a tokenizer. Check the path.")
    return restore_tokenizer(description)


def choose_type(inputs: Sequence[Input], content: str, flags: TokenizerSettings, reading: InputSettings) -> str:
    if content == "alignments":
        return "MSA"
    kind = find_tokenizer_type(flags)
    if kind:
        return kind
    if content == "sequences":
        return "Protein"
    if content != "cornell" and not reading.replies:
        first = next(skip_bad(read_all(inputs, content, reading, Counter())), None)
        symbols = first.texts[0] if first else None
        if isinstance(symbols, list):
            return "NullTokenizer" if symbols and isinstance(symbols[0], int) else "Codes"
    notice("no tokenizer is named, so SentencePiece learns one from the text.")
    return "SentencePieceTokenizer"


def make_tokenizer(
    inputs: Sequence[Input], content: str, flags: TokenizerSettings, reading: InputSettings
) -> Tokenizer:
    """What the flags name. Characters, codes and SentencePiece's pieces are learned in a pass over the input."""
    kind = choose_type(inputs, content, flags, reading)
    tokenizer = build_tokenizer(kind, flags)
    if tokenizer:
        return tokenizer
    entries = read_all(inputs, content, reading, Counter())
    records = skip_bad(entries) if reading.skip_bad else raise_at_bad(entries, SKIP_HINT)
    texts = (text for record in records for text in record.texts)
    return learn_tokenizer(kind, texts, flags.vocab_size, str(inputs[0].path))
