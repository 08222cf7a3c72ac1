"""Tables and labelled FASTA: what is taken for the header, the label, the split and a number."""

import json
import math
import random

import pytest

from megalite import UserError, get_tokenizer
from megalite.config import Config
from megalite.config.args import set_args
from megalite.config.command_line import parse_command_line
from megalite.config.groups import InputSettings
from megalite.data.classifier_dataset import build_datasets
from megalite.formats.columns import ColumnSettings
from megalite.formats.examples import ExampleReader
from megalite.formats.numbers import parse_column
from megalite.messages import forget_notices

_generator = random.Random(0)
PROTEINS = ["M" + "".join(_generator.choices("ACDEFGHIKLMNPQRSTVWY", k=23)) for _ in range(1001)]
SPLITS = ["train"] * 12 + ["valid"] * 4 + ["test"] * 4
ROWS = [(PROTEINS[i], "ab"[i % 2], split) for i, split in enumerate(SPLITS)]


def read(path, labelled=True, **columns):
    return list(ExampleReader(InputSettings(), ColumnSettings(**columns), labelled).read([str(path)]))


@pytest.fixture
def tune(tmp_path, capsys):
    """The classifier's datasets for a file's text, each as the numbers of its examples."""

    def run(text, *flags, name="data.csv"):
        forget_notices()
        (tmp_path / name).write_text(text)
        argv = ["--data-path", str(tmp_path / name), *flags]
        set_args(config := Config.of(parse_command_line(argv, None, {"model_type": "classifier"})))
        datasets = build_datasets(config)
        run.labels, run.output = config.labels, capsys.readouterr().out
        return [[one.name for one in dataset.examples] if dataset else [] for dataset in datasets]

    return run


def lines(header, rows):
    return header + "".join(f"{row}\n" for row in rows)


PUBLISHED = {
    "split.csv": lines("sequence,label,Split\n", (f"{a},{b},{c.title()}" for a, b, c in ROWS)),
    "flip.csv": lines(
        "sequence,target,set,validation\n",
        (f"{a},{b},{c.replace('valid', 'train')},{c == 'valid' or ''}" for a, b, c in ROWS),
    ),
    "split.jsonl": lines("", (json.dumps({"seq": a, "label": b, "split": c}) for a, b, c in ROWS)),
    "set.fasta": lines("", (f">{i} TARGET={b} SET={c}\n{a}" for i, (a, b, c) in enumerate(ROWS, 1))),
    "flip.fasta": lines(
        "",
        (
            f">{i} {b} SET={c.replace('valid', 'train')} VALIDATION={c == 'valid'}\n{a}"
            for i, (a, b, c) in enumerate(ROWS, 1)
        ),
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_split_is_followed(tune, name):
    numbers = list(map(str, range(1, 21)))
    assert tune(PUBLISHED[name], name=name) == [numbers[:12], numbers[12:16], numbers[16:]]
    assert tune.labels == ["a", "b"] and "12 train, 4 valid, 4 test" in tune.output


def test_the_flags_decide_over_a_published_split(tune):
    assert list(map(len, tune(PUBLISHED["split.csv"], "--split-column", "none"))) == [18, 2, 0]
    assert list(map(len, tune(PUBLISHED["split.csv"], "--split", "1,1"))) == [10, 10, 0] and "anew" in tune.output
    assert list(map(len, tune(PUBLISHED["split.csv"].replace("Split", "fold"), "--split-column", "fold"))) == [12, 4, 4]
    with pytest.raises(UserError, match=r"line 18: its split is 'Holdout'.*--split-column none"):
        tune(PUBLISHED["split.csv"].replace("Test", "Holdout"))


def test_a_last_word_test_in_a_fasta_header_marks_the_test_set(tune):
    text = lines("", (f">{i} Cell {b}{' test' * (c == 'test')}\n{a}" for i, (a, b, c) in enumerate(ROWS, 1)))
    assert tune(text, name="deeploc.fasta")[2] == ["17", "18", "19", "20"] and tune.labels == ["Cell a", "Cell b"]


def labelled(labels):
    return lines("sequence,label\n", (f"{protein},{label}" for protein, label in zip(PROTEINS, labels, strict=False)))


def test_measurements_are_no_classes_unless_the_user_says_so(tune):
    text = labelled(f"0.{number % 10}7" for number in range(40))
    tune(text)
    assert tune.labels == ["label"] and "the task is regression" in tune.output
    tune(text, "--task", "class")
    assert len(tune.labels) == 10


def test_labels_that_look_like_one_number_stay_apart(tune):
    tune(labelled(["250", "250.0", "250.00", "401.9"] * 6))
    assert tune.labels == ["250", "250.0", "250.00", "401.9"] and "look like one number" in tune.output
    tune(labelled(["0.0", "1.0"] * 6))
    assert tune.labels == ["0", "1"]


def test_a_first_row_of_data_is_no_header_and_a_total_is_no_example(tune):
    assert sum(map(len, tune(labelled(["target", "decoy"] * 10).removeprefix("sequence,label\n")))) == 20
    assert (
        sum(map(len, tune(labelled("ab" * 10) + "Total,20\n"))) == 20 and "line 22 is taken for a total" in tune.output
    )
    assert get_tokenizer().kind == "Protein"
    with pytest.raises(UserError, match="line 22: this is no protein"):
        tune(labelled("ab" * 10) + "checked on 3 May,a\n")


def test_appending_a_row_moves_at_most_two_held_out_rows(tune):
    before, after = (set(tune(labelled(("ab" * 501)[:size]))[1]) for size in (1000, 1001))
    assert len(before) == 100 and len(before ^ after) <= 2


def test_held_out_records_that_are_in_training_are_counted(tune):
    tune(PUBLISHED["split.csv"].replace(PROTEINS[19], PROTEINS[1]))
    assert "has 1 of the test set's 4 records, such as" in tune.output and "line 21" in tune.output


def test_workbooks_and_parquet_give_the_rows_of_the_csv(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["My proteins"], [], ["Sequence", "Label"], *([a, int(b == "b")] for a, b, _ in ROWS)]:
        book.active.append(row)
    book.create_sheet("notes").append(["made on Monday"])
    book.save(tmp_path / "table.xlsx")
    columns = {"sequence": [a for a, _, _ in ROWS], "label": [0, 1] * 10}
    pytest.importorskip("pyarrow.parquet").write_table(
        pytest.importorskip("pyarrow").table(columns), tmp_path / "t.parquet"
    )
    for name in ("table.xlsx", "t.parquet"):
        found = [(one.record.texts[0], one.label) for one in read(tmp_path / name)]
        assert found == [(a, str(int(b == "b"))) for a, b, _ in ROWS]


def test_labelled_tables_are_read_with_any_header_or_none(tmp_path):
    rows = [(f'text "{number}" is here', "10"[number % 2]) for number in range(8)]
    forms = {
        "bare.tsv": lines("", (f"{text}\t{label}" for text, label in rows)),
        "unknown.csv": lines("Mood;Review\n", (f"{label};{text}" for text, label in rows)),
        "known.jsonl": lines("", (json.dumps({"label": int(label), "Sentence": text}) for text, label in rows)),
        "pasted.csv": lines("```csv\nlabel,text\n", (f"{label},{text}" for text, label in rows)) + "```\n",
    }
    for name, text in forms.items():
        (tmp_path / name).write_text(text)
        assert [(one.record.texts[0], one.label) for one in read(tmp_path / name)] == rows
    assert len(read(tmp_path / "unknown.csv", header=False)) == 9
    assert len(read(tmp_path / "bare.tsv", header=True)) == 7


@pytest.mark.parametrize("first", ["Name, rank and number are all that he gave.", "Text me, please.", "One\ttab here."])
def test_plain_lines_are_no_table(first, tmp_path):
    texts = [first, "The film was dull.", "> The reply was worse."]
    (tmp_path / "lines.txt").write_text(lines("", texts))
    assert [one.record.texts[0] for one in read(tmp_path / "lines.txt", labelled=False)] == texts


def numbers(*cells, delimiter=",", chosen=None):
    return parse_column(cells, [f"line {n}" for n in range(len(cells))], delimiter, chosen).tolist()


def test_measurements_are_read_in_any_spelling_and_an_unclear_one_is_refused():
    spellings = ["-1200.5", "\u22121200,5", "-1.200,5", "-1,200.5", "-1\u00a0200,5", "(1200.5)", "1200.5-", "-1.2005e3"]
    assert {numbers(cell)[0] for cell in spellings} == {-1200.5} and math.isnan(numbers("n/a")[0])
    assert numbers("12,000", "0.5") == [12000, 0.5] and numbers("12,000", "0,5") == [12, 0.5]
    assert numbers("950", "12,000", chosen="point") == [950, 12000]
    with pytest.raises(UserError, match="line 1: 12,000 is 12000 with --decimal-mark point, and 12 with"):
        numbers("950", "12,000")
