"""Compiles the C sources in parallel. The rest of the build is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from setuptools import setup
from setuptools.command.build_ext import build_ext


class ParallelBuild(build_ext):
    """The option `parallel` of setuptools runs only whole extensions side by side."""

    def build_extensions(self) -> None:
        in_turn = self.compiler.compile

        def side_by_side(sources: list[str], **options: Any) -> list[str]:
            first = in_turn(sources[:1], **options)  # a compiler may set itself up in this call
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                rest = pool.map(lambda source: in_turn([source], **options), sources[1:])
                return first + [name for objects in rest for name in objects]

        self.compiler.compile = side_by_side
        super().build_extensions()


setup(cmdclass={"build_ext": ParallelBuild})
