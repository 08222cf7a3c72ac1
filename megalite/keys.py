"""Keys for randomness. Every random draw of a run is a function of one, never of what was drawn before."""

import hashlib


def derive_key(seed: int, *path: int | str) -> int:
    """A 64-bit key for one purpose, such as `derive_key(seed, "dropout", sample)`."""
    text = "/".join(str(part) for part in (seed, *path))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
