"""WordPiece, GPT-2's BPE and Hugging Face's tokenizers, all run by the `tokenizers` library."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from megalite.files import hub_folder, read_json, read_text
from megalite.formats.readers import Text
from megalite.messages import UserError, require
from megalite.tokenizer.base import Description, Tokenizer

_NAMES = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "mask": ("[MASK]", "<mask>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<eos>", "</s>"),
    "sos": ("[SOS]",),
    "eos": ("[EOS]", "<|endoftext|>"),
}
FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.txt", "vocab.json", "merges.txt"]
OUR_FILE = "megalite_tokenizer.json"  # written by export, so that an import gives the same tokenizer back


class FastTokenizer(Tokenizer):
    def __init__(self, description: Description) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # --workers decides
        self.inner = inner = require("tokenizers", "text").Tokenizer.from_str(description["json"])
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        tokens = {index: token for token, index in inner.get_vocab().items()}
        listed = [tokens.get(index, f"[unused id {index}]") for index in range(max(tokens) + 1)]
        self.word_marks = "\u0120\u2581" if "WordPiece" not in type(inner.model).__name__ else ""
        super().__init__(description, listed, description["special"])

    def tokenize(self, text: Text) -> list[int]:
        return self.inner.encode(text, add_special_tokens=False).ids

    def tokenize_many(self, texts: Sequence[Text]) -> list[list[int]]:
        return [one.ids for one in self.inner.encode_batch_fast(texts, add_special_tokens=False)]

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.inner.decode(list(map(int, ids)), skip_special_tokens=False)

    def continues_word(self, token: str) -> bool:
        if self.word_marks:
            return token[:1].isalnum() and token[0] not in self.word_marks
        return token.startswith("##")


def _find_special(vocab: dict[str, int], named: dict[str, Any]) -> dict[str, int]:
    """Ids by role: what the tokenizer's own settings name, else the usual names."""
    special = {}
    for role, usual in _NAMES.items():
        own = named.get(f"{role}_token")
        names = [own.get("content") if isinstance(own, dict) else own, *usual]
        name = next((name for name in names if name in vocab), None)
        if name is not None:
            special[role] = vocab[name]
    return special


def _describe(kind: str, inner: Any, named: dict[str, Any]) -> Description:
    return {"type": kind, "json": inner.to_str(), "special": _find_special(inner.get_vocab(), named)}


def read_vocabulary(path: Path) -> list[str]:
    return [line.strip(" \t\r") for line in read_text(path).rstrip("\r\n").split("\n")]


def describe_vocabulary(path: Path, kind: str, named: dict[str, Any]) -> Description:
    """A `vocab.txt`: WordPiece or, where it holds only residues as ESM's and ProtBert's do, protein letters."""
    tokens = read_vocabulary(path)
    vocab = {token: index for index, token in enumerate(tokens)}
    special = _find_special(vocab, named)
    if "unk" not in special:
        raise UserError(
            f"{path} has no [UNK] line, so it is no WordPiece vocabulary. Give a vocab.txt, a token a line."
        )
    if is_protein(tokens):
        as_x = "J" if "<cls>" in vocab else "JUZOB"  # ProtBert never saw the rare residues
        return {"type": "Protein", "tokens": tokens, "special": special, "as_x": as_x}
    library = require("tokenizers", "text")
    lower = named.get("do_lower_case", kind != "BertWordPieceCase")
    inner = library.Tokenizer(library.models.WordPiece(vocab, unk_token=tokens[special["unk"]]))
    inner.normalizer = library.normalizers.BertNormalizer(lowercase=lower, strip_accents=named.get("strip_accents"))
    inner.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    inner.decoder = library.decoders.WordPiece()
    return _describe(kind, inner, named)


def is_protein(tokens: Sequence[str]) -> bool:
    return len(tokens) <= 40 and set("ACDEFGHIKLMNPQRSTVWXY") <= set(tokens)


def describe_bpe(vocab: Path, merges: Path, kind: str = "GPT2BPETokenizer") -> Description:
    library = require("tokenizers", "text")
    ids = read_json(vocab)
    pairs = [tuple(line.split()) for line in read_vocabulary(merges) if not line.startswith("#version")]
    try:
        inner = library.Tokenizer(library.models.BPE(ids, pairs))
    except Exception as error:  # the library raises no narrower kind
        raise UserError(
            f"{vocab} and {merges} make no BPE ({error}). Give GPT-2's vocab.json and merges.txt."
        ) from None
    inner.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = library.decoders.ByteLevel()
    return _describe(kind, inner, {})


def describe_pretrained(source: str) -> Description:
    """The tokenizer of a Hugging Face name or folder, or a `tokenizer.json`."""
    path = Path(source)
    kind = "HuggingFaceTokenizer"
    folder = path.parent if path.is_file() else hub_folder(source, [*FILES, OUR_FILE])
    whole = path if path.is_file() else folder / "tokenizer.json"
    vocab = folder / "vocab.txt"
    if (folder / OUR_FILE).exists():
        return read_json(folder / OUR_FILE)
    named: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        named |= read_json(folder / name) if (folder / name).exists() else {}
    if vocab.exists() and (not whole.exists() or is_protein(read_vocabulary(vocab))):
        return describe_vocabulary(vocab, kind, named)
    if whole.exists():
        text = json.dumps(read_json(whole))
        library = require("tokenizers", "text")
        try:
            return _describe(kind, library.Tokenizer.from_str(text), named)
        except Exception as error:
            raise UserError(f"{whole} is no tokenizer ({error}). Copy or download it again.") from None
    if (folder / "merges.txt").exists():
        return describe_bpe(folder / "vocab.json", folder / "merges.txt", kind)
    raise UserError(f"{source} has no tokenizer.json, vocab.txt or merges.txt. Save its tokenizer there too.")
