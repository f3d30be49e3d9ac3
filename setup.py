"""Hooks the cffi module into the build; everything else is in pyproject.toml."""

import runpy

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildPy(build_py):
    """cffi writes its module into the build folder, which an editable install throws away."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            runpy.run_path("build_cffi.py", run_name="__main__")


setup(cffi_modules=["build_cffi.py:builder"], cmdclass={"build_py": BuildPy})
