"""From each split's documents to its dataset of samples."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from megalite.config import Settings
from megalite.data.clusters import ClusterOrder
from megalite.data.leaks import note_leaks
from megalite.data.loader import Dataset
from megalite.data.samples import Mixture, Order, Samples
from megalite.data.sources import SPLITS, Share, Shares
from megalite.keys import derive_key
from megalite.messages import UserError, is_rank_0, notice
from megalite.specs import Values

MakeSamples = Callable[[Share, Order], Samples]


class Splits(NamedTuple):
    train: Dataset | None
    valid: Dataset | None
    test: Dataset | None


class Provided(NamedTuple):
    """What a model's dataset builder gives."""

    datasets: Sequence[Samples | None]  # train, valid and test
    decided: Values  # the settings that the data decide, such as the tokenizer and the classes


def make_splits(shares: Shares, make: MakeSamples, settings: Settings) -> list[Samples | None]:
    has_files = any(settings.data.paths_by_split)
    if has_files and is_rank_0() and not settings.output.visit_all:
        note_leaks(shares)
    return [_make_split(split, shares[split], make, settings) for split in SPLITS]


def _make_split(split: str, shares: Sequence[Share], make: MakeSamples, settings: Settings) -> Samples | None:
    trains = split == "train" and not settings.output.visit_all
    orders = [Order(derive_key(settings.length.seed, split, number), trains) for number in range(len(shares) + 1)]
    made = [(share, _make_part(share, order, make)) for share, order in zip(shares, orders, strict=False)]
    filled = [(share, part) for share, part in made if part.num_items]
    if not filled:
        if made and not settings.output.visit_all:
            _report_empty(split, made[0][1].why_empty, settings)
        return None
    if len(filled) == 1:
        return filled[0][1]

    weights = [share.weight for share, _ in filled if share.weight and trains]
    for share, _ in filled:
        if weights and share.weight:
            _note_rare_source(share, share.weight / sum(weights), settings)
    return Mixture([part for _, part in filled], weights, orders[-1])


def _make_part(share: Share, order: Order, make: MakeSamples) -> Samples:
    if share.members is None:
        return make(share, order)
    by_cluster = ClusterOrder(order.key, order.shuffled, share.members)
    part = make(share, by_cluster)
    part.num_items = part.size = by_cluster.num_items
    part.fingerprint += f"/{share.members.fingerprint}"
    return part


def _report_empty(split: str, reason: str, settings: Settings) -> None:
    if split == "train" or "split" in settings.given or any(settings.data.paths_by_split[1:]):
        raise UserError(f"the {split} split has no sample: {reason}.")
    notice(f"there is no {split} set: {reason}.")


def _note_rare_source(share: Share, probability: float, settings: Settings) -> None:
    length = settings.length
    samples = Mixture.PERIOD if length.epochs else length.train_iters * length.global_batch_size
    if probability * min(samples, Mixture.PERIOD) < 1:
        notice(f"the blend weight {share.weight:g} is too small for this run: its source may never be drawn. Raise it.")
