"""Compiles the native libraries into the wheel. What cannot be built now is built on first use."""

import importlib.util
import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def _load_compiler(root: Path) -> Any:
    """By path, since importing the package would need Keras and a backend."""
    spec = importlib.util.spec_from_file_location(
        "compiler", root / "keras_opt/_backend/compiler.py"
    )
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class NativeLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":
            return  # a checkout builds on first use, and so follows its sources
        compiler = _load_compiler(Path(self.root))
        included = build_data["force_include"]
        for source in compiler.SOURCES.glob("*/*"):
            if source.parent.name != "tests" and source.suffix in (".h", ".cc", ".cu", ".cuh"):
                included[str(source)] = f"keras_opt/{source.relative_to(compiler.SOURCES.parent)}"
        # TensorFlow's binding is left out: it fits only the version that it was built against.
        wanted = [lambda: compiler.CORE, compiler.torch_binding, compiler.jax_binding]
        if os.environ.get("KERAS_OPT_BUILD_CUDA") != "0":
            wanted.append(compiler.cuda_library)
        for describe in wanted:
            try:
                library = describe()
                command = compiler.compiler_for(library)
                path = compiler.build(library, Path(self._folder.name), command)
            except compiler.BuildError as error:
                self.app.display_info(f"keras_opt: a library is left for first use: {error}")
                continue
            included[str(path)] = f"keras_opt/{compiler.PREBUILT.name}/{path.name}"
            # The libraries use no Python API, so one wheel serves every version.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
