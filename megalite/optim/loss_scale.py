"""Dynamic loss scaling, which keeps fp16 gradients from vanishing."""

from dataclasses import dataclass

import torch

from megalite.config import Config


@dataclass
class LossScale:
    value: float = 1.0
    window: int | None = None  # None: the scale stays at 1
    good_steps: int = 0

    @classmethod
    def for_dtype(cls, dtype: torch.dtype, config: Config) -> "LossScale":
        return cls(config.initial_loss_scale, config.loss_scale_window) if dtype == torch.float16 else cls()

    def grow(self) -> None:
        """After a step with a finite gradient."""
        self.good_steps += 1
        if self.window and self.good_steps >= self.window:
            self.value, self.good_steps = self.value * 2, 0

    def shrink(self) -> bool:
        """After an overflow. False if the scale cannot be to blame."""
        if self.value <= 1:
            return False
        self.value, self.good_steps = max(1.0, self.value / 2), 0
        return True

    def state(self) -> dict[str, float] | None:
        return {"value": self.value, "good_steps": self.good_steps} if self.window else None

    def load_state(self, state: dict[str, float] | None) -> None:
        """A run may change its precision when it resumes."""
        if state and self.window:
            self.value, self.good_steps = state["value"], int(state["good_steps"])
