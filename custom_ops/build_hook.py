"""Compiles the native libraries into the wheel.

What cannot be built now is built on first use. With KERAS_OPT_RELEASE=1 it is an error instead.
"""

import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# manylinux_2_<key> also promises libstdc++'s symbols up to GLIBCXX_3.4.<value>.
_LIBSTDCXX_BY_TAG = {28: 24, 31: 28, 34: 29, 35: 30}

_PRINT_LOOPS = """
import json
from keras_opt._tools import built_in
from keras_opt._kernels.native import loops
print(json.dumps([loops.source(loop) for loop in built_in.default_loops()]))
"""


def _load_compiler(root: Path) -> Any:
    """By path, since importing the package would need Keras and a backend."""
    spec = importlib.util.spec_from_file_location("compiler", root / "keras_opt/_build/compiler.py")
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _platform_tag(libraries: list[Path], is_release: bool) -> str:
    """A release names the glibc that it needs, so that pip on an older system passes it over."""
    libc, version = platform.libc_ver()
    if not is_release or libc != "glibc":
        return re.sub(r"[-.]", "_", sysconfig.get_platform())
    content = b"".join(path.read_bytes() for path in libraries)
    glibc, libstdcxx = (
        max(map(int, re.findall(symbol_version, content)), default=0)
        for symbol_version in (rb"\0GLIBC_2\.(\d+)", rb"\0GLIBCXX_3\.4\.(\d+)")
    )
    fitting = [tag for tag, newest in _LIBSTDCXX_BY_TAG.items() if newest >= libstdcxx]
    oldest = min(fitting, default=int(version.split(".")[1]))
    return f"manylinux_2_{max(glibc, oldest)}_{platform.machine()}"


class NativeLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":
            return  # a checkout builds on first use, and so follows its sources
        compiler = _load_compiler(Path(self.root))
        is_release = os.environ.get("KERAS_OPT_RELEASE") == "1"
        included = build_data["force_include"]
        for source in compiler.SOURCES.glob("*/*"):
            if source.parent.name != "tests" and source.suffix in (".h", ".cc", ".cuh"):
                included[str(source)] = f"keras_opt/{source.relative_to(compiler.SOURCES.parent)}"
        libraries = self._build(compiler, is_release)
        if is_release:
            libraries += self._build_loops(compiler)
        for path in (*libraries, *map(compiler.seal_beside, libraries)):
            included[str(path)] = f"keras_opt/{compiler.PREBUILT.name}/{path.name}"
        if libraries:
            # They use no Python API, so one wheel serves every version.
            tag = f"py3-none-{_platform_tag(libraries, is_release)}"
            build_data.update(pure_python=False, tag=tag)

    def _build(self, compiler: Any, is_release: bool) -> list[Path]:
        # TensorFlow's binding is left out: it fits only the version that it was built against.
        paths = []
        for describe in (compiler.torch_binding, compiler.jax_binding, lambda: compiler.CORE):
            try:
                library = describe()
                paths.append(compiler.build(library, Path(self._folder.name), compiler.compiler()))
            except compiler.BuildError as error:
                if is_release:
                    self.app.abort(f"keras_opt: the wheel would lack a library: {error}.")
                self.app.display_info(f"keras_opt: a library is left for first use: {error}.")
        return paths

    def _build_loops(self, compiler: Any) -> list[Path]:
        """So that the usual settings need neither a compiler nor the interpreter."""
        environment = {**os.environ, "KERAS_BACKEND": "jax", "KERAS_OPT_KERNELS": "reference"}
        command = [sys.executable, "-B", "-c", _PRINT_LOOPS]
        sources = json.loads(subprocess.check_output(command, cwd=self.root, env=environment))
        sets = ("AVX2", "AVX-512") if platform.machine() == "x86_64" else ("baseline",)
        libraries = [compiler.loop_library(source, each) for source in sources for each in sets]
        folder = Path(self._folder.name)
        return [compiler.build(library, folder, compiler.compiler()) for library in libraries]

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
