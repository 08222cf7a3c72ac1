"""What the C++ helper computes, in plain Python."""

import numpy as np

from megalite.formats.proteins import AMINO_ACIDS, CLS, MASK


class Random:
    """SplitMix64."""

    def __init__(self, key):
        self.state = key

    def below(self, bound):
        z = self.state = (self.state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return (z ^ z >> 31) % bound

    def choose(self, values, count):
        values = list(values)
        for i in range(count):
            j = i + self.below(len(values) - i)
            values[i], values[j] = values[j], values[i]
        return values[:count]


def msa_sample(alignment, key, max_length, max_rows, max_tokens, shuffle, mask_prob):
    random, (depth, width) = Random(key), alignment.shape
    kept = min(width, max_length - 1)
    rows = max(1, min(depth, max_rows, max_tokens // (kept + 1)))
    start = random.below(width - kept + 1)
    others = random.choose(range(1, depth), rows - 1) if shuffle else range(1, rows)
    tokens = np.hstack([np.full((rows, 1), CLS), alignment[[0, *others], start : start + kept]])
    labels = np.full_like(tokens, -1)
    for cell in random.choose(range(rows * kept), max(1, int(mask_prob * (rows * kept) + 0.5)) if mask_prob else 0):
        at = cell // kept, 1 + cell % kept
        labels[at], tenth = tokens[at], random.below(10)
        if tenth <= 8:
            tokens[at] = MASK if tenth < 8 else AMINO_ACIDS[random.below(20)]
    return tokens, labels, start
