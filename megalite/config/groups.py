"""The settings that all models share, in frozen groups. The flags, `--help` and the checks come from these fields.

A field that is typed as a number and defaults to None gets its value from other settings: see `settings.resolve`.
"""

from dataclasses import dataclass

from megalite.config.batch_sizes import BatchSizes
from megalite.config.flags import flag

TOKENIZER_TYPES = (
    "MSA",
    "Protein",
    "BertWordPieceLowerCase",
    "BertWordPieceCase",
    "SentencePieceTokenizer",
    "GPT2BPETokenizer",
    "HuggingFaceTokenizer",
    "Character",
    "NullTokenizer",
    "Codes",
)
SEPARATE_PATHS = ("train_data_path", "valid_data_path", "test_data_path")
TEXT_OPTIONS = ("json_keys", "text_unit", "split_sentences", "keep_newlines", "append_eod")
ALIGNMENT_OPTIONS = ("max_rows", "min_coverage", "max_identity")
ROW_CHOICES = ("first", "random", "weighted", "diverse")  # in the order of csrc/rows.h
PRECISIONS = ("bf16", "fp16", "fp32")
LENGTHS = ("train_iters", "train_samples", "epochs")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """data"""

    data_path: list[str] | None = flag(
        None,
        "raw files and folders; to pretrain, also datasets, or a blend",
        metavar="PATH",
        excludes=["train_data_path"],
    )
    split: str = flag(
        "969,30,1", "shares of --data-path for training, validation and test", metavar="A,B,C", only_if_given=True
    )
    train_data_path: list[str] | None = flag(
        None, "the training set, in place of --data-path and --split", metavar="PATH"
    )
    valid_data_path: list[str] | None = flag(None, "the validation set", metavar="PATH")
    test_data_path: list[str] | None = flag(None, "the test set", metavar="PATH")
    clusters: str | None = flag(
        None, "MMseqs2's table of clusters: draw a cluster and then a member, and never split one", metavar="FILE"
    )
    data_cache_path: str | None = flag(None, "where raw files are indexed (default: ~/.cache/megalite)", metavar="PATH")
    data_impl: str = flag("mmap", "datasets are always memory-mapped", choices=("mmap", "infer"))
    mmap_warmup: bool = flag(False, "read the dataset through once at the start, to fill the page cache")
    mask_prob: float = flag(0.15, "share of the positions that are masked and scored", least=0, most=1, in_recipe=True)
    mock_data: bool = flag(
        False, "train on generated data (the default with no path)", excludes=["data_path", *SEPARATE_PATHS]
    )

    @property
    def has_separate_paths(self) -> bool:
        return bool(self.train_data_path or self.valid_data_path or self.test_data_path)

    @property
    def paths_by_split(self) -> list[list[str]]:
        return [self.train_data_path or self.data_path or [], self.valid_data_path or [], self.test_data_path or []]


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """model"""

    num_layers: int = flag(4, "layers", least=1)
    hidden_size: int = flag(64, "width of the hidden states", least=1)
    num_attention_heads: int = flag(4, "attention heads", least=1)
    ffn_hidden_size: int = flag(None, "width of the MLP (default: 4 x hidden, or about 8/3 with --swiglu)", least=1)
    seq_length: int = flag(128, "longest sequence, in tokens", least=2, in_recipe=True)
    max_position_embeddings: int = flag(None, "size of the position table (default: what the samples need)", least=2)
    hidden_dropout: float = flag(0.1, "dropout on embeddings and residual branches", least=0, below=1, in_recipe=True)
    attention_dropout: float = flag(
        0.0, "dropout on attention; above 0, layouts give different runs", least=0, below=1, in_recipe=True
    )
    layernorm_epsilon: float = flag(1e-5, "added to the variance in each LayerNorm", least=0)
    init_method_std: float = flag(None, "spread of the first weights (default: 1 / sqrt(3 x hidden))", least=0)
    normalization: str = flag("LayerNorm", "RMSNorm has no mean and no bias", choices=("LayerNorm", "RMSNorm"))
    swiglu: bool = flag(False, "a gated MLP, with SiLU", off="--no-swiglu")
    qk_layernorm: bool = flag(False, "normalize each head's queries and keys", off="--no-qk-layernorm")
    disable_bias_linear: bool = flag(False, "no biases in the layers' linear maps", off="--add-bias-linear")
    untie_embeddings_and_output_weights: bool = flag(
        False, "the output layer has a table of its own", off="--tie-embeddings-and-output-weights"
    )
    position_embedding_type: str = flag(
        "learned_absolute", "a table, or rotary positions", choices=("learned_absolute", "rope")
    )
    padded_vocab_size: int | None = None  # rows of the token table: the tokenizer's, unless a published model has more

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def is_rotary(self) -> bool:
        return self.position_embedding_type == "rope"


@dataclass(frozen=True, kw_only=True)
class LengthSettings:
    """batch and length of the run"""

    micro_batch_size: int = flag(1, "samples in one forward pass", least=1)
    global_batch_size: int = flag(
        None,
        "samples in a step (default: the checkpoint's, else micro-batch x data-parallel size)",
        least=1,
        in_recipe=True,
    )
    rampup_batch_size: list[int] | None = flag(
        None,
        "grow the batch from START, by INCREMENT at a time, to --global-batch-size over the first SAMPLES",
        metavar=("START", "INCREMENT", "SAMPLES"),
        count=3,
        excludes=["epochs"],
        in_recipe=True,
    )
    train_iters: int = flag(200, "steps to train for", least=0, only_if_given=True)
    train_samples: int | None = flag(None, "samples to train on, in place of --train-iters", least=1)
    epochs: int | None = flag(None, "passes over the training set, in place of --train-iters", least=1)
    seed: int = flag(1234, "decides weights, samples, masks and dropout", in_recipe=True)
    exit_interval: int | None = flag(None, "save and exit at each multiple of this step", least=1)
    exit_duration_in_mins: float | None = flag(None, "save and exit after this many minutes", least=0)

    @property
    def batch_sizes(self) -> BatchSizes:
        return BatchSizes(self.global_batch_size, *self.rampup_batch_size or ())


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """optimizer"""

    optimizer: str = flag(
        "adam",
        "adam is AdamW; muon takes the layers' matrices, and AdamW the rest",
        choices=("adam", "lamb", "muon"),
        in_recipe=True,
    )
    lr: float = flag(3e-3, "peak learning rate", least=0, in_recipe=True)
    min_lr: float = flag(0.0, "the rate that the decay ends at", least=0, in_recipe=True)
    lr_warmup_iters: int = flag(
        None, "steps of linear warm-up (default: by --lr-warmup-fraction)", least=0, in_recipe=True
    )
    lr_warmup_samples: int | None = flag(None, "the warm-up in samples", least=0, excludes=["lr_warmup_iters"])
    lr_warmup_fraction: float = flag(0.05, "the warm-up as a share of --lr-decay-iters", least=0, most=1)
    lr_decay_iters: int = flag(None, "the step at which the decay ends (default: the last)", least=0, in_recipe=True)
    lr_decay_samples: int | None = flag(None, "the same in samples", least=0, excludes=["lr_decay_iters"])
    lr_decay_style: str = flag(
        "linear",
        "how the rate falls after warm-up; WSD holds it until the last steps",
        choices=("constant", "linear", "cosine", "WSD", "inverse-square-root", "plateau"),
        in_recipe=True,
    )
    lr_wsd_decay_iters: int = flag(
        None, "the steps over which WSD decays (default: a fifth of --lr-decay-iters)", least=0
    )
    lr_wsd_decay_style: str = flag(
        "linear", "how it falls then", choices=("linear", "cosine", "exponential", "minus_sqrt"), in_recipe=True
    )
    lr_hold_iters: int = flag(0, "inverse-square-root keeps the peak rate until this step", least=0, in_recipe=True)
    lr_plateau_patience: int = flag(
        2, "plateau lowers the rate after this many validations with no gain", least=1, in_recipe=True
    )
    lr_plateau_factor: float = flag(0.5, "plateau multiplies the rate by this", least=0, below=1, in_recipe=True)
    scale_lr_by_world_size: bool = flag(
        False, "multiply the rate by the data-parallel size of the run's first start", in_recipe=True
    )
    weight_decay: float = flag(0.01, "decoupled weight decay, on matrices only", least=0, in_recipe=True)
    clip_grad: float = flag(1.0, "largest gradient norm; 0 turns clipping off", least=0, in_recipe=True)
    adam_beta1: float = flag(0.9, "decay of the gradient's mean", least=0, below=1, in_recipe=True)
    adam_beta2: float = flag(0.999, "decay of the gradient's square", least=0, below=1, in_recipe=True)
    adam_eps: float = flag(1e-8, "added to the update's denominator", least=0, in_recipe=True)
    muon_momentum: float = flag(0.95, "decay of Muon's mean of the gradient", least=0, below=1, in_recipe=True)
    max_skipped_steps: int = flag(5, "stop after this many non-finite steps in a row", least=1)

    @property
    def last_stable_step(self) -> int | None:
        """Of WSD. A run can be extended from here, as if it had been longer from the start."""
        return max(0, self.lr_decay_iters - self.lr_wsd_decay_iters) if self.lr_decay_style == "WSD" else None


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    """checkpoints, evaluation and logs"""

    save: str | None = flag(None, "the run's folder; the same command resumes from it", metavar="FOLDER")
    load: str | None = flag(None, "start from another run's folder, or from one checkpoint in it", metavar="FOLDER")
    finetune: bool = flag(False, "take only the weights from --load")
    pretrained: str | None = flag(
        None, "take the weights of a run, or of a Hugging Face name or folder", metavar="PATH", excludes=["load"]
    )
    skip_train: bool = flag(False, "only evaluate")
    save_interval: int = flag(1000, "steps between checkpoints", least=1)
    keep_checkpoints: int | None = flag(None, "keep the newest N and the best by validation, not all", least=1)
    eval_interval: int = flag(1000, "steps between validation passes", least=1)
    eval_iters: int | None = flag(None, "global batches to evaluate; 0 for none (default: each item once)", least=0)
    log_interval: int = flag(10, "steps between lines of metrics, which are means over those steps", least=1)
    tensorboard_dir: str | None = flag(
        None, "where TensorBoard's files go (default: tensorboard in --save)", metavar="FOLDER"
    )
    visit_all: bool = False  # run each item of all three splits once, for a callback to watch, and report nothing


@dataclass(frozen=True, kw_only=True)
class TrackerSettings:
    """trackers"""

    wandb_project: str | None = flag(None, "log to this project of Weights & Biases", metavar="NAME")
    wandb_entity: str | None = flag(None, "the team that has the project (default: your own)", metavar="NAME")
    wandb_exp_name: str | None = flag(None, "the run's name there (default: that of --save)", metavar="NAME")
    wandb_save_dir: str | None = flag(None, "where its local files go (default: --save)", metavar="FOLDER")
    mlflow_experiment: str | None = flag(None, "log to this experiment at MLFLOW_TRACKING_URI", metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class LayoutSettings:
    """layout (changes the speed, not the numbers)"""

    tensor_model_parallel_size: int = flag(1, "ranks that share each layer", least=1)
    pipeline_model_parallel_size: int = flag(1, "stages that the layers are dealt to", least=1)
    context_parallel_size: int = flag(1, "ranks that share each alignment's rows", least=1)
    sequence_parallel: bool = flag(False, "split norms, dropout and residuals over the tensor ranks too")
    num_layers_per_virtual_pipeline_stage: int | None = flag(
        None, "interleave the pipeline: a rank holds several chunks of this many layers", least=1
    )
    use_distributed_optimizer: bool = flag(False, "shard optimizer state and master weights over the data ranks")
    device: str = flag(
        "auto",
        "where to run; auto takes the GPUs if there are any",
        choices=("auto", "cpu", "cuda"),
        only_if_given=True,
    )
    distributed_backend: str | None = flag(
        None,
        "default: nccl on GPUs, gloo on CPUs; gloo lets ranks share a GPU",
        choices=("nccl", "gloo"),
        only_if_given=True,
    )
    distributed_timeout_minutes: float = flag(10.0, "end a job whose ranks make no progress for this long", least=0.01)
    world_size: int = 1  # 0 for a plan, which has not chosen yet

    @property
    def replica_size(self) -> int:
        """The ranks that work on one sample."""
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size * self.context_parallel_size

    @property
    def data_parallel_size(self) -> int:
        return max(1, self.world_size // self.replica_size)

    @property
    def scatters_tokens(self) -> bool:
        return self.sequence_parallel and self.tensor_model_parallel_size > 1


@dataclass(frozen=True, kw_only=True)
class SpeedSettings:
    """precision and speed"""

    bf16: bool = flag(
        False,
        "bfloat16 with fp32 master weights (the default on a GPU that has it)",
        excludes=["fp16", "fp32"],
        in_recipe=True,
    )
    fp16: bool = flag(
        False, "float16 with dynamic loss scaling (the default on other GPUs)", excludes=["fp32"], in_recipe=True
    )
    fp32: bool = flag(False, "float32 throughout (the default on a CPU)")
    initial_loss_scale: float = flag(65536.0, "the loss scale that fp16 starts with", least=1)
    loss_scale_window: int = flag(1000, "steps without overflow before the loss scale doubles", least=1)
    compile: bool | None = flag(
        None, "compile each layer with torch.compile (the default on a GPU)", off="--no-compile", only_if_given=True
    )
    recompute_activations: bool = flag(False, "keep only each layer's input, and run the layer again in backward")
    use_apex: bool = flag(False, "take FusedAdam and FusedLayerNorm from NVIDIA's apex")
    profile: bool = flag(False, "time each part of a step, and write a profiler trace of three steps")
    num_workers: int = flag(
        None, "threads that build batches ahead (default: 2 on a GPU, 0 on a CPU)", least=0, only_if_given=True
    )

    @property
    def precision(self) -> str | None:
        return next((name for name in PRECISIONS if getattr(self, name)), None)


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings:
    """tokenizer (a preprocessed dataset brings its own)"""

    tokenizer_type: str | None = flag(
        None,
        "how input becomes ids (default: by the input and these flags)",
        choices=TOKENIZER_TYPES,
        only_if_given=True,
    )
    vocab_file: str | None = flag(None, "WordPiece's vocab.txt, or GPT-2's vocab.json", metavar="FILE")
    merge_file: str | None = flag(None, "GPT-2's merges.txt", metavar="FILE")
    tokenizer_model: str | None = flag(None, "a SentencePiece file, or a Hugging Face name or folder", metavar="PATH")
    vocab_size: int | None = flag(
        None, "pieces for SentencePiece to learn (default: 8000), or NullTokenizer's ids", least=1
    )
    tokenizer_from: str | None = flag(None, "take the tokenizer of this dataset or run", metavar="PATH")


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    """reading raw files"""

    encoding: str | None = flag(None, "of text files (default: detected)", metavar="NAME")
    skip_bad: bool = flag(False, "list, count and leave out bad records, in place of stopping")
    include: list[str] | None = flag(
        None, "in folders and archives, take only files that match one of these globs", metavar="GLOB"
    )
    exclude: str | None = flag(None, "a file of names, one a line, of items to leave out", metavar="FILE")
    json_keys: list[str] | None = flag(None, "the keys or columns that hold the text (default: text)", metavar="KEY")
    text_unit: str = flag("paragraph", "what a document is in plain text", choices=("paragraph", "line", "file"))
    split_sentences: bool = flag(False, "store each sentence as an item, for BERT's sentence tasks")
    keep_newlines: bool = flag(False, "with --split-sentences, keep the white space in and between sentences")
    append_eod: bool = flag(False, "end each document with the end-of-document token")
    max_rows: int | None = flag(None, "store at most this many rows", least=1)
    min_coverage: float = flag(0.0, "drop rows that cover less than this share of the query", least=0, most=1)
    max_identity: float = flag(1.0, "drop rows more identical than this to one kept", least=0, most=1)
    replies: str | None = None  # `megalite preprocess --replies`


# By their names in `Settings`, in the order of --help.
SHARED_GROUPS: dict[str, type] = {
    "data": DataSettings,
    "network": NetworkSettings,
    "length": LengthSettings,
    "optimizer": OptimizerSettings,
    "output": OutputSettings,
    "trackers": TrackerSettings,
    "layout": LayoutSettings,
    "speed": SpeedSettings,
    "tokenizing": TokenizerSettings,
    "input": InputSettings,
}
