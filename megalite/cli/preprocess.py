"""Index raw files as PREFIX_text_document.bin and .idx (or _text_sentence), in Megatron's format."""

import glob
import os
import re
from argparse import Namespace
from dataclasses import dataclass

from megalite.config.flags import Parser, flag, make_group
from megalite.config.groups import InputSettings, TokenizerSettings
from megalite.data.indexed import find_prefix, open_corpus
from megalite.data.preprocess import describe_tally, note_unused_options, preprocess
from megalite.data.summary import summarize
from megalite.data.tokenizing import choose_type, find_given_tokenizer, make_tokenizer
from megalite.formats.inputs import find_inputs
from megalite.formats.survey import survey
from megalite.messages import UserError, notice
from megalite.tokenizer import build_tokenizer, find_tokenizer_type


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """job"""

    replies: str | None = flag(None, "a file of replies, line by line beside the prompts in --input")
    workers: int = flag(os.cpu_count() or 1, "threads", least=1)
    shard: str | None = flag(None, "I/N: index only part I of N, counted from 0; megalite merge joins the parts")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--input", nargs="+", required=True, metavar="PATH", help="files, folders or tar archives")
    parser.add_argument("--output-prefix", required=True, metavar="PREFIX", help="where the dataset goes")
    for group in (JobSettings, TokenizerSettings, InputSettings):
        parser.add_group(group)
    parser.takes_megatron_flags = True


def run(args: Namespace) -> None:
    job = make_group(JobSettings, vars(args))
    flags = make_group(TokenizerSettings, vars(args))
    reading = make_group(InputSettings, vars(args))
    inputs = find_inputs([path for word in args.input for path in _expand(word)], reading.include)
    tokenizer = find_given_tokenizer(flags)
    content = survey(inputs, reading, tokenizer.kind if tokenizer else find_tokenizer_type(flags))
    note_unused_options(content, reading)

    about = {}
    if job.shard:
        part, parts = about["shard"] = _parse_shard(job.shard)
        tokenizer = tokenizer or build_tokenizer(choose_type(inputs, content, flags, reading), flags)
        if tokenizer is None or content == "cornell" or job.replies:
            raise UserError(
                "--shard needs files that stand alone, and a tokenizer that every part shares. Make one from a sample "
                "of the data, and give it with --tokenizer-from."
            )
        inputs = inputs[len(inputs) * part // parts : len(inputs) * (part + 1) // parts]
    tokenizer = tokenizer or make_tokenizer(inputs, content, flags, reading)

    prefix = f"{args.output_prefix}_text_document"
    other_prefix = f"{args.output_prefix}_text_sentence"
    if reading.split_sentences and content == "text":
        prefix, other_prefix = other_prefix, prefix
    tally = preprocess(inputs, prefix, content, tokenizer, reading, job.workers, about)
    print(summarize(open_corpus(prefix)))
    print(describe_tally(tally))
    has_twin = find_prefix(other_prefix) is not None
    if has_twin:
        notice(f"the older {other_prefix} is still there. Remove its files, or name each dataset in full.")
    data_path = prefix if has_twin else args.output_prefix
    print("join the parts with megalite merge" if job.shard else f"train on it with --data-path {data_path}")


def _expand(word: str) -> list[str]:
    """With --partitions, Megatron takes a pattern in quotes."""
    return [word] if os.path.exists(word) else sorted(glob.glob(word)) or [word]


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--shard {text} is not I/N with I from 0 to N - 1. Write it as in 0/8.")
    return int(match[1]), int(match[2])
