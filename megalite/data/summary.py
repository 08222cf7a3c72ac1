"""A dataset, described in a few lines."""

import math

import numpy as np

from megalite.data.alignments import item_width
from megalite.data.indexed import Corpus
from megalite.messages import count
from megalite.tokenizer import restore_tokenizer

_MOST_READ = 2000  # alignments whose shape is looked up


def spread(values: np.ndarray) -> str:
    return f"{values.min():,} to {values.max():,}, median {np.median(values):,.0f}"


def summarize(corpus: Corpus) -> str:
    about = corpus.description.get("tokenizer")
    content = corpus.content
    lengths = corpus.lengths[::3] if content == "records" else corpus.lengths  # the others are segments and labels
    size = count(len(lengths), "item")
    if len(lengths) != corpus.num_documents:
        size += f" in {count(corpus.num_documents, 'pair' if content == 'pairs' else 'document')}"
    lines = [
        f"dataset {corpus.label}: {content}, {size}, {count(int(lengths.sum()), 'token')} of {corpus.tokens.dtype}",
        f"  tokenizer: {restore_tokenizer(about) if about else 'not recorded, so training needs the tokenizer flags'}",
        f"  fingerprint: {corpus.fingerprint}",
    ]
    if not len(corpus):
        return "\n".join(lines)
    lines.append(f"  tokens an item: {spread(lengths)}")
    if content == "alignments":
        items_read = np.arange(0, len(corpus), math.ceil(len(corpus) / _MOST_READ))
        columns = np.array([item_width(corpus[item]) for item in items_read.tolist()])
        of = f" (of {len(items_read):,} items)" if len(items_read) < len(corpus) else ""
        lines.append(f"  rows: {spread((corpus.lengths[items_read] - 1) // columns)}; columns: {spread(columns)}{of}")
    if content == "records":
        lines.append(f"  with a label: {np.count_nonzero(corpus.lengths[2::3]):,}")
    elif corpus.description:  # a record's name may be a patient's
        names = [corpus.name(document) for document in range(min(3, corpus.num_documents))]
        lines.append(f"  names: {', '.join(names)}{', ...' if corpus.num_documents > 3 else ''}")
    return "\n".join(lines)
