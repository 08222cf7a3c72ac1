"""What the commands that run a model share."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from megalite.config.flags import Parser
from megalite.config.groups import InputSettings
from megalite.files import note_inputs
from megalite.formats.columns import ColumnSettings
from megalite.formats.examples import ExampleReader
from megalite.inference.load import load_model
from megalite.messages import UserError
from megalite.specs import all_specs

Item = TypeVar("Item")

_PRECISIONS = {"fp32": " (the default on a CPU)", "bf16": " (the default on a GPU)", "fp16": ""}


def add_model_arguments(parser: Parser, reads_text: bool = False) -> None:
    parser.add_argument("run", metavar="RUN", help="a --save folder, or an iter_ folder in one")
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto takes a GPU if there is one"
    )
    for name, remark in _PRECISIONS.items():
        parser.add_argument(f"--{name}", dest="precision", action="store_const", const=name, help=f"in {name}{remark}")
    if reads_text:
        parser.add_argument("--encoding", help="of the input (default: detected)")


def add_column_arguments(parser: Parser) -> None:
    parser.add_group(ColumnSettings, without=("label_column", "split_column"))


def load(args: Namespace, *abilities: type) -> Any:
    """The run's predictor, which must have one of the abilities."""
    model = load_model(args.run, args.device, args.precision)
    note_inputs(model.checkpoint.path.iterdir())
    if not isinstance(model, abilities):
        kinds = " or ".join(spec.kind for spec in all_specs() if issubclass(spec.predictor, abilities))
        raise UserError(f"{args.run} holds a model of the kind {model.checkpoint.kind}; this needs {kinds}.")
    return model


def make_reader(args: Namespace, trained_on: ColumnSettings) -> ExampleReader:
    """For examples with no labels."""
    given = vars(args)
    columns = ColumnSettings(text_column=given.get("text_column", trained_on.text_column), header=given.get("header"))
    return ExampleReader(InputSettings(encoding=args.encoding), columns, labelled=False, given=given)


def with_progress(items: Iterable[Item], what: str) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, what, console=console, transient=True, disable=not console.is_terminal)
