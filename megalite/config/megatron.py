"""Flags of Megatron-LM and Protein-MSA that megalite renames, does not need, or does not support."""

from collections.abc import Collection, Sequence

from megalite.messages import UserError, notice

_RENAMED = {
    "--model-parallel-size": "--tensor-model-parallel-size",
    "--batch-size": "--micro-batch-size",
    "--checkpoint-activations": "--recompute-activations",
    "--warmup": "--lr-warmup-fraction",
    "--norm-epsilon": "--layernorm-epsilon",
    "--encoder-seq-length": "--seq-length",
    "--encoder-num-layers": "--num-layers",
    "--max-msa-position-embeddings": "--max-row-embeddings",
    "--json-key": "--json-keys",
    "--vocab": "--vocab-file",
}
_RENAMED_VALUES = {"GPTSentencePieceTokenizer": "SentencePieceTokenizer"}
_NEEDLESS = {
    "torchrun tells each process its rank": "--local_rank --local-rank",
    "there is one data-parallel path, with fp32 sums that overlap backward": (
        "--DDP-impl --fp32-allreduce --accumulate-allreduce-grads-in-fp32 --use-contiguous-buffers-in-ddp "
        "--no-contiguous-buffers-in-local-ddp --overlap-grad-reduce --overlap-param-gather"
    ),
    "the fused kernels are chosen by themselves": (
        "--no-masked-softmax-fusion --no-scaled-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion "
        "--scaled-masked-softmax-fusion --scaled-upper-triang-masked-softmax-fusion --bias-gelu-fusion "
        "--bias-dropout-fusion --use-flash-attn --no-gradient-accumulation-fusion --no-persist-layer-norm "
        "--no-async-tensor-model-parallel-allreduce --attention-backend --no-rope-fusion --no-bias-swiglu-fusion"
    ),
    "each model has one implementation": "--transformer-impl --use-mcore-models --use-legacy-models",
    "attention needs no help with its precision": (
        "--attention-softmax-in-fp32 --no-query-key-layer-scaling --apply-query-key-layer-scaling"
    ),
    "the vocabulary is never padded": "--make-vocab-size-divisible-by",
    "weights are drawn on the CPU": "--use-cpu-initialization --lazy-mpu-init",
    "recomputation keeps each layer's input": "--checkpoint-num-layers --distribute-checkpointed-activations",
    "a run keeps no generator state": "--no-save-rng --no-load-rng",
    "the schedule follows the flags": (
        "--override-lr-scheduler --override-opt_param-scheduler --override-opt-param-scheduler"
    ),
    "one format, and one loader": "--ckpt-format --use-dist-ckpt --async-save --dataloader-type",
    "datasets are always memory-mapped": "--dataset-impl",
    "--workers threads share the work, and the dataset is the same for any number": (
        "--chunk-size --partitions --keep-sequential-samples"
    ),
    "progress is shown on a terminal": "--log-interval",  # of preprocessing: the training scripts have this flag
    "sentences are split by Unicode's punctuation, in any language": "--lang",
    "the logged figures are fixed, and --profile times a step": (
        "--log-timers-to-tensorboard --log-validation-ppl-to-tensorboard --log-batch-size-to-tensorboard "
        "--log-memory-to-tensorboard --log-params-norm --log-num-zeros-in-grad --timing-log-level "
        "--tensorboard-log-interval --tensorboard-queue-size"
    ),
    "it is always so": (
        "--log-throughput --exit-signal-handler --add-msa-positional-embedding --add-post-embedding-layernorm"
    ),
}
_UNSUPPORTED = {
    "fp16's loss scale is dynamic: see --initial-loss-scale": "--loss-scale --min-loss-scale --hysteresis",
    "a checkpoint has the optimizer's state: --finetune takes the weights alone": "--no-load-optim --no-save-optim",
    "the schedule follows the flags: give them again": (
        "--use-checkpoint-lr-scheduler --use-checkpoint-opt_param-scheduler"
    ),
    "whole layers are recomputed: use --recompute-activations": (
        "--recompute-granularity --recompute-method --recompute-num-layers --activations-checkpoint-method "
        "--activations-checkpoint-num-layers"
    ),
    "use --position-embedding-type rope": "--use-rotary-position-embeddings",
    "use --lr-wsd-decay-iters": "--lr-wsd-decay-samples",
    "--attention-save writes a file for each alignment into the folder attention of --save": (
        "--attention-path --attention-name"
    ),
    "give --workers a number": "--find-optimal-num-workers --workers-to-check --max-documents --performance-dir",
    "the models have no such option": (
        "--openai-gelu --kv-channels --num-experts --group-query-attention --fp32-residual-connection "
        "--apply-residual-connection-post-layernorm --fp16-lm-cross-entropy --reset-position-ids "
        "--reset-attention-mask --eod-mask-loss --fp8-format --spec --vocab-extra-ids"
    ),
}


def rename(flag: str) -> str:
    return _RENAMED.get(flag, flag)


def rename_value(word: str) -> str:
    return _RENAMED_VALUES.get(word, word)


def translate(argv: Sequence[str], known: Collection[str]) -> list[str]:
    """The command line in our own flags. One that the script defines itself is left alone."""
    result = []
    dropping = False  # the values of a needless flag
    for word in argv:
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            dropping = name not in known and is_needless(name)
            word = (name if name in known else rename(name)) + equals + rename_value(value)
        if not dropping:
            result.append(rename_value(word))
    return result


def is_needless(flag: str) -> bool:
    """If it is, the user is told. A flag that is not supported is refused."""
    unsupported = _find_reason(flag, _UNSUPPORTED)
    if unsupported:
        raise UserError(f"Megatron's {flag} is not supported: {unsupported}. Drop the flag.")
    needless = _find_reason(flag, _NEEDLESS)
    if needless:
        notice(f"{flag} is not needed, and has no effect: {needless}.")
    return needless is not None


def _find_reason(flag: str, reasons: dict[str, str]) -> str | None:
    return next((reason for reason, flags in reasons.items() if flag in flags.split()), None)
