"""Any of our tokenizers as files that `transformers.AutoTokenizer` loads."""

import json
from typing import Any

from megalite.messages import notice, require
from megalite.tokenizer.base import Tokenizer
from megalite.tokenizer.fast import OUR_FILE, FastTokenizer
from megalite.tokenizer.pieces import SentencePieceTokenizer
from megalite.tokenizer.protein import ProteinTokenizer


def tokenizer_files(tokenizer: Tokenizer, max_length: int, segments: bool) -> dict[str, bytes]:
    library = require("tokenizers", "text")
    files = {OUR_FILE: json.dumps(tokenizer.describe()).encode()}
    if isinstance(tokenizer, FastTokenizer):
        inner = library.Tokenizer.from_str(tokenizer.inner.to_str())
    elif isinstance(tokenizer, SentencePieceTokenizer):
        inner = _from_pieces(tokenizer, library)
        if inner is None:
            notice("only a unigram SentencePiece model becomes a tokenizer.json: this one is written as spiece.model.")
            return files | {"spiece.model": tokenizer.model}
    else:
        inner = _from_list(tokenizer, library)
    roles = [role for role in ("pad", "unk", "mask", "cls", "sep") if role in tokenizer.special]
    inner.add_special_tokens([tokenizer.tokens[index] for index in sorted(set(tokenizer.special.values()))])
    cls = tokenizer.tokens[tokenizer.cls]
    sep = tokenizer.tokens[tokenizer.sep]
    inner.post_processor = library.processors.TemplateProcessing(
        f"{cls} $A {sep}", f"{cls} $A {sep} $B:1 {sep}:1", [(cls, tokenizer.cls), (sep, tokenizer.sep)]
    )
    inputs = ["input_ids", "token_type_ids", "attention_mask"] if segments else ["input_ids", "attention_mask"]
    settings = {f"{role}_token": tokenizer.tokens[tokenizer.special[role]] for role in roles} | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max_length,
        "model_input_names": inputs,
    }
    return files | {"tokenizer.json": inner.to_str().encode(), "tokenizer_config.json": json.dumps(settings).encode()}


def _from_list(tokenizer: Tokenizer, library: Any) -> Any:
    unknown = tokenizer.tokens[tokenizer.special.get("unk", tokenizer.pad)]
    inner = library.Tokenizer(library.models.WordLevel(tokenizer.vocab, unknown))
    inner.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    if tokenizer.kind == "Character" or isinstance(tokenizer, ProteinTokenizer):
        inner.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(r"[\s\S]"), "isolated")
        inner.decoder = library.decoders.Fuse()
    if isinstance(tokenizer, ProteinTokenizer):
        changes = {r"\s": "", f"[{tokenizer.description.get('as_x', 'J')}]": "X"}
        replace = [library.normalizers.Replace(library.Regex(old), new) for old, new in changes.items()]
        inner.normalizer = library.normalizers.Sequence(replace)
    return inner


def _from_pieces(tokenizer: SentencePieceTokenizer, library: Any) -> Any:
    model = require("sentencepiece.sentencepiece_model_pb2", "text").ModelProto.FromString(tokenizer.model)
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        return None
    scores = [(piece.piece, piece.score) for piece in model.pieces]
    inner = library.Tokenizer(library.models.Unigram(scores, tokenizer.unk, model.trainer_spec.byte_fallback))
    change = library.normalizers
    rules = model.normalizer_spec
    steps = [change.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [change.Strip(), change.Replace(library.Regex(" {2,}"), " ")]
    inner.normalizer = change.Sequence(steps)
    first = "always" if rules.add_dummy_prefix else "never"
    inner.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme=first)
    inner.decoder = library.decoders.Metaspace(prepend_scheme=first)
    return inner
