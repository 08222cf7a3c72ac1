"""Index raw files as PREFIX_text_document.bin and .idx (or _text_sentence), in Megatron's format."""

import os
import re
from argparse import Namespace
from dataclasses import dataclass

from megalite.config.flags import Parser, add_flags, check_bounds, flag
from megalite.config.schema import InputConfig, TokenizerConfig
from megalite.data.indexed import open_corpus
from megalite.data.inputs import find_inputs
from megalite.data.preprocess import describe_tally, note_unused_options, preprocess
from megalite.data.summary import summarize
from megalite.data.survey import choose_type, given_tokenizer, make_tokenizer, survey
from megalite.messages import UserError
from megalite.tokenizer import build_tokenizer, tokenizer_type


@dataclass(kw_only=True)
class Settings(TokenizerConfig, InputConfig):
    """job"""

    replies: str | None = flag(None, "a file of replies, line by line beside the prompts in --input")
    workers: int = flag(os.cpu_count() or 1, "threads", least=1)
    shard: str | None = flag(None, "I/N: index only part I of N, counted from 0; megalite merge joins the parts")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--input", nargs="+", required=True, metavar="PATH", help="files, folders or tar archives")
    parser.add_argument("--output-prefix", required=True, metavar="PREFIX", help="where the dataset goes")
    for group in (Settings, TokenizerConfig, InputConfig):
        add_flags(parser, group, {}, "preprocess")


def run(args: Namespace) -> None:
    check_bounds(config := Settings(**{name: value for name, value in vars(args).items() if hasattr(Settings, name)}))
    inputs, tokenizer, about = find_inputs(args.input, config.include), given_tokenizer(config), {}
    content = survey(inputs, config, tokenizer.kind if tokenizer else tokenizer_type(config))
    note_unused_options(content, config)
    if config.shard:
        if not (match := re.fullmatch(r"(\d+)/(\d+)", config.shard)) or int(match[1]) >= int(match[2]):
            raise UserError(f"--shard {config.shard} is not I/N with I from 0 to N - 1. Write it as in 0/8.")
        tokenizer = tokenizer or build_tokenizer(choose_type(inputs, content, config), config)
        if tokenizer is None or content == "cornell" or config.replies:
            raise UserError(
                "--shard needs files that stand alone, and a tokenizer that every part shares. Make one from a sample "
                "of the data, and give it with --tokenizer-from."
            )
        part, parts = about["shard"] = int(match[1]), int(match[2])
        inputs = inputs[len(inputs) * part // parts : len(inputs) * (part + 1) // parts]
    tokenizer = tokenizer or make_tokenizer(inputs, content, config)
    prefix = f"{args.output_prefix}_text_{'sentence' if config.split_sentences and content == 'text' else 'document'}"
    tally = preprocess(inputs, prefix, content, tokenizer, config, config.workers, **about)
    print(summarize(open_corpus(prefix)), describe_tally(tally), sep="\n")
    print("join the parts with megalite merge" if about else f"train on it with --data-path {args.output_prefix}")
