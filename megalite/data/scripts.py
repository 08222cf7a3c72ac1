"""The data's side of the shell for scripts. Only here does what the data decide go into a script's `Config`."""

from collections.abc import Callable, Sequence

from megalite.config import Config, Settings, get_args
from megalite.data.samples import Samples
from megalite.data.splits import Provided, Splits
from megalite.data.tokenizing import choose_tokenizer
from megalite.tokenizer import Tokenizer

Build = Callable[[Settings], Provided]


def get_tokenizer() -> Tokenizer:
    """The running job's tokenizer, on any rank."""
    args = get_args()
    if args.tokenizer is None:
        args.tokenizer = choose_tokenizer(args.freeze())
    return args.tokenizer


def provide(build: Build, config: Config, sizes: Sequence[int], packed: bool, **changes: object) -> Splits:
    """Build the datasets from `config`, with `changes` in place of some of its flags."""
    provided = build(config.freeze().replace(**changes))
    for name, value in provided.decided.items():
        setattr(config, name, value)
    for dataset, size in zip(provided.datasets, sizes, strict=True):
        if isinstance(dataset, Samples):
            dataset.size = max(size, dataset.num_items)
            dataset.packed = packed
    return Splits(*provided.datasets)


def provide_for_megatron(
    build: Build,
    data_prefix: Sequence[str] | str | None,
    splits_string: str,
    sizes: Sequence[int],
    skip_warmup: bool,
    **changes: object,
) -> Splits:
    """Padded batches, with the arguments of one of Megatron's dataset builders in place of the job's flags."""
    paths = [data_prefix] if isinstance(data_prefix, str) else list(data_prefix or [])
    changes |= {"data_path": paths, "split": splits_string, "mmap_warmup": not skip_warmup}
    return provide(build, get_args(), sizes, packed=False, **changes)
