"""`megalite preprocess` on corpora as they are laid out, and files as people save them."""

import gzip
import io
import json
import tarfile

import pytest

from megalite.data.indexed import find_prefix, open_corpus
from megalite.formats.text import split_sentences
from megalite.tokenizer import restore_tokenizer


@pytest.fixture
def index(megalite, tmp_path):
    """Preprocesses, and gives each document's name and its items as text."""

    def run(*flags, prefix="set"):
        run.output = megalite("preprocess", "--output-prefix", tmp_path / prefix, "--input", *flags)
        corpus = open_corpus(find_prefix(str(tmp_path / prefix)))
        run.tokenizer = tokenizer = restore_tokenizer(corpus.description["tokenizer"])
        items = [range(*corpus.bounds[number : number + 2]) for number in range(corpus.num_documents)]
        show = (lambda item: item.tolist()) if corpus.content == "records" else tokenizer.detokenize
        return {corpus.name(number): [show(corpus[item]) for item in own] for number, own in enumerate(items)}

    return run


def files_of(prefix):
    return [path.read_bytes() for path in sorted(prefix.parent.glob(f"{prefix.name}_text*"))]


CHAINS = {
    f"{chain}/a3m/{kind}_hits.a3m": f">q\nMK{letter}\n"
    for chain, letter in (("1abc_A", "V"), ("2xyz_B", "W"))
    for kind in ("bfd", "uniref90")
}
CHAINS["1abc_A/hhr/pdb70_hits.hhr"] = "Query  q\nNo 1\n>1abc_A Something\nProbab=100\n"


@pytest.mark.parametrize("archived", [False, True])
def test_openproteinset_s_layout_with_include_and_exclude(index, archived, tmp_path):
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        for name, text in CHAINS.items():
            (path := tmp_path / "all" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            (member := tarfile.TarInfo(f"../{name}")).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    source = tmp_path / ("all.tar.gz" if archived else "all")
    assert len(index(source)) == 4 and "other kinds left out: 1" in index.output and not (tmp_path / "1abc_A").exists()
    (tmp_path / "test.txt").write_text("1ABC_A\n9zzz\n")
    assert index(source, "--include", "uniref90_*", "--exclude", tmp_path / "test.txt") == {
        "2xyz_B/a3m/uniref90_hits": ["MKW|"]
    }
    assert "matched nothing: 1" in index.output


def test_inputs_of_one_name_get_names_of_their_own(index, tmp_path):
    for name in ("a/x.a3m", "b/x.a3m", "b/x.afa"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(">q\nMKV\n")
    assert list(index(tmp_path / "a", tmp_path / "b")) == ["a/x", "b/x.a3m", "b/x.afa"]


def test_the_bytes_are_the_same_for_any_workers_and_for_merged_shards(index, alignments, texts, megalite, tmp_path):
    index(alignments, "--workers", 1, prefix="one"), index(alignments, "--workers", 5, prefix="five")
    for part in range(3):
        index(alignments, "--shard", f"{part}/3", prefix=f"parts/{9 - part}")
    megalite("merge", "--input", tmp_path / "parts", "--output-prefix", tmp_path / "merged")
    assert files_of(tmp_path / "one") == files_of(tmp_path / "five") == files_of(tmp_path / "merged")
    megalite(
        "merge",
        "--input",
        tmp_path / "parts/9",
        "--output-prefix",
        tmp_path / "x",
        fails=["shard 1, 2 of 3 is missing"],
    )
    for workers in (1, 3):
        index(
            texts / "documents.txt",
            "--split-sentences",
            "--vocab-size",
            50,
            "--workers",
            workers,
            prefix=f"text{workers}",
        )
    assert files_of(tmp_path / "text1") == files_of(tmp_path / "text3")


def test_a_bad_record_stops_the_job_or_is_listed_and_counted(index, megalite, tmp_path):
    (path := tmp_path / "in put \u00e9.jsonl").write_text(
        '{"text": "a"}\n{"text": SECRET\n\n{"body": "b"}\n{"text": "c"}'
    )
    flags = path, "--tokenizer-type", "Character"
    assert "SECRET" not in megalite(
        "preprocess", "--output-prefix", tmp_path / "x", "--input", *flags, fails=[f"{path}, line 2"]
    )
    assert not list(tmp_path.glob("x*")) and list(index(*flags, "--skip-bad").values()) == [["a"], ["c"]]
    assert "line 4: there is no text" in index.output and "bad records or files left out: 2" in index.output


PAIRS = [['Caf\u00e9\u2026 "yes", or no; NA', "NA"], ["second", "r\u00e9ply"]]
SPELLINGS = {
    "plain.csv": ('prompt,reply\n"Caf\u00e9\u2026 ""yes"", or no; NA",NA\nsecond,r\u00e9ply\n', "utf-8"),
    "excel.csv": (
        'My pairs;\r\n;\r\nReply;PROMPT\r\nNA;"Caf\u00e9\u2026 ""yes"", or no; NA"\r\n\r\nr\u00e9ply;second',
        "cp1252",
    ),
    "unicode.txt": ('prompt\treply\r\nCaf\u00e9\u2026 "yes", or no; NA\tNA\r\nsecond\tr\u00e9ply\r\n', "utf-16"),
    "lines.jsonl": (
        "\n\n".join(json.dumps({"Prompt": a, "reply": b}, ensure_ascii=False) for a, b in PAIRS),
        "utf-8-sig",
    ),
    "array.json": (json.dumps([{"prompt": a, "reply": b} for a, b in PAIRS], indent=1), "utf-16-be"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_of_a_table_gives_the_same_pairs(index, name, tmp_path):
    (tmp_path / name).write_bytes(SPELLINGS[name][0].encode(SPELLINGS[name][1]))
    assert list(index(tmp_path / name, "--tokenizer-type", "Character").values()) == PAIRS
    assert ("Windows-1252" in index.output) == (name == "excel.csv")


def test_parallel_files_stay_in_step(index, megalite, tmp_path):
    (tmp_path / "a").write_text("one\u0085still\u2028one\rline\n\nthree\n"), (tmp_path / "b").write_text("1\n2\n3")
    flags = tmp_path / "a", "--replies", tmp_path / "b", "--tokenizer-type", "Character"
    assert list(index(*flags).values()) == [["one\u0085still\u2028one\rline", "1"], ["three", "3"]]
    assert "empty pairs dropped: 1" in index.output
    (tmp_path / "b").write_text("1\n2\n")
    megalite("preprocess", "--output-prefix", tmp_path / "x", "--input", *flags, fails=["has a line 3", "shifted"])


def test_records_keep_their_codes_segments_and_label(index, tmp_path):
    lines = [{"visits": [["E11.9", "[MASK]"], [], ["a b"]], "label": 1}, {"visits": [["E11.9"]] * 1001}]
    (tmp_path / "visits.jsonl").write_text("\n".join(map(json.dumps, lines)))
    first, second = index(tmp_path / "visits.jsonl").values()
    assert [index.tokenizer.tokens[i] for i in first[0]] == ["E11.9", "[MASK]", "a b"] and first[1:] == [[0, 0, 1], [1]]
    assert (
        index.tokenizer.mask not in first[0]
        and second[1:] == [list(range(1000)), []]
        and "1000 visits: 1" in index.output
    )
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [0, 1, 4], "segment_ids": [1, 1, 1000], "label": 0}')
    assert list(index(tmp_path / "ids.jsonl", "--vocab-size", 5).values()) == [[[0, 1, 4], [1, 1, 1000], [0]]]
    assert min(index.tokenizer.special.values()) == 5


def test_fasta_gives_an_item_a_sequence(index, tmp_path):
    (tmp_path / "p.fasta").write_text(">sp|P1 one\nmkv\nLW*\n>empty\n>two\nAJ\n")
    assert index(tmp_path / "p.fasta", "--tokenizer-type", "Protein") == {"sp|P1": ["MKVLW"], "two": ["AX"]}


def test_sentences_split_in_any_script_but_not_after_an_abbreviation():
    parts = [
        "Mr. J. Smith paid 3.50 (e.g. in cash).",
        '"Why?" she asked.',
        "So did I.",
        "\u00c9tait-ce vrai\u00a0?",
        "\u0414\u0430!",
        "\u662f\u3002",
        "\u597d\u3002",
    ]
    assert split_sentences(" ".join(parts[:-1]).replace("paid ", "paid\n") + parts[-1]) == [
        " ".join(part.split()) for part in parts
    ]


@pytest.mark.parametrize(
    ("name", "kind", "files"),
    [
        ("google-bert/bert-base-uncased", "BertWordPieceLowerCase", {"--vocab-file": "vocab.txt"}),
        ("google-bert/bert-base-cased", "BertWordPieceCase", {"--vocab-file": "vocab.txt"}),
        ("openai-community/gpt2", "GPT2BPETokenizer", {"--vocab-file": "vocab.json", "--merge-file": "merges.txt"}),
        ("openai-community/gpt2", "HuggingFaceTokenizer", {"--tokenizer-model": ""}),
    ],
)
def test_published_tokenizers_give_transformers_ids(index, hub, name, kind, files, tmp_path):
    folder, text = hub(name, weights=False), "Na\u00efve  caf\u00e9s don't\tcost $3.50 in \u6771\u4eac!"
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": text}))
    index(
        tmp_path / "text.jsonl",
        "--append-eod",
        "--tokenizer-type",
        kind,
        *(word for flag, file in files.items() for word in (flag, f"{folder}/{file}")),
    )
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    expected = [*theirs(text, add_special_tokens=False)["input_ids"], theirs.eos_token_id or theirs.sep_token_id]
    assert open_corpus(find_prefix(str(tmp_path / "set")))[0].tolist() == expected
    assert index.tokenizer.mask not in index.tokenizer.tokenize("[MASK]")


def test_the_real_novels_and_the_cornell_files_come_through_whole(index, real_data):
    for path in sorted((real_data / "text/novels").iterdir()):
        data = gzip.decompress(path.read_bytes())
        text = data.decode("utf-8-sig" if data == data.decode(errors="ignore").encode() else "cp1252").replace(
            "\r\n", "\n"
        )
        assert (
            "".join(item for (item,) in index(path, "--tokenizer-type", "Character").values()).strip() == text.strip()
        )
    files = [
        real_data / f"text/cornell/{name}.txt.gz"
        for name in ("prompts", "replies", "movie_lines", "movie_conversations")
    ]
    sides = (gzip.decompress(path.read_bytes()).decode("cp1252").replace("\r", "").split("\n") for path in files[:2])
    pairs = index(files[0], "--replies", files[1], "--tokenizer-type", "Character")
    assert list(pairs.values()) == [list(pair) for pair in zip(*sides, strict=True) if all(pair)]
    assert index(*files[2:], "--tokenizer-type", "Character")["L194-L195"][0].startswith("Can we make this quick?")
