"""The size of each global batch, which may grow at the start of a run, and so the way between steps and samples."""

import functools
from bisect import bisect_right
from dataclasses import dataclass

from megalite.messages import UserError


@dataclass(frozen=True)
class BatchSizes:
    """The last three fields are those of Megatron's `--rampup-batch-size`."""

    full: int
    start: int = 0
    increment: int = 0
    ramp_samples: int = 0

    def check(self) -> None:
        if not (0 < self.start <= self.full and self.increment > 0 and self.ramp_samples >= 0):
            raise UserError(
                f"--rampup-batch-size {self.start} {self.increment} {self.ramp_samples} needs a start from 1 to "
                f"--global-batch-size ({self.full}), and an increment of at least 1. Correct it."
            )
        if (self.full - self.start) % self.increment:
            raise UserError(
                f"--rampup-batch-size cannot reach --global-batch-size {self.full} from {self.start} in steps of "
                f"{self.increment}. Use an increment that divides {self.full - self.start}."
            )

    def size_after(self, samples: int) -> int:
        if samples >= self.ramp_samples:
            return self.full
        increments = (self.full - self.start) // self.increment
        return self.start + samples * increments // self.ramp_samples * self.increment

    def count_samples(self, steps: int) -> int:
        """Those of the run's first steps."""
        ends = _list_ends(self, 0)
        in_ramp = min(steps, len(ends) - 1)
        return ends[in_ramp] + (steps - in_ramp) * self.full

    def count_steps(self, samples: int, done: int = 0) -> int:
        """The whole batches that lie between two counts of samples."""
        if samples <= done:
            return 0
        ends = _list_ends(self, done)
        return bisect_right(ends, samples) - 1 + max(0, samples - ends[-1]) // self.full


@functools.lru_cache(maxsize=4)
def _list_ends(sizes: BatchSizes, first: int) -> list[int]:
    """From `first` on, the count of samples after each step of the ramp."""
    ends = [first]
    while ends[-1] < sizes.ramp_samples:
        ends.append(ends[-1] + sizes.size_after(ends[-1]))
    return ends
