"""The C++ helper from csrc/, which pip builds at install."""

from importlib import import_module

from megalite.messages import UserError

try:
    native = import_module("megalite._helpers")
except ImportError as error:
    raise UserError(
        f"megalite's C++ helper is not built for this Python ({error}). A checkout hides an installed copy of the "
        "package: run `pip install -e .` in it, or work in another folder."
    ) from None
