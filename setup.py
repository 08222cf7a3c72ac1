"""Builds the C++ data helper. Everything else is declared in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()
helper = Pybind11Extension("megalite._helpers", sorted(glob("csrc/*.cpp")), depends=glob("csrc/*.h"), cxx_std=17)
helper.extra_compile_args.append("-O3")  # some Pythons pass -O2, which leaves the parser's loops scalar
setup(ext_modules=[helper])
