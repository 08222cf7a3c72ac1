"""The whole configuration of a run: the defaults that depend on other settings, and the checks across settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megalite.config import schema
from megalite.config.flags import check_bounds, flag_name
from megalite.messages import UserError, notice


@dataclass(kw_only=True)
class Config(
    schema.DataConfig,
    schema.MSAConfig,
    schema.AFTConfig,
    schema.ClassifierConfig,
    schema.BertConfig,
    schema.ModelConfig,
    schema.LengthConfig,
    schema.OptimizerConfig,
    schema.OutputConfig,
    schema.LayoutConfig,
    schema.SpeedConfig,
    schema.TokenizerConfig,
    schema.InputConfig,
):
    """Each flag as an attribute. `Config(num_layers=2)` builds one with no command line."""

    given: frozenset[str] = frozenset()  # the settings that the user chose, by a flag or by naming a preset
    model_type: str | None = None  # which of our scripts this is; None for a user's own
    world_size: int = 1  # 0 for a plan, which has not chosen yet
    iteration: int = 0
    padded_vocab_size: int | None = None  # rows of the token table: the tokenizer's, unless an imported model has more
    tokenizer: Any = field(default=None, repr=False)  # set by the first get_tokenizer()
    saved_tokenizer: dict[str, Any] | None = field(default=None, repr=False)  # that of the checkpoint being loaded

    def __post_init__(self) -> None:
        check_bounds(self)
        self._check_layout()
        self._check_paths()
        self._derived: set[str] = set()
        self._derive()
        if self.attention_save:  # an evaluation of every item, one at a time
            if self.num_layers_per_virtual_pipeline_stage:
                notice("--attention-save runs the plain pipeline: --num-layers-per-virtual-pipeline-stage is not read.")
            self.skip_train, self.eval_iters, self.micro_batch_size = True, None, 1
            self.num_layers_per_virtual_pipeline_stage = None

    @property
    def replica_size(self) -> int:
        """The ranks that work on one sample."""
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size * self.context_parallel_size

    @property
    def data_parallel_size(self) -> int:
        return max(1, self.world_size // self.replica_size)

    @property
    def layout(self) -> dict[str, int]:
        sizes = {"tensor": self.tensor_model_parallel_size, "pipeline": self.pipeline_model_parallel_size}
        sizes |= {"context": self.context_parallel_size} if self.context_parallel_size > 1 else {}
        return sizes | {"data": self.data_parallel_size, "micro-batch": self.micro_batch_size}

    def count_chunks(self) -> int:
        """How many parts of the model each pipeline rank holds."""
        each, stages = self.num_layers_per_virtual_pipeline_stage, self.pipeline_model_parallel_size
        if each is None:
            return 1
        flag = f"--num-layers-per-virtual-pipeline-stage {each}"
        if stages == 1 or self.num_layers % (each * stages):
            raise UserError(
                f"{flag} needs two stages or more, and --num-layers ({self.num_layers}) a multiple of {each} x "
                f"--pipeline-model-parallel-size ({stages}). Change one of them."
            )
        micro_batches = -(-self.global_batch_size // self.data_parallel_size // self.micro_batch_size)
        if micro_batches % stages and self.num_layers > each * stages and self.trains:
            raise UserError(
                f"{flag} needs a step's micro-batches ({micro_batches} for each replica) to be a multiple of the "
                f"{stages} stages. Change --global-batch-size or --micro-batch-size."
            )
        return self.num_layers // (each * stages)

    @property
    def trains(self) -> bool:
        return not self.skip_train

    def adopt(self, saved: Mapping[str, Any]) -> None:
        """Take a checkpoint's settings wherever the user gave none."""
        for name, value in saved.items():
            if name not in self.given:
                setattr(self, name, value)
                self._derived.discard(name)
        self._derive()

    def set_length(self, train_iters: int) -> None:
        """Fix the number of steps, which `--epochs` leaves open until the data are known."""
        self.train_iters = train_iters
        self._derive()

    def _derive(self) -> None:
        def default(name: str, value: object) -> None:
            if getattr(self, name) is None or name in self._derived:
                setattr(self, name, value)
                self._derived.add(name)

        default("ffn_hidden_size", 4 * self.hidden_size)
        default("init_method_std", (3 * self.hidden_size) ** -0.5)
        fitting = max(self.seq_length, *{"aft": [0], "bert": [512]}.get(self.model_type or "", [1024, self.max_length]))
        default("max_position_embeddings", fitting)
        default("max_row_embeddings", max(1024, self.max_aligns))
        default("eval_max_length", self.max_position_embeddings)
        default("global_batch_size", self.micro_batch_size * self.data_parallel_size)
        default("lr_warmup_iters", int(self.train_iters * self.lr_warmup_fraction + 1e-9))
        default("lr_decay_iters", self.train_iters)
        if self.global_batch_size % self.data_parallel_size:
            origin = "" if "global_batch_size" in self.given else " (the checkpoint's)"
            larger = -(-self.global_batch_size // self.data_parallel_size) * self.data_parallel_size
            raise UserError(
                f"--global-batch-size {self.global_batch_size}{origin} is not divisible by the data-parallel size "
                f"{self.data_parallel_size}. Use a multiple of it, such as {larger}, or another number of processes."
            )
        if self.seq_length > self.max_position_embeddings and "seq_length" in self.given:
            raise UserError(
                f"--seq-length {self.seq_length} exceeds the model's table, --max-position-embeddings "
                f"{self.max_position_embeddings}. Lower it."
            )
        self.seq_length = min(self.seq_length, self.max_position_embeddings)
        if self.min_lr > self.lr:
            raise UserError(f"--min-lr {self.min_lr} is above --lr {self.lr}. Lower it.")

    def _check_layout(self) -> None:
        if self.world_size % self.replica_size:
            names = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
            sizes = " x ".join(f"{flag_name(name)} {getattr(self, name)}" for name in names if getattr(self, name) > 1)
            raise UserError(
                f"{sizes} needs a multiple of {self.replica_size} processes, but this job has {self.world_size}. Start "
                f"it with torchrun --nproc_per_node={self.replica_size}."
            )

    def _check_paths(self) -> None:
        separate = [name for name in ("train_data_path", "valid_data_path", "test_data_path") if getattr(self, name)]
        clashes = [("mock_data", name) for name in ["data_path", *separate]] + [("data_path", "train_data_path")]
        clashes += [("bf16", "fp16"), ("bf16", "fp32"), ("fp16", "fp32")]
        clashes += [("bert_no_binary_head", "sentence_task"), ("pretrained", "load")]
        clashes += [("split", name) for name in separate if "split" in self.given]
        clashes += [("epochs", "train_iters")] if {"epochs", "train_iters"} <= self.given else []
        for one, other in clashes:
            if getattr(self, one) and getattr(self, other):
                raise UserError(f"{flag_name(one)} and {flag_name(other)} exclude each other. Drop one of them.")
        if self.finetune and not self.load:
            raise UserError("--finetune takes its weights from --load, which is missing. Add --load FOLDER.")
