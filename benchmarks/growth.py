"""Each job's time and memory at a usual size and at ten times that: `python -m benchmarks.growth`."""

import contextlib
import io
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np

from megalite.cli import main as megalite
from megalite.data.generated import generated_text
from megalite.formats.proteins import AMINO_ACID_LETTERS

_LETTERS = np.frombuffer(AMINO_ACID_LETTERS.encode(), np.uint8)
_TINY = "--num-layers 1 --hidden-size 16 --train-iters 1 --eval-iters 1 --micro-batch-size 8"


def make_rows(rows: int, columns: int, divergence: float) -> list[str]:
    """Each row is an earlier one with up to `divergence` of it changed, so there are near twins at every level."""
    generator = np.random.default_rng(0)
    letters = generator.choice(_LETTERS, (rows, columns))
    for row in range(1, rows):
        is_kept = generator.random(columns) > divergence * generator.random()
        letters[row, is_kept] = letters[generator.integers(row), is_kept]
    return [row.tobytes().decode() for row in letters]


def write_fasta(path: Path, rows: list[str]) -> Path:
    path.write_text("".join(f">same\n{row}\n" for row in rows))
    return path


def preprocess_text(folder: Path, size: int) -> str:
    text = "\n\n".join(" ".join(document) for document in generated_text()) + "\n\n"
    (folder / "text.txt").write_text(text * (size * 2**20 // len(text)))
    return f"preprocess --input {folder}/text.txt --tokenizer-type Codes --output-prefix {folder}/text"


def thin(folder: Path, size: int) -> str:
    path = write_fasta(folder / "deep.a3m", make_rows(size, 300, 0.4))
    return f"preprocess --input {path} --max-identity 0.9 --output-prefix {folder}/deep"


def read_table(folder: Path, size: int) -> str:
    rows = (f"{row},class{number % (size // 20)}\n" for number, row in enumerate(make_rows(size, 100, 1.0)))
    (folder / "table.csv").write_text("sequence,label\n" + "".join(rows))
    return f"finetune_classifier {_TINY} --data-path {folder}/table.csv"


def embed(folder: Path, size: int) -> str:
    path = write_fasta(folder / "proteins.fasta", make_rows(size, 100, 1.0))
    return f"embed {folder}/bert {path} --output {folder}/embeddings.npz"


def predict_contacts(folder: Path, size: int) -> str:
    path = write_fasta(folder / "wide.a3m", make_rows(16, size, 0.4))
    return f"contacts {folder}/msa {path} --max-columns 500 --output {folder}/contacts"


JOBS: list[tuple[str, Callable[[Path, int], str], int]] = [
    ("text preprocessing, MiB", preprocess_text, 4),
    ("--max-identity 0.9, rows of 300", thin, 20_000),
    ("a classifier's table, rows (20 a class)", read_table, 20_000),
    ("embed, proteins of one name", embed, 1000),
    ("contacts, columns", predict_contacts, 500),
]


def _run(command: str) -> tuple[float, float]:
    name, *flags = command.split()
    is_script = "_" in name
    module = import_module(name if is_script else f"megalite.cli.{name}")
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        if is_script:
            module.main(flags)
        else:
            megalite([name, *flags])
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def measure(command: str) -> tuple[float, float]:
    """Seconds after the imports, and the peak MiB, of a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_run, command).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        proteins = write_fasta(folder / "some.fasta", make_rows(50, 100, 1.0))
        measure(f"pretrain_bert {_TINY} --data-path {proteins} --data-cache-path {folder} --save {folder}/bert")
        measure(f"pretrain_msa {_TINY} --save {folder}/msa")
        for name, prepare, usual in JOBS:
            cells = []
            for size in (usual, 10 * usual):
                seconds, peak = measure(prepare(folder, size))
                cells.append(f"{size:,}: {seconds:.1f} s, {peak:,.0f} MiB")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
