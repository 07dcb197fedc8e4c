"""Build the C runtime. The metadata is in setup.cfg."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).absolute().parent))
from gorgo_native import compilers, extension, target, toolchain


class BuildRuntime(build_ext):
    """Uses gorgo's own compilers and flags, since Microsoft's compiler cannot read GNU C."""

    def build_extension(self, ext: Extension) -> None:
        problems: list[str] = []
        for compiler in compilers.find_compilers(problems):
            try:
                library = extension.build(compiler, target.supported()[-1])  # for any CPU
            except toolchain.ToolchainError as error:
                problems.append(str(error))
                continue
            path = Path(self.get_ext_fullpath(ext.name))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(library)
            return
        raise CompileError("\n".join([*problems, "No working C compiler was found."]))


# With no compiler the install still succeeds. The runtime is then built at its first use.
runtime = Extension(extension.NAME, sources=[], optional=True)
setup(ext_modules=[runtime], cmdclass={"build_ext": BuildRuntime})
