"""The shell for users' scripts: the flat `Config`, and `get_args()`. Beneath it there are only frozen `Settings`."""

from collections.abc import Callable
from dataclasses import Field
from typing import TYPE_CHECKING, Any

from megalite.config.flags import SCRIPT_S, fields_of
from megalite.config.settings import UNGROUPED, Settings, all_groups, default_values, resolve
from megalite.messages import UserError


class Config:
    """Each setting as an attribute, as Megatron's `args` has them. `Config(num_layers=2)` needs no command line."""

    __slots__ = ("__dict__", "_derived", "_hidden", "_on_change")
    _derived: frozenset[str]
    _hidden: dict[str, Any]  # megalite's settings whose names the script has taken for its own
    _on_change: Callable[[], None] | None

    def __init__(self, *, iteration: int = 0, **values: Any) -> None:
        unknown = values.keys() - default_values().keys()
        if unknown:
            raise TypeError(f"Config has no setting {min(unknown)!r}")
        self._on_change = None
        self.iteration = iteration  # the steps that the run has finished
        self.take(resolve(values))

    @classmethod
    def of(cls, settings: Settings) -> "Config":
        config = cls()
        config.take(settings)
        return config

    def take(self, settings: Settings) -> None:
        values = settings.flatten()
        own = {name.removeprefix(SCRIPT_S): value for name, value in values.items() if name.startswith(SCRIPT_S)}
        vars(self).update(values | own)
        self._hidden = {name: values[name] for name in own.keys() & default_values().keys()}
        self._derived = settings.derived

    def freeze(self) -> Settings:
        return Settings.of(default_values() | vars(self) | self._hidden, self._derived)

    def follow(self, on_change: Callable[[], None] | None) -> None:
        """Have a function called whenever a script assigns to a setting."""
        self._on_change = on_change

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        on_change = getattr(self, "_on_change", None)
        if on_change and name in default_values():
            on_change()

    @property
    def data_parallel_size(self) -> int:
        return self.freeze().layout.data_parallel_size

    @property
    def bert_binary_head(self) -> bool:
        """Megatron's name."""
        return not self.bert_no_binary_head

    @bert_binary_head.setter
    def bert_binary_head(self, value: bool) -> None:
        self.bert_no_binary_head = not value

    @property
    def __dataclass_fields__(self) -> dict[str, Field[object]]:
        """So that `dataclasses.replace` and `asdict` take a Config."""
        fields = [field for group in all_groups() for field in fields_of(group)]
        fields += [field for field in fields_of(Settings) if field.name in UNGROUPED]
        return {field.name: field for field in fields}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and vars(self) == vars(other)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name != "saved_tokenizer")
        return f"Config({', '.join(shown)})"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


_args: Config | None = None


def set_args(config: Config) -> None:
    global _args
    _args = config


def get_args() -> Config:
    """The running job's settings. It still answers after `pretrain` has returned."""
    if _args is None:
        raise UserError(
            "get_args() has nothing to give before pretrain() starts. Call it inside the functions that you pass to "
            "pretrain(), or hand the model a Config of your own."
        )
    return _args


def settings_of(config: Config | Settings | None) -> Settings:
    """What a public constructor makes of its `config` argument. None stands for the running job's."""
    if isinstance(config, Settings):
        return config
    return (config or get_args()).freeze()


class IterCounter:
    @staticmethod
    def get_iter() -> int:
        """The number of steps that the run has finished."""
        return get_args().iteration
