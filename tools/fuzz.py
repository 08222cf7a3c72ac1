"""Feed damaged files to the readers, with the C++ under AddressSanitizer: `python tools/fuzz.py --minutes 3`.

Anything but a result or a UserError is a finding, and so is an input that takes over 10 seconds. It needs g++.
"""

import argparse
import contextlib
import faulthandler
import gzip
import importlib.util
import io
import os
import random
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path

SEEDS = {
    "a.a3m": b"#9\t1\n>ss_pred\nCCH\n>q\nMKVLW-AC*\n>r\nMK.vVL-\nWWC\n\0>q\nMK\n",
    "b.sto": b"# STOCKHOLM 1.0\n#=GF x\nq MKV.L\nr MKVaL\n\nq WW\nr W-\n//\n# STOCKHOLM 1.0\nq MK\n//\n",
    "c.aln": b"CLUSTAL W\n\nq MKV 3\nr M-V 2\n  * *\n\nq LW\nr LW\n",
    "d.txt": b"MKVLWMKVLWMK\nMKVLW--VLWMK\n",
    "e.txt": b"One. Two caf\xe9s!\r\n\r\nThree? Four.\n",
    "f.jsonl": b'{"text": "A b. C d.", "id": 3}\n{"text": ["x", "y"]}\n',
    "g.jsonl": b'{"visits": [["E1", "I2"], ["x"]], "label": 1}\n{"visits": [[3]], "label": 0}\n',
    "h.csv": b'Title\nprompt;reply\n"a;""b";c\nd;e\n',
    "i.json": b'[{"prompt": "a", "reply": "b"},\n {"prompt": 1, "reply": null}]',
    "b.a3m": b"#3,2\t1,1\n>101/4-6\nMKV--\n>102\n---LW\n>r\nMkKVLW\n",
    "k.fasta": b">a TARGET=x SET=train\nMKV\n>b y test\nMK\n",
    "j.tsv": b'id\tsequence\tlabel\n1\tMKV\ta\n2\t"MK\tb\n',
}
BITS = [
    b"\n",
    b"\0",
    b"//\n",
    b">",
    b"#",
    b"*",
    b" ",
    b'"',
    b"\t",
    b",",
    b"[",
    b"{",
    b"\xff\xfe",
    b"\r",
    b"null",
    b"-1",
]


def sanitized(folder: Path, arguments: list[str]) -> int:
    """Build the helper with the sanitizers, and run this program again with it."""
    root = Path(__file__).parent.parent
    library = folder / "_helpers.so"
    includes = [sysconfig.get_path("include"), importlib.import_module("pybind11").get_include()]
    flags = ["-std=c++17", "-O1", "-g", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(
        ["g++", *flags, *(f"-I{one}" for one in includes), *root.glob("csrc/*.cpp"), "-o", library], check=True
    )
    first = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(first),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }
    return subprocess.call([sys.executable, __file__, *arguments, "--helper", library], env=environment)


def damaged(data: bytes, generator: random.Random) -> bytes:
    for _ in range(generator.randint(1, 4)):
        start = generator.randint(0, len(data))
        stop = min(len(data), start + generator.choice([0, 1, 1, 8]))
        part = data[generator.randint(0, len(data)) :][: generator.randint(0, 30)]
        data = (
            data[:start]
            + generator.choice([b"", generator.randbytes(stop - start), generator.choice(BITS), part])
            + data[stop:]
        )
    return data


def packed(name: str, data: bytes, generator: random.Random) -> bytes:
    if generator.random() < 0.9:
        return data
    buffer = io.BytesIO()
    member = tarfile.TarInfo(name)
    member.size = len(data)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(data))
    return damaged(generator.choice([gzip.compress(data), buffer.getvalue()[:1536]]), generator)


def fuzz(folder: Path, seconds: float, generator: random.Random) -> Counter[str]:
    from megalite.cli import preprocess
    from megalite.config.groups import InputSettings
    from megalite.data.indexed import find_prefix, open_corpus
    from megalite.formats.columns import ColumnSettings
    from megalite.formats.examples import ExampleReader
    from megalite.messages import UserError
    from megalite.native import native

    def try_one(name: str) -> None:
        path = folder / name
        path.write_bytes(packed(name, damaged(SEEDS[name], generator), generator))
        if name > "e" and generator.random() < 0.3:
            list(ExampleReader(InputSettings(), ColumnSettings(), labelled=generator.random() < 0.5).read([str(path)]))
            return
        flags = {"tokenizer_type": "Character"} if name > "e" else {"tokenizer_type": "MSA", "max_identity": 0.9}
        preprocess.run(argparse.Namespace(input=[str(path)], output_prefix=folder / "set", workers=1, **flags))
        prefix = find_prefix(str(folder / "set")) or ""
        Path(prefix + ".json").unlink()  # as a bare pair from Megatron, which has no fingerprint
        file = Path(prefix + generator.choice([".idx", ".idx", ".bin"]))
        file.write_bytes(damaged(file.read_bytes(), generator))
        corpus = open_corpus(prefix)
        key = generator.getrandbits(64)
        native.build_mapping(
            corpus.bounds.copy(), corpus.lengths.copy(), generator.randint(1, 9), generator.random() < 0.5
        )
        with contextlib.suppress(ValueError):  # the datasets report these
            tokens = native.pack_documents(corpus.tokens, generator.randrange(50), 20, 40)
            native.mask_tokens(tokens, [generator.randrange(3) for _ in range(30)], [5], key, generator.random(), 1)
            native.build_msa_sample(corpus[0], key, generator.randint(2, 9), 4, generator.randint(1, 30), True, 0.3)

    outcomes = Counter[str]()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        faulthandler.dump_traceback_later(10, exit=True)
        name = generator.choice(list(SEEDS))
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                try_one(name)
            outcomes["read"] += 1
        except UserError:
            outcomes["refused"] += 1
        except Exception:
            print(f"a finding, from {name}: {(folder / name).read_bytes()!r:.600}", file=sys.stderr)
            raise
    faulthandler.cancel_dump_traceback_later()
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--helper", help="use this build of the helper, or `installed`, in place of making one")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.helper is None:
            sys.exit(sanitized(Path(folder), sys.argv[1:]))
        spec = importlib.util.spec_from_file_location("_helpers", args.helper)
        if spec:  # "installed" is no file, and has none
            sys.modules["megalite._helpers"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["megalite._helpers"])  # type: ignore[union-attr]
        outcomes = fuzz(Path(folder), 60 * args.minutes, random.Random(args.seed))
    print(f"no crash and no hang: {outcomes['read']:,} inputs were read, and {outcomes['refused']:,} refused")


if __name__ == "__main__":
    main()
