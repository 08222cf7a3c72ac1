"""The type of the object in which an autograd function keeps what its backward pass needs."""

from typing import Any, TypeAlias

# PyTorch has no usable type for it: each function gives it attributes of its own.
Saved: TypeAlias = Any
