"""Join datasets. The parts that --shard made become the bytes that one job would have written."""

import os
from argparse import Namespace
from pathlib import Path

from megalite.config.flags import Parser
from megalite.data.indexed import Corpus, Document, find_prefix, open_corpus, write_corpus
from megalite.data.summary import summarize
from megalite.messages import UserError, notice

_SHARED = ("tokenizer", "content")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--input", nargs="+", required=True, metavar="PATH", help="prefixes, or a folder of datasets")
    parser.add_argument("--output-prefix", required=True, metavar="PREFIX", help="where the dataset goes")


def run(args: Namespace) -> None:
    outputs = {os.path.realpath(f"{args.output_prefix}_text_{unit}") for unit in ("document", "sentence")}
    parts = _in_order([open_corpus(prefix) for prefix in _find_parts(args.input, outputs)])
    first = parts[0]
    about = {name: first.description[name] for name in _SHARED if name in first.description}
    for part in parts:
        is_alike = all(part.description.get(name) == about.get(name) for name in _SHARED)
        if not is_alike or part.tokens.dtype != first.tokens.dtype:
            raise UserError(f"{part.label} and {first.label} differ in tokenizer or content. Preprocess them alike.")
    if "shard" not in first.description:
        about["merged"] = len(parts)
    documents = (
        Document(
            part.name(number),
            [part[item] for item in range(*part.bounds[number : number + 2])],
            part.chain_lengths(number),
        )
        for part in parts
        for number in range(part.num_documents)
    )
    prefix = f"{args.output_prefix}_text_{'sentence' if first.content == 'sentences' else 'document'}"
    write_corpus(prefix, documents, 256**first.tokens.itemsize, about)
    print(summarize(open_corpus(prefix)))


def _find_parts(paths: list[str], outputs: set[str]) -> list[str]:
    parts: dict[str, str] = {}  # by real path
    for path in paths:
        named = find_prefix(path)
        found = [named] if named else [str(index.with_suffix("")) for index in sorted(Path(path).glob("*.idx"))]
        for prefix in found:
            real_path = os.path.realpath(prefix)
            if real_path in outputs and named:
                raise UserError(f"{prefix} is an input, and would be overwritten. Choose another --output-prefix.")
            if real_path in outputs:
                _check_is_merged(prefix, found)
                notice(f"{prefix} is this command's own output, so it is not an input.")
            elif real_path in parts:
                notice(f"{prefix} is given twice, and is merged once.")
            else:
                parts[real_path] = prefix
        if not found:
            raise UserError(f"{path} is no dataset, and holds none. Check the path.")
    return list(parts.values())


def _check_is_merged(prefix: str, beside: list[str]) -> None:
    """A dataset that has the output's name may be replaced only if it was made from the others."""
    shards = [open_corpus(other).description.get("shard") for other in beside if other != prefix]
    if not shards or not (all(shards) or "merged" in open_corpus(prefix).description):
        raise UserError(f"{prefix} is among the inputs, and would be overwritten. Choose another --output-prefix.")


def _in_order(parts: list[Corpus]) -> list[Corpus]:
    shards = [part.description.get("shard") for part in parts]
    if not any(shards):
        return parts
    total = next(filter(None, shards))[1]
    missing = [str(number) for number in range(total) if [number, total] not in shards]
    if missing or len(parts) != total:
        fault = f"shard {', '.join(missing[:20])} of {total} is missing" if missing else "some are extra"
        raise UserError(
            f"the inputs are not the {total} parts of one job: {fault}. Give each part its own prefix, once."
        )
    return sorted(parts, key=lambda part: part.description["shard"])
