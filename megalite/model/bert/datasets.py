"""BERT's training, validation and test sets, and the second task that they allow."""

from collections.abc import Sequence
from functools import partial

from megalite.config import Config, Settings, get_args
from megalite.data.generated import generate_text
from megalite.data.indexed import Corpus
from megalite.data.scripts import provide, provide_for_megatron
from megalite.data.sources import open_shares
from megalite.data.splits import Provided, Splits, make_splits
from megalite.data.tokenizing import choose_tokenizer
from megalite.formats.readers import MOST_SEGMENTS
from megalite.messages import UserError, notice
from megalite.model.bert.framing import count_segments
from megalite.model.bert.samples import BertSamples
from megalite.model.bert.settings import BertTaskSettings, EncoderSettings


def make_datasets(settings: Settings) -> Provided:
    if not settings[BertTaskSettings].bert_no_binary_head:
        settings = settings.replace(split_sentences=True)  # for raw files
    tokenizer = choose_tokenizer(settings)
    shares = open_shares(settings, tokenizer, lambda: generate_text(tokenizer))
    corpora = [share.corpus for split in shares.values() for share in split]
    task = _choose_second_task(corpora[0], settings)
    for corpus in corpora:
        _check_content(corpus, task)

    segments = 2 if task else 0
    if any(corpus.content == "records" for corpus in corpora):
        segments = MOST_SEGMENTS + 1
    decided = {
        "tokenizer": tokenizer,
        "sentence_task": task,
        "bert_no_binary_head": not task,
        "num_tokentypes": count_segments(settings[EncoderSettings], segments),
    }
    settings = settings.replace(**decided)
    return Provided(
        make_splits(shares, partial(BertSamples, settings=settings, tokenizer=tokenizer), settings), decided
    )


def _choose_second_task(first: Corpus, settings: Settings) -> str | None:
    """The first dataset decides, where no flag or checkpoint has."""
    tasks = settings[BertTaskSettings]
    if tasks.sentence_task or tasks.bert_no_binary_head:
        return tasks.sentence_task
    if first.content == "sentences" and settings[EncoderSettings].num_tokentypes != 0:
        return "nsp"
    if first.content == "records" and first.lengths[2::3].any():
        return "label"
    notice("training on masked tokens alone: a second task needs --split-sentences, or records with labels.")
    return None


def _check_content(corpus: Corpus, task: str | None) -> None:
    if corpus.content in ("alignments", "pairs"):
        raise UserError(
            f"{corpus.label} holds {corpus.content}. BERT takes text, records, or FASTA with the type Protein."
        )
    if task and corpus.content != ("records" if task == "label" else "sentences"):
        needs = "records with a label" if task == "label" else "documents of two sentences or more (--split-sentences)"
        raise UserError(
            f"--sentence-task {task} needs {needs}, and {corpus.label} has none. Use --bert-no-binary-head."
        )


def build_datasets(config: Config, sizes: Sequence[int], packed: bool = True) -> Splits:
    """The training, validation and test sets that `config` describes; None for one that has no data."""
    return provide(make_datasets, config, sizes, packed)


def _build_for_megatron(
    usual_task: str | None,
    data_prefix: Sequence[str] | str | None,
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    max_seq_length: int | None = None,
    masked_lm_prob: float = 0.15,
    short_seq_prob: float = 0.1,
    seed: int = 1234,
    skip_warmup: bool = True,
    binary_head: bool | None = None,
    *,
    seq_length: int | None = None,
) -> Splits:
    """Megatron's builder, with padded batches. `data_impl` has no effect here."""
    args = get_args()
    if binary_head is None and usual_task:
        binary_head = args.bert_binary_head
    second_task: dict[str, object] = {}
    if binary_head is not None:
        second_task["bert_no_binary_head"] = not binary_head
        second_task["sentence_task"] = (args.sentence_task or usual_task or "nsp") if binary_head else None
    return provide_for_megatron(
        make_datasets,
        data_prefix,
        splits_string,
        train_valid_test_num_samples,
        skip_warmup,
        model_type="bert",
        seed=seed,
        mask_prob=masked_lm_prob,
        short_seq_prob=short_seq_prob,
        seq_length=max_seq_length or seq_length or args.seq_length,
        **second_task,
    )


build_train_valid_test_datasets = partial(_build_for_megatron, None)  # the data decide the second task
build_sentence_order_datasets = partial(_build_for_megatron, "sop")  # as Megatron-LM's own does
