"""BERT in the style of Megatron-LM from v2.5 on: `forward_step` takes no input tensor, and returns a loss function.

    torchrun --nproc_per_node=4 examples/megatron_bert.py --pipeline-model-parallel-size 2

Its batches are padded. pretrain_bert.py, which packs them, is faster.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalite import get_args, mpu
from megalite.data.dataset_utils import build_train_valid_test_datasets
from megalite.model import BertModel
from megalite.training import pretrain
from megalite.utils import average_losses_across_data_parallel_group

KEYS = ["text", "types", "labels", "is_random", "loss_mask", "padding_mask"]


def datasets_provider(num_samples: list[int]) -> Any:
    args = get_args()
    return build_train_valid_test_datasets(
        args.data_path,
        args.data_impl,
        args.split,
        num_samples,
        max_seq_length=args.seq_length,
        masked_lm_prob=args.mask_prob,
        short_seq_prob=args.short_seq_prob,
        seed=args.seed,
        binary_head=args.bert_binary_head,
    )


def model_provider(pre_process: bool = True, post_process: bool = True) -> nn.Module:
    has_pairs = get_args().bert_binary_head
    return BertModel(2 if has_pairs else 0, has_pairs, pre_process=pre_process, post_process=post_process)


def draw_batch(data_iterator: Iterator[Any] | None) -> dict[str, Tensor]:
    return mpu.broadcast_data(KEYS, None if data_iterator is None else next(data_iterator), torch.int64)


def compute_loss(batch: dict[str, Tensor], output: tuple[Tensor, Tensor | None]) -> tuple[Tensor, dict[str, Tensor]]:
    token_losses, order_logits = output
    losses = {"lm loss": token_losses.sum() / batch["loss_mask"].sum()}
    if order_logits is not None:
        losses["sop loss"] = F.cross_entropy(order_logits, batch["is_random"])
    means = average_losses_across_data_parallel_group(list(losses.values()))
    return torch.stack(list(losses.values())).sum(), dict(zip(losses, means, strict=True))


def forward_step(data_iterator: Iterator[Any] | None, model: nn.Module) -> tuple[Any, Callable[[Any], Any]]:
    """Every stage makes the same call. A later one has had its hidden states through `set_input_tensor`."""
    batch = draw_batch(data_iterator)
    output = model(batch["text"], batch["padding_mask"], tokentype_ids=batch["types"], lm_labels=batch["labels"])
    return output, partial(compute_loss, batch)


if __name__ == "__main__":
    pretrain(datasets_provider, model_provider, forward_step)
