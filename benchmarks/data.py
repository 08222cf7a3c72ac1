"""The data path's speed, on one core: `python -m benchmarks.data FOLDER_OF_A3M_FILES`."""

import gzip
import io
import itertools
import os
import string
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import psutil

from megalite.cli import main as megalite
from megalite.config import Config
from megalite.config.groups import ROW_CHOICES
from megalite.data.alignments import to_item
from megalite.data.indexed import Corpus, open_corpus
from megalite.data.samples import Order
from megalite.data.sources import Share
from megalite.files import atomic_file
from megalite.formats.alignments import find_alignments
from megalite.model.aft.samples import Windows
from megalite.model.msa.samples import MSASamples
from megalite.tokenizer.lists import NullTokenizer


def seconds(function: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


def beside_biopython(folder: Path, scratch: Path) -> str:
    from Bio import SeqIO

    insertions = str.maketrans("", "", string.ascii_lowercase + ".")

    def biopython() -> None:
        for path in folder.iterdir():
            [str(record.seq).translate(insertions) for record in SeqIO.parse(path, "fasta")]

    names = itertools.count()
    flags = ["preprocess", "--input", str(folder), "--workers", "1", "--output-prefix"]

    def preprocess(output: Path) -> None:
        with redirect_stdout(io.StringIO()):
            megalite([*flags, str(output / f"set{next(names)}")])

    preprocess(scratch)
    dataset = (scratch / "set0_text_document.bin").read_bytes()

    def only_write() -> None:
        with atomic_file(scratch / f"copy{next(names)}") as file:
            file.write(dataset)

    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as memory:
        jobs: dict[str, Callable[[], object]] = {
            "Biopython, reading and dropping insertions": biopython,
            "megalite, the same": lambda: sum(1 for _ in find_alignments([str(folder)])),
            f"all of preprocessing, into {Path(memory).parent}": lambda: preprocess(Path(memory)),
            "all of preprocessing, synced to the disk": lambda: preprocess(scratch),
            "only writing and syncing as many bytes": only_write,
        }
        times = np.median([[seconds(job, 1) for job in jobs.values()] for _ in range(9)], 0)  # in turn, as speed drifts
    size = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    rows = zip(jobs, times, strict=True)
    return "\n".join(f"{name}: {size / took:.0f} MB/s, {times[0] / took:.1f} times" for name, took in rows)


def scaling(folder: Path, scratch: Path) -> str:
    results = []
    for copies in (4, 40):
        corpus = scratch / f"corpus{copies}"
        corpus.mkdir()
        for number in range(copies):
            (corpus / str(number)).symlink_to(folder)
        program = "import sys, time, megalite.cli.preprocess; start = time.time(); megalite.cli.main(sys.argv[1:])\n"
        flags = ["preprocess", "--input", str(corpus), "--output-prefix", str(scratch / "set"), "--workers", "1"]
        job = psutil.Popen(
            [sys.executable, "-c", program + "print(time.time() - start)", *flags], stdout=subprocess.PIPE
        )
        peak = 0
        while job.poll() is None:  # its own memory, without the files that it maps
            memory = job.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
        took = float(job.stdout.read().split()[-1])
        results.append(f"{copies} copies in {took:.2f} s and {peak / 2**20:.0f} MiB")
    return "; ".join(results)


def huge(scratch: Path) -> str:
    """Five thousand million tokens in a sparse file, of which the last 100 count up."""
    items = 5000
    length = 10**6
    prefix = scratch / "huge"
    with prefix.with_suffix(".bin").open("wb") as file:
        file.seek(items * length - 100)
        file.write(bytes(range(100)))
    parts = np.full(items, length, "<i4"), np.arange(items) * length, np.arange(items + 1)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 1, items, items + 1)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(part.tobytes() for part in parts))
    tokenizer = NullTokenizer({"type": "NullTokenizer", "size": 100})
    settings = Config(seq_length=50).freeze()
    started = time.perf_counter()
    samples = Windows(Share(open_corpus(str(prefix)), range(items), None), Order(0, False), settings, tokenizer)
    took = time.perf_counter() - started
    assert samples.make_sample(samples.num_items - 1).tokens.tolist() == list(range(50, 100))
    return f"{items * length:,} tokens open in {took * 1000:.0f} ms, and the last sample is right"


def sample_builder(folder: Path) -> str:
    items = [[to_item(alignment.rows)] for alignment in find_alignments([str(folder)])]
    share = Share(Corpus.in_memory(folder.name, items), range(len(items)), None)

    def speed(row_choice: str) -> float:
        settings = Config(max_tokens=16384, max_length=256, row_choice=row_choice).freeze()
        samples = MSASamples(share, Order(0, shuffled=True), settings)
        tokens = sum(samples.make_sample(index).tokens.size for index in range(200))
        return tokens / seconds(lambda: [samples.pack([samples.make_sample(index)]) for index in range(200)])

    speeds = ", ".join(f"{choice} {speed(choice) / 1e6:.0f}M" for choice in ROW_CHOICES)
    return f"the sample builder, in MSA tokens a second, masked and packed: {speeds}"


def main() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "plain")
        folder.mkdir()
        for number, path in enumerate(sorted(Path(sys.argv[1]).rglob("*.a3m*"))):
            text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            (folder / f"{number}.a3m").write_bytes(text)
        print(beside_biopython(folder, Path(name)))
        print(scaling(folder, Path(name)))
        print(huge(Path(name)))
        print(sample_builder(folder))


if __name__ == "__main__":
    main()
