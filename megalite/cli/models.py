"""What the commands that run a model share."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterable
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from megalite.config.flags import Parser
from megalite.inference import load_model
from megalite.messages import UserError

T = TypeVar("T")


def add_model_arguments(parser: Parser, reads_text: bool = False) -> None:
    parser.add_argument("run", metavar="RUN", help="a --save folder, or an iter_ folder in one")
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto takes a GPU if there is one"
    )
    for name in ("fp32", "bf16", "fp16"):
        text = f"run in {name}" + {"fp32": " (the default on a CPU)", "bf16": " (the default on a GPU)"}.get(name, "")
        parser.add_argument(f"--{name}", dest="precision", action="store_const", const=name, help=text)
    if reads_text:
        parser.add_argument("--encoding", help="of the input (default: detected)")


def load(args: Namespace, *kinds: str) -> Any:
    model = load_model(args.run, args.device, args.precision)
    if model.config.model_type not in kinds:
        raise UserError(
            f"{args.run} holds a model of the kind {model.config.model_type}; this needs {' or '.join(kinds)}."
        )
    model.config.encoding = getattr(args, "encoding", None)
    if column := getattr(args, "text_column", None):
        model.config.text_column, model.config.given = column, frozenset({"text_column"})
    return model


def options(args: Namespace, group: type) -> dict[str, Any]:
    """The flags of a group that the user gave."""
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(group) if hasattr(args, field.name)}


def with_progress(items: Iterable[T], what: str) -> Iterable[T]:
    console = Console(stderr=True)
    return track(items, what, console=console, transient=True, disable=not console.is_terminal)
