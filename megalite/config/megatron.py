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
}
_NEEDLESS = {
    "torchrun tells each process its rank": "--local_rank --local-rank",
    "there is one data-parallel path, with fp32 sums that overlap backward": (
        "--DDP-impl --fp32-allreduce --accumulate-allreduce-grads-in-fp32 --use-contiguous-buffers-in-ddp "
        "--overlap-grad-reduce --overlap-param-gather"
    ),
    "the fused kernels are chosen by themselves": (
        "--no-masked-softmax-fusion --no-scaled-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion "
        "--scaled-masked-softmax-fusion --scaled-upper-triang-masked-softmax-fusion --bias-gelu-fusion "
        "--bias-dropout-fusion --use-flash-attn --no-gradient-accumulation-fusion --no-persist-layer-norm "
        "--transformer-impl --use-mcore-models --no-async-tensor-model-parallel-allreduce"
    ),
    "attention needs no help with its precision": (
        "--attention-softmax-in-fp32 --no-query-key-layer-scaling --apply-query-key-layer-scaling"
    ),
    "the vocabulary is never padded": "--make-vocab-size-divisible-by",
    "weights are drawn on the CPU": "--use-cpu-initialization --lazy-mpu-init",
    "recomputation keeps each layer's input": "--checkpoint-num-layers --distribute-checkpointed-activations",
    "a run keeps no generator state": "--no-save-rng --no-load-rng",
    "the schedule follows the flags": "--override-lr-scheduler --override-opt_param-scheduler",
    "one format, and one loader": "--ckpt-format --use-dist-ckpt --async-save --dataloader-type --dataset-impl",
    "it is always so": "--log-throughput --exit-signal-handler",
}
_UNSUPPORTED = {
    "fp16's loss scale is dynamic: see --initial-loss-scale": "--loss-scale --min-loss-scale --hysteresis",
    "a run's length is counted in steps: use --train-iters and its kin": (
        "--train-samples --lr-decay-samples --lr-warmup-samples --rampup-batch-size"
    ),
    "a checkpoint has the optimizer's state: --finetune takes the weights alone": "--no-load-optim --no-save-optim",
    "the schedule follows the flags: give them again": "--use-checkpoint-lr-scheduler",
    "the models have no such option": (
        "--openai-gelu --swiglu --kv-channels --num-experts --group-query-attention --fp32-residual-connection "
        "--apply-residual-connection-post-layernorm --untie-embeddings-and-output-weights --fp16-lm-cross-entropy "
        "--reset-position-ids --reset-attention-mask --eod-mask-loss --fp8-format"
    ),
}


def _find_reason(name: str, reasons: dict[str, str]) -> str | None:
    return next((reason for reason, names in reasons.items() if name in names.split()), None)


def translate(argv: Sequence[str], known: Collection[str]) -> list[str]:
    """The command line in our own flags. One that the script defines itself is left alone."""
    result = []
    dropping = False  # the values of a needless flag
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            dropping = name not in known and _is_needless(name)
            if name not in known:
                word = _RENAMED.get(name, name) + equals + value
        if not dropping:
            result.append(word)
    return result


def _is_needless(name: str) -> bool:
    """If it is, the user is told. A flag that is not supported is refused."""
    unsupported = _find_reason(name, _UNSUPPORTED)
    if unsupported:
        raise UserError(f"Megatron's {name} is not supported: {unsupported}. Drop the flag.")
    needless = _find_reason(name, _NEEDLESS)
    if needless:
        notice(f"{name} is not needed, and has no effect: {needless}.")
    return needless is not None
