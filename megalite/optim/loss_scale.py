"""Dynamic loss scaling, which keeps fp16 gradients from vanishing. Its state is on the device."""

import torch
from torch import Tensor


class LossScale:
    def __init__(self, initial: float, window: int, device: torch.device) -> None:
        self.window = window  # steps without overflow before the scale doubles
        self.value = torch.full((), initial, device=device)
        self.good_steps = torch.zeros((), device=device)

    def update(self, loss_is_finite: Tensor, gradient_is_finite: Tensor) -> Tensor:
        """After a step. The result says whether it overflowed in a way that the scale is to blame for."""
        overflowed = loss_is_finite & ~gradient_is_finite & (self.value > 1)
        good_steps = self.good_steps + (loss_is_finite & gradient_is_finite)
        grows = good_steps >= self.window
        halved = (self.value / 2).clamp(min=1)
        self.value = torch.where(overflowed, halved, torch.where(grows, 2 * self.value, self.value))
        self.good_steps = good_steps.masked_fill(overflowed | grows, 0)
        return overflowed

    def state(self) -> dict[str, float]:
        return {"value": self.value.item(), "good_steps": int(self.good_steps)}

    def load_state(self, state: dict[str, float]) -> None:
        self.value.fill_(state["value"])
        self.good_steps.fill_(state["good_steps"])
