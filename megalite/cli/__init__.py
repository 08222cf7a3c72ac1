"""The `megalite` command. Each subcommand is a module with `add_arguments` and `run`, imported only when named."""

import sys
from collections.abc import Sequence
from importlib import import_module

import megalite
from megalite.config.flags import Parser
from megalite.files import protecting_inputs
from megalite.messages import UserError, close_output, forget_notices, print_error

COMMANDS = {
    "preprocess": "index raw files as a dataset",
    "merge": "join datasets",
    "inspect": "describe a dataset, an alignment file or a checkpoint",
    "report": "rank runs, and draw their curves",
    "check": "test this machine or cluster: collectives, kernels, layouts and speed",
    "plan": "list the layouts that fit a model on some GPUs",
    "import": "make a run from a published model's files",
    "export": "write a run in the format of fair-esm, Hugging Face or MSA Pairformer",
    "contacts": "predict residue contacts from alignments or sequences",
    "fit-contacts": "fit the regression that gives a model's contacts",
    "score": "score protein variants",
    "evaluate": "judge a protein model on alignments, structures and assays, beside the classical methods",
    "embed": "write embeddings of alignments, sequences or text",
    "fill-mask": "show the likeliest tokens for a [MASK]",
    "generate": "continue or answer a prompt",
    "predict": "run a fine-tuned model on new sequences, texts or alignments",
    "classify": "the same",
}
_MODULES = {"import": "import_model", "classify": "predict"}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv and argv[0] in COMMANDS:
            command = import_module(f"megalite.cli.{_MODULES.get(argv[0], argv[0]).replace('-', '_')}")
            parser = Parser(prog=f"megalite {argv[0]}", description=command.__doc__)
            command.add_arguments(parser)
            forget_notices()
            with protecting_inputs():
                command.run(parser.parse(argv[1:]))
        else:
            _overview().parse(argv[:1] or ["--help"])
    except UserError as error:
        print_error(error)
        sys.exit(1)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        close_output()
    except KeyboardInterrupt:
        sys.exit(130)


def _overview() -> Parser:
    parser = Parser(prog="megalite", description="Prepare data, and look at and use what was trained.")
    parser.add_argument("--version", action="version", version=megalite.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text)
    return parser
