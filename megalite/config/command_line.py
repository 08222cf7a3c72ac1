"""A training script's settings, from its command line, from a config file, or from Python."""

import difflib
import os
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from megalite.config.flags import Parser
from megalite.config.groups import LENGTHS, PRECISIONS, SHARED_GROUPS
from megalite.config.mappings import convert_entries, entries_of, read_entries
from megalite.config.settings import Settings, default_values, resolve
from megalite.config.writing import config_text
from megalite.messages import UserError, notice, print_rank_0
from megalite.specs import ModelSpec, Values, all_specs, choose_kind, find_spec, list_siblings

AddFlags = Callable[[ArgumentParser], object]

# Each is one choice. Where a stronger source makes it, a weaker one's is dropped, in whichever form that is.
_ALTERNATIVES = (
    LENGTHS,
    PRECISIONS,
    ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"),
    ("lr_decay_iters", "lr_decay_samples"),
    ("data_path", "train_data_path", "mock_data"),
    ("load", "pretrained"),
)


def presets_of(specs: Sequence[ModelSpec]) -> dict[str, Values]:
    """A preset also says which model it is for. `tiny` is the script's own defaults."""
    named = {name: {**spec.choice, **values} for spec in specs for name, values in spec.presets.items()}
    return {"tiny": {}, **named}


def parse_command_line(
    argv: Sequence[str] | None = None,
    add_own_flags: AddFlags | None = None,
    script_defaults: Values | None = None,
    world_size: int | None = None,
    keywords: Values | None = None,
) -> Settings:
    """From weakest to strongest: the fields' defaults, the script's, `--preset`, `--modern`, `--config`, and the flags.

    `keywords` are flags too, as `megalite.train` gets them.
    """
    defaults = dict(script_defaults or {})
    spec = find_spec(defaults.get("model_type"))
    spec = spec and list_siblings(spec)[0]  # the flags are the script's
    presets = presets_of(list_siblings(spec) if spec else all_specs())
    defaults = {**presets.get(defaults.get("preset", "tiny"), {}), **defaults}
    parser = _make_parser(spec, defaults, list(presets))
    if add_own_flags:
        parser.add_script_s_flags(add_own_flags)
    known = default_values()
    own_defaults = {name: value for name, value in defaults.items() if name not in known}
    words = sys.argv[1:] if argv is None else argv

    # With --print-config, the standard output must be YAML alone.
    with redirect_stdout(sys.stderr if "--print-config" in words else sys.stdout):
        _check_own_defaults(own_defaults.keys() - parser.destinations, [*known, *parser.destinations])
        parser.set_defaults(**own_defaults)
        from_file, flags = _read_choices(parser, words, keywords or {})
        prints = flags.pop("print_config", False)

        chosen = _stack(from_file, flags)
        preset = presets[chosen.get("preset", "tiny")]
        values = known | defaults | dict(preset) | chosen
        chosen = _stack(preset, _choose_modern(values) if values["modern"] else {}, chosen)
        about = {
            "given": frozenset(chosen),
            "offered": [name for name in parser.shown_destinations if name not in ("config", "print_config")],
            "world_size": int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size,
        }
        if prints and "WORLD_SIZE" not in os.environ:
            about["world_size"] = 0  # any layout can be printed, with no torchrun
        settings = resolve(_stack(defaults, chosen) | about)
    if prints:
        print_rank_0(config_text(settings, bool(settings.output.load or settings.output.pretrained)).rstrip())
        sys.exit(0)
    return settings


def _read_choices(parser: Parser, words: Sequence[str], keywords: Values) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the config file, and those of the flags."""
    from_python = convert_entries(entries_of(keywords, "megalite.train"), parser)
    finder = Parser(add_help=False, prog=parser.prog)
    finder.add_argument("--config", default=from_python.pop("config", None))
    path = finder.parse_known_args(words if "config" in parser.destinations else [])[0].config
    from_file = convert_entries(read_entries(Path(path)), parser) if path else {}
    if from_file.keys() & {"config", "print_config"}:
        raise UserError(f"{path}: config and print-config are for the command line. Remove them from the file.")

    # A script's own flags always come out of argparse with a value, so the file gives their defaults.
    for name in from_file.keys() - default_values().keys():
        parser.set_defaults(**{name: from_file[name]})
        action = parser.find_action(name)
        assert action
        action.required = False
    flags = vars(parser.parse(words)) | from_python
    flags.pop("config", None)
    return from_file, flags


def _stack(*sources: Values) -> dict[str, Any]:
    """The later sources win."""
    values: dict[str, Any] = {}
    for source in sources:
        for names in _ALTERNATIVES:
            if any(source.get(name, False) is not False for name in names):
                values = {name: value for name, value in values.items() if name not in names}
        values |= source
    return values


def _choose_modern(values: Values) -> Values:
    spec = find_spec(choose_kind(values))
    if spec is None or spec.modern is None:
        raise UserError("--modern has no set for this script's model. Give the blocks and the optimizer as flags.")
    return spec.modern(values)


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
    parser.takes_megatron_flags = True
    text = f"a set of defaults; other flags win over it (default: {defaults.get('preset', 'tiny')})"
    parser.add_argument("--preset", choices=presets, default=SUPPRESS, help=text)
    text = "the blocks, optimizer and rate that reached a loss soonest with this model; other flags win over it"
    has_modern = spec is None or spec.modern
    parser.add_argument("--modern", action="store_true", default=SUPPRESS, help=text if has_modern else SUPPRESS)
    text = "a YAML mapping of flags' names to values; the command line wins over it"
    parser.add_argument("--config", metavar="FILE", default=SUPPRESS, help=text)
    text = "print the settings in that form, and exit"
    parser.add_argument("--print-config", action="store_true", default=SUPPRESS, help=text)

    shown = {**defaults, "train_iters": None} if "epochs" in defaults else defaults
    model_groups = dict.fromkeys(
        group for one in (list_siblings(spec) if spec else all_specs()) for group in one.settings
    )
    data, *other_groups = SHARED_GROUPS.values()
    for group in (data, *model_groups, *other_groups):
        parser.add_group(group, shown, spec.without if spec else (), spec.hidden if spec else ())
    return parser
