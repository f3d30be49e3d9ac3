"""Hooks the cffi module into the build; everything else is in pyproject.toml."""

from setuptools import setup

setup(cffi_modules=["build_cffi.py:builder"])
