"""Join datasets. The parts that --shard made become the bytes that one job would have written."""

from argparse import Namespace
from pathlib import Path

from megalite.config.flags import Parser
from megalite.data.indexed import Corpus, Document, find_prefix, open_corpus, write_corpus
from megalite.data.summary import summarize
from megalite.messages import UserError


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--input", nargs="+", required=True, metavar="PATH", help="prefixes, or a folder of datasets")
    parser.add_argument("--output-prefix", required=True, metavar="PREFIX", help="where the dataset goes")


def run(args: Namespace) -> None:
    prefixes = []
    for path in args.input:
        within = [str(index.with_suffix("")) for index in sorted(Path(path).glob("*.idx"))]
        found = [prefix] if (prefix := find_prefix(path)) else within
        if not found:
            raise UserError(f"{path} is no dataset, and holds none. Check the path.")
        prefixes += found
    parts = _in_order(list(map(open_corpus, dict.fromkeys(prefixes))))
    about = [{name: part.description.get(name) for name in ("tokenizer", "content")} for part in parts]
    for part, its in zip(parts, about, strict=True):
        if its != about[0] or part.tokens.dtype != parts[0].tokens.dtype:
            raise UserError(f"{part.label} and {parts[0].label} differ in tokenizer or content. Preprocess them alike.")
    documents = (
        Document(part.name(number), [part[item] for item in range(*part.bounds[number : number + 2])])
        for part in parts
        for number in range(part.num_documents)
    )
    prefix = f"{args.output_prefix}_text_{'sentence' if parts[0].content == 'sentences' else 'document'}"
    write_corpus(prefix, documents, 256 ** parts[0].tokens.itemsize, {k: v for k, v in about[0].items() if v})
    print(summarize(open_corpus(prefix)))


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
