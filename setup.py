"""Compiles the hot modules with mypyc. Without a C compiler, the same source is installed as is."""

import os
import runpy
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

PACKAGE = Path("src/leafwise")
# Beyond this, each unit's copy of the headers costs more time than another core saves.
UNIT_COUNT = 8


class ParallelBuild(build_ext):
    """setuptools builds extensions in parallel, but the source files of each in sequence."""

    def build_extensions(self):
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda path: compile_serially([path], **options)[0], sources))

        # The first extension has all the code. The others are stubs of one source file each.
        self.compiler.compile = compile_in_parallel
        self.parallel = True
        super().build_extensions()


def can_compile() -> bool:
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "probe.c")
        source.write_text("#include <Python.h>\nPyMODINIT_FUNC PyInit_probe(void) { return 0; }\n")
        probe = Distribution({"ext_modules": [Extension("probe", [str(source)])]})
        command = probe.get_command_obj("build_ext")
        command.build_lib = command.build_temp = directory
        try:
            probe.run_command("build_ext")
        except (BaseError, CCompilerError):
            return False
    return True


def group_into_units(sources: list[str]) -> list[str]:
    """Write translation units of similar size that include mypyc's C files, one for each module.

    Adjacent modules stay together, so that the compiler can inline within a package. The last file,
    which has mypyc's runtime, goes first, to share a unit with `core`.
    """
    paths = [Path(source) for source in (sources[-1], *sources[:-1])]
    total_bytes = sum(path.stat().st_size for path in paths)
    units: dict[Path, str] = {}
    offset = 0
    for path in paths:
        unit = Path("build", f"unit{offset * UNIT_COUNT // total_bytes}.c")
        units[unit] = units.get(unit, "") + f'#include "{path.relative_to("build").as_posix()}"\n'
        offset += path.stat().st_size
    for unit, text in units.items():
        unit.write_text(text)
    return [str(unit) for unit in units]


def create_extensions() -> list[Extension]:
    if os.environ.get("LEAFWISE_COMPILE") == "0" or not can_compile():
        return []
    from mypyc.build import mypycify

    is_compiled_module = runpy.run_path(str(PACKAGE / "compiled_modules.py"))["is_compiled_module"]
    paths = [
        path.as_posix()
        for path in sorted(
            PACKAGE.glob("*/**/*.py"), key=lambda path: ("core" not in path.parts, path)
        )
        if path.stem != "__init__"
        and is_compiled_module(".".join(path.relative_to(PACKAGE).with_suffix("").parts))
    ]
    # Given only these files, mypy meets the interpreted ones' decorators in another order.
    extensions = mypycify(
        ["--disable-error-code=has-type", *paths],
        debug_level="0",
        group_name="leafwise.hot",
        multi_file=True,
        include_runtime_files=True,
    )
    library = extensions[0]
    library.sources = group_into_units(library.sources)
    library.include_dirs.append("build/leafwise")
    if os.name != "nt":  # On generated code, this warning alone takes as long as optimization.
        library.extra_compile_args = [*library.extra_compile_args, "-Wno-misleading-indentation"]
    return extensions


setup(ext_modules=create_extensions(), cmdclass={"build_ext": ParallelBuild})
