"""A training script's command line."""

import difflib
import os
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Sequence

from megalite.config.flags import Parser
from megalite.config.groups import PRECISIONS, SHARED_GROUPS
from megalite.config.megatron import translate
from megalite.config.settings import Settings, default_values, resolve
from megalite.messages import UserError, notice
from megalite.specs import ModelSpec, Values, built_in_specs, find_spec

AddFlags = Callable[[ArgumentParser], object]


def presets_of(specs: Sequence[ModelSpec]) -> dict[str, Values]:
    """A preset also says which model it is for. `tiny` is the script's own defaults."""
    named = {name: {"model_type": spec.kind, **values} for spec in specs for name, values in spec.presets.items()}
    return {"tiny": {}, **named}


def parse_command_line(
    argv: Sequence[str] | None = None,
    add_own_flags: AddFlags | None = None,
    script_defaults: Values | None = None,
    world_size: int | None = None,
) -> Settings:
    """From weakest to strongest: the fields' defaults, the script's, `--preset`, and the flags."""
    defaults = dict(script_defaults or {})
    spec = find_spec(defaults.get("model_type"))
    presets = presets_of([spec] if spec else built_in_specs())
    defaults = {**presets.get(defaults.get("preset", "tiny"), {}), **defaults}

    parser = _make_parser(spec, defaults, list(presets))
    if add_own_flags:
        add_own_flags(parser)
    known = default_values()
    own_defaults = {name: value for name, value in defaults.items() if name not in known}
    _check_own_defaults(own_defaults.keys() - parser.destinations, [*known, *parser.destinations])
    parser.set_defaults(**own_defaults)
    flags = vars(parser.parse(translate(sys.argv[1:] if argv is None else argv, parser.flags)))

    chosen = {**presets[flags.get("preset", "tiny")], **flags}
    if "train_iters" in flags:
        defaults.pop("epochs", None)
    elif "epochs" in flags:
        chosen.pop("train_iters", None)
    if chosen.keys() & PRECISIONS:
        defaults |= dict.fromkeys(PRECISIONS, False)
    if world_size is None:
        world_size = int(os.environ.get("WORLD_SIZE", 1))
    return resolve(defaults | chosen | {"given": frozenset(chosen), "world_size": world_size})


def _check_own_defaults(unknown: set[str], known: list[str]) -> None:
    """A key of `args_defaults` that is no flag is either a slip, or a value that only the script itself reads."""
    for name in sorted(unknown):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
        if nearest:
            raise UserError(f"args_defaults has {name!r}, which is no setting. Did you mean {nearest[0]!r}?")
        notice(f"args_defaults has {name!r}, which megalite does not read. It is in get_args() for the script.")


def _make_parser(spec: ModelSpec | None, defaults: Values, presets: list[str]) -> Parser:
    """A script with no spec has the flags of every built-in model."""
    parser = Parser(usage="%(prog)s [flags]", description="Train a model. Every flag has a default that works.")
    text = f"a set of defaults; other flags win over it (default: {defaults.get('preset', 'tiny')})"
    parser.add_argument("--preset", choices=presets, default=SUPPRESS, help=text)

    shown = {**defaults, "train_iters": None} if "epochs" in defaults else defaults
    model_groups = dict.fromkeys(group for one in ([spec] if spec else built_in_specs()) for group in one.settings)
    data, *other_groups = SHARED_GROUPS.values()
    for group in (data, *model_groups, *other_groups):
        parser.add_group(group, shown, spec.without if spec else (), spec.hidden if spec else ())
    return parser
