"""A pretraining script in the style of Protein-MSA and Megatron-LM v2. Only its imports say megalite.

    torchrun --nproc_per_node=4 examples/megatron_style.py --pipeline-model-parallel-size 4

It takes one alignment a call and returns its mean loss. pretrain_msa.py, which packs several, is faster.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megalite import IterCounter, get_args, get_timers, get_tokenizer, mpu, print_rank_0
from megalite.data.msa_dataset import build_train_valid_test_datasets
from megalite.model import MSAModel, MSAModelFirstStage, MSAModelIntermediateStage, MSAModelLastStage
from megalite.model.transformer import Collector
from megalite.training import pretrain
from megalite.utils import average_losses_across_data_parallel_group, get_msa_masks_and_position_ids


def train_valid_test_datasets_provider(num_samples: list[int]) -> Any:
    args = get_args()
    return build_train_valid_test_datasets(
        data_prefix=args.data_path,
        data_impl=args.data_impl,
        splits_string=args.split,
        train_valid_test_num_samples=num_samples,
        seq_length=args.seq_length,
        masked_lm_prob=args.mask_prob,
        seed=args.seed,
        skip_warmup=not args.mmap_warmup,
    )


def model_provider() -> nn.Module:
    if mpu.get_pipeline_model_parallel_world_size() == 1:
        return MSAModel(num_tokentypes=0, add_binary_head=False, parallel_output=True)
    if mpu.is_pipeline_first_stage():
        return MSAModelFirstStage(num_tokentypes=0)
    if mpu.is_pipeline_last_stage():
        return MSAModelLastStage(num_tokentypes=0, add_binary_head=False, parallel_output=True)
    return MSAModelIntermediateStage(num_tokentypes=0)


def get_batch(data_iterator: Iterator[Any] | None) -> dict[str, Tensor]:
    keys = ["text", "labels", "loss_mask", "raw_msa_sample", "offset"]
    data = mpu.broadcast_data(keys, None if data_iterator is None else next(data_iterator), torch.int64)
    batch = {key: value[0] for key, value in data.items()}
    positions = get_msa_masks_and_position_ids(batch["text"])[1] + batch["offset"]
    positions[:, 0] = 0
    return batch | {"positions": positions + 2 * get_args().fake_input}


def forward_step(data_iterator: Iterator[Any] | None, model: nn.Module, input_tensor: Tensor | None) -> Any:
    get_timers()("batch-generator").start()
    batch = get_batch(data_iterator)
    get_timers()("batch-generator").stop()
    if get_args().attention_save:
        Collector.append(get_tokenizer().detokenize(batch["raw_msa_sample"][0].tolist()))

    first = mpu.is_pipeline_first_stage()
    last = mpu.is_pipeline_last_stage()
    inputs = {"position_ids": batch["positions"]} if first or not last else {}
    if not last:
        return model(batch["text"] if first else input_tensor, **inputs)
    losses, _ = model(batch["text"] if first else input_tensor, lm_labels=batch["labels"], **inputs)
    scored = batch["loss_mask"].reshape(-1).float()
    loss = (losses.view(-1) * scored).sum() / scored.sum().clamp(min=1)
    return loss, {"lm loss": average_losses_across_data_parallel_group([loss])[0]}


if __name__ == "__main__":
    defaults = {"tokenizer_type": "BertWordPieceLowerCase"}
    pretrain(train_valid_test_datasets_provider, model_provider, forward_step, args_defaults=defaults)
    if get_args().attention_save:
        Collector.dump(f"{get_args().save or '.'}/attention")
    print_rank_0(f"done after {IterCounter.get_iter()} steps, with {get_tokenizer().vocab_size} tokens")
