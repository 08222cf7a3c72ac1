"""Every setting, in groups. The flags, `--help` and the range checks come from these fields."""

from dataclasses import dataclass

from megalite.config.flags import flag
from megalite.config.presets import presets_for

TOKENIZER_TYPES = (
    *("MSA", "Protein", "BertWordPieceLowerCase", "BertWordPieceCase", "SentencePieceTokenizer", "GPT2BPETokenizer"),
    *("HuggingFaceTokenizer", "Character", "NullTokenizer", "Codes"),
)
_PRETRAINING, _TEXT = ["msa", "bert", "aft"], ["bert", "aft", "preprocess"]


@dataclass(kw_only=True)
class LayoutConfig:
    """layout (changes the speed, not the numbers)"""

    tensor_model_parallel_size: int = flag(1, "ranks that share each layer", least=1)
    pipeline_model_parallel_size: int = flag(1, "stages that the layers are dealt to", least=1)
    context_parallel_size: int = flag(1, "ranks that share each alignment's rows", least=1, models=["msa"])
    sequence_parallel: bool = flag(False, "split norms, dropout and residuals over the tensor ranks too")
    num_layers_per_virtual_pipeline_stage: int | None = flag(
        None, "interleave the pipeline: a rank holds several chunks of this many layers", least=1
    )
    use_distributed_optimizer: bool = flag(False, "shard optimizer state and master weights over the data ranks")
    device: str = flag("auto", "where to run; auto takes the GPUs if there are any", choices=("auto", "cpu", "cuda"))
    distributed_backend: str | None = flag(
        None, "default: nccl on GPUs, gloo on CPUs; gloo lets ranks share a GPU", choices=("nccl", "gloo")
    )
    distributed_timeout_minutes: float = flag(10.0, "end a job whose ranks make no progress for this long", least=0.01)


@dataclass(kw_only=True)
class ModelConfig:
    """model"""

    preset: str = flag("tiny", "a set of defaults; other flags win over it", choices=presets_for)
    num_layers: int = flag(4, "layers", least=1)
    hidden_size: int = flag(64, "width of the hidden states", least=1)
    num_attention_heads: int = flag(4, "attention heads", least=1, without=["aft"])
    ffn_hidden_size: int = flag(None, "width of the MLP (default: 4 x hidden)", least=1)
    seq_length: int = flag(128, "longest sequence, in tokens", least=2, hidden=["msa"])
    max_position_embeddings: int = flag(None, "size of the position table (default: what the samples need)", least=2)
    hidden_dropout: float = flag(0.1, "dropout on embeddings and residual branches", least=0, below=1)
    attention_dropout: float = flag(
        0.0, "dropout on attention; above 0, layouts give different runs", least=0, below=1, without=["aft"]
    )
    layernorm_epsilon: float = flag(1e-5, "added to the variance in each LayerNorm", least=0)
    init_method_std: float = flag(None, "spread of the first weights (default: 1 / sqrt(3 x hidden))", least=0)


@dataclass(kw_only=True)
class LengthConfig:
    """batch and length of the run"""

    micro_batch_size: int = flag(1, "samples in one forward pass", least=1)
    global_batch_size: int = flag(
        None, "samples in a step (default: the checkpoint's, else micro-batch x data-parallel size)", least=1
    )
    train_iters: int = flag(200, "steps to train for", least=0)
    epochs: int | None = flag(None, "passes over the training set, in place of --train-iters", least=1)
    seed: int = flag(1234, "decides weights, samples, masks and dropout")
    exit_interval: int | None = flag(None, "save and exit at each multiple of this step", least=1)
    exit_duration_in_mins: float | None = flag(None, "save and exit after this many minutes", least=0)


@dataclass(kw_only=True)
class OptimizerConfig:
    """optimizer"""

    optimizer: str = flag("adam", "adam is AdamW", choices=("adam", "lamb"))
    lr: float = flag(3e-3, "peak learning rate", least=0)
    min_lr: float = flag(0.0, "the rate that the decay ends at", least=0)
    lr_warmup_iters: int = flag(None, "steps of linear warm-up (default: by --lr-warmup-fraction)", least=0)
    lr_warmup_fraction: float = flag(0.05, "the warm-up as a share of the run", least=0, most=1)
    lr_decay_iters: int = flag(None, "the step at which the decay ends (default: the last)", least=0)
    lr_decay_style: str = flag(
        "linear",
        "how the rate falls after warm-up",
        choices=("constant", "linear", "cosine", "inverse-square-root", "plateau"),
    )
    lr_hold_iters: int = flag(0, "inverse-square-root keeps the peak rate until this step", least=0)
    lr_plateau_patience: int = flag(2, "plateau lowers the rate after this many validations with no gain", least=1)
    lr_plateau_factor: float = flag(0.5, "plateau multiplies the rate by this", least=0, below=1)
    scale_lr_by_world_size: bool = flag(False, "multiply the rate by the data-parallel size of the run's first start")
    weight_decay: float = flag(0.01, "decoupled weight decay, on matrices only", least=0)
    clip_grad: float = flag(1.0, "largest gradient norm; 0 turns clipping off", least=0)
    adam_beta1: float = flag(0.9, "decay of the gradient's mean", least=0, below=1)
    adam_beta2: float = flag(0.999, "decay of the gradient's square", least=0, below=1)
    adam_eps: float = flag(1e-8, "added to the update's denominator", least=0)
    max_skipped_steps: int = flag(5, "stop after this many non-finite steps in a row", least=1)


@dataclass(kw_only=True)
class SpeedConfig:
    """precision and speed"""

    bf16: bool = flag(False, "bfloat16 with fp32 master weights (the default on a GPU that has it)")
    fp16: bool = flag(False, "float16 with dynamic loss scaling (the default on other GPUs)")
    fp32: bool = flag(False, "float32 throughout (the default on a CPU)")
    initial_loss_scale: float = flag(65536.0, "the loss scale that fp16 starts with", least=1)
    loss_scale_window: int = flag(1000, "steps without overflow before the loss scale doubles", least=1)
    compile: bool | None = flag(None, "fuse operations with torch.compile (the default on a GPU)", off="--no-compile")
    recompute_activations: bool = flag(False, "keep only each layer's input, and run the layer again in backward")
    use_apex: bool = flag(False, "take FusedAdam and FusedLayerNorm from NVIDIA's apex")
    profile: bool = flag(False, "time each part of a step, and write a profiler trace of three steps")
    num_workers: int = flag(None, "threads that build batches ahead (default: 2 on a GPU, 0 on a CPU)", least=0)


@dataclass(kw_only=True)
class TokenizerConfig:
    """tokenizer (a preprocessed dataset brings its own)"""

    tokenizer_type: str | None = flag(
        None, "how input becomes ids (default: by the input and these flags)", choices=TOKENIZER_TYPES, hidden=["msa"]
    )
    vocab_file: str | None = flag(None, "WordPiece's vocab.txt, or GPT-2's vocab.json", hidden=["msa"])
    merge_file: str | None = flag(None, "GPT-2's merges.txt", without=["msa"])
    tokenizer_model: str | None = flag(None, "a SentencePiece file, or a Hugging Face name or folder", without=["msa"])
    vocab_size: int | None = flag(
        None, "pieces for SentencePiece to learn (default: 8000), or NullTokenizer's ids", least=1, without=["msa"]
    )
    tokenizer_from: str | None = flag(None, "take the tokenizer of this dataset or run", without=["msa"])


@dataclass(kw_only=True)
class InputConfig:
    """reading raw files"""

    encoding: str | None = flag(None, "of text files (default: detected)", without=["msa"])
    skip_bad: bool = flag(False, "list, count and leave out bad records, in place of stopping")
    include: list[str] | None = flag(None, "in folders and archives, take only files that match one of these globs")
    exclude: str | None = flag(None, "a file of names, one a line, of items to leave out", without=["classifier"])
    json_keys: list[str] | None = flag(None, "the keys or columns that hold the text (default: text)", models=_TEXT)
    text_unit: str = flag(
        "paragraph", "what a document is in plain text", choices=("paragraph", "line", "file"), models=_TEXT
    )
    split_sentences: bool = flag(False, "store each sentence as an item, for BERT's sentence tasks", models=_TEXT)
    append_eod: bool = flag(False, "end each document with the end-of-document token", models=_TEXT)
    max_rows: int | None = flag(None, "store at most this many rows", least=1, models=["msa", "preprocess"])
    min_coverage: float = flag(
        0.0, "drop rows that cover less than this share of the query", least=0, most=1, models=["msa", "preprocess"]
    )
    max_identity: float = flag(
        1.0, "drop rows more identical than this to one kept", least=0, most=1, models=["msa", "preprocess"]
    )
    replies: str | None = None  # `megalite preprocess --replies`


@dataclass(kw_only=True)
class DataConfig:
    """data"""

    data_path: list[str] | None = flag(None, "raw files and folders; to pretrain, also datasets, or a blend")
    split: str = flag("969,30,1", "shares of --data-path for training, validation and test")
    train_data_path: list[str] | None = flag(None, "the training set, in place of --data-path and --split")
    valid_data_path: list[str] | None = flag(None, "the validation set")
    test_data_path: list[str] | None = flag(None, "the test set")
    data_cache_path: str | None = flag(
        None, "where raw files are indexed (default: ~/.cache/megalite)", models=_PRETRAINING
    )
    data_impl: str = flag("mmap", "datasets are always memory-mapped", choices=("mmap", "infer"), models=_PRETRAINING)
    mmap_warmup: bool = flag(
        False, "read the dataset through once at the start, to fill the page cache", models=_PRETRAINING
    )
    mask_prob: float = flag(
        0.15, "share of the positions that are masked and scored", least=0, most=1, models=["msa", "bert"]
    )
    mock_data: bool = flag(False, "train on generated data (the default with no path)")


@dataclass(kw_only=True)
class OutputConfig:
    """checkpoints, evaluation and logs"""

    save: str | None = flag(None, "the run's folder; the same command resumes from it")
    load: str | None = flag(None, "start from another run's folder, or from one checkpoint in it")
    finetune: bool = flag(False, "take only the weights from --load")
    skip_train: bool = flag(False, "only evaluate")
    save_interval: int = flag(1000, "steps between checkpoints", least=1)
    keep_checkpoints: int | None = flag(None, "keep the newest N and the best by validation, not all", least=1)
    eval_interval: int = flag(1000, "steps between validation passes", least=1)
    eval_iters: int | None = flag(None, "global batches to evaluate; 0 for none (default: each item once)", least=0)
    log_interval: int = flag(10, "steps between lines of metrics, which are means over those steps", least=1)
    tensorboard_dir: str | None = flag(None, "where TensorBoard's files go (default: tensorboard in --save)")


@dataclass(kw_only=True)
class MSAConfig:
    """alignments"""

    max_tokens: int = flag(2048, "most tokens in a sample, counting each row's [CLS]", least=2, models=["msa"])
    max_aligns: int = flag(1024, "most rows in a sample", least=1, models=["msa"])
    max_length: int = flag(64, "most columns in a sample, counting [CLS]", least=2, models=["msa"])
    max_row_embeddings: int = flag(None, "size of the row table (default: 1024, or what fits)", least=1, models=["msa"])
    msa_shuffle: bool = flag(False, "take a random subset of the rows, not the first ones", models=["msa"])
    fake_input: bool = flag(False, "shift positions by 2, as fair-esm does; the data stay real", models=["msa"])
    attention_save: bool = flag(False, "train nothing, and collect each alignment's row attention", models=["msa"])
    eval_max_length: int = flag(
        None, "--attention-save skips wider alignments (default: the position table's size)", least=2, models=["msa"]
    )
    valid_structures: str | None = flag(
        None, "a folder of structures or contact maps: validation then reports contact precision", models=["msa"]
    )


_ENCODERS = ["bert", "classifier"]


@dataclass(kw_only=True)
class BertConfig:
    """BERT"""

    bert_norm: str = flag(
        "post", "LayerNorm after each block, as in BERT, or before", choices=("post", "pre"), models=_ENCODERS
    )
    position_embedding_type: str = flag(
        "learned_absolute", "a table, or rotary positions", choices=("learned_absolute", "rope"), models=_ENCODERS
    )
    token_dropout: bool = flag(False, "zero [MASK]'s embedding and rescale the rest, as ESM-2 does", models=_ENCODERS)
    num_tokentypes: int = flag(
        None, "size of the segment table (default: what the data need)", least=0, models=_ENCODERS
    )
    sentence_task: str | None = flag(
        None,
        "next sentence, sentence order or a record's label (default: nsp or label, where the data allow)",
        choices=("nsp", "sop", "label"),
        models=["bert"],
    )
    bert_no_binary_head: bool = flag(False, "no second task: masked tokens alone", models=["bert"])
    short_seq_prob: float = flag(
        0.1, "share of sentence pairs cut to a random length", least=0, most=1, models=["bert"]
    )
    whole_word_masking: bool = flag(False, "mask all the pieces of a word together", models=["bert"])
    rotary_frequencies: list[float] | None = None  # an imported model's own: ESM-2's went through fp16


@dataclass(kw_only=True)
class AFTConfig:
    """Attention Free Transformer"""

    aft_variant: str = flag("local", "which position biases", choices=("simple", "local", "full"), models=["aft"])
    aft_window: int = flag(32, "AFT-local learns biases for this many positions back", least=1, models=["aft"])
    aft_bias_rank: int = flag(64, "the biases are u v^T, with this inner size", least=1, models=["aft"])
    frequency_penalty: float = flag(
        0.0, "how much less the commonest token's loss counts", least=0, below=1, models=["aft"]
    )
    score_reply_only: bool = flag(False, "take no loss on a pair's prompt", models=["aft"])
    sample_interval: int | None = flag(
        None, "steps between sample replies to a held-out prompt", least=1, models=["aft"]
    )
    dialogue: bool = False  # the model trains on pairs, so a prompt ends with [SOS]


@dataclass(kw_only=True)
class ClassifierConfig:
    """classifier"""

    pretrained: str | None = flag(None, "a BERT run, or a Hugging Face name or folder", models=["classifier"])
    frozen_layers: int | None = flag(None, "freeze the embeddings and this many layers", least=0, models=["classifier"])
    pooling: str = flag("cls", "what the head reads", choices=("cls", "mean"), models=["classifier"])
    text_column: str | None = flag(None, "a name, or a number from 1 (default: detected)", models=["classifier"])
    label_column: str | None = flag(None, "a name, or a number from 1 (default: detected)", models=["classifier"])
    keep_ends: bool = flag(False, "cut an over-long sequence in the middle, not at the end", models=["classifier"])
    class_weights: bool = flag(False, "weight the loss so that each class counts alike", models=["classifier"])
    select_by: str = flag(
        "mcc",
        "the validation figure that picks the model",
        choices=("loss", "accuracy", "f1", "mcc", "auroc", "auprc"),
        models=["classifier"],
    )
    labels: list[str] | None = None  # the classes, from the training set or the checkpoint
