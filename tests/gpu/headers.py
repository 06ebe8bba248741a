"""What the package declares of the driver and of NVRTC, against NVIDIA's own headers."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from keras_opt._build import compiler, driver, nvrtc

# Two parameters agree if they are passed alike. Where ours points to a type, those must agree too.
AGREES = """
#include <type_traits>
template <class Ours, class Theirs> constexpr bool alike() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    using To = std::remove_pointer_t<Ours>;
    if constexpr (std::is_void_v<To>) return true;
    else return alike<std::remove_cv_t<To>, std::remove_cv_t<std::remove_pointer_t<Theirs>>>();
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_integral_v<Ours> &&
           (std::is_enum_v<Theirs> ||
            (std::is_integral_v<Theirs> && std::is_signed_v<Ours> == std::is_signed_v<Theirs>));
  }
}
template <class R, class... Ours, class S, class... Theirs>
constexpr bool agrees(R (*)(Ours...), S (*)(Theirs...)) {
  if constexpr (sizeof...(Ours) != sizeof...(Theirs)) return false;
  else return alike<R, S>() && (alike<Ours, Theirs>() && ...);
}
"""
C_TYPES = {
    ctypes.c_int: "int",
    ctypes.c_uint: "unsigned",
    ctypes.c_size_t: "size_t",
    ctypes.c_char_p: "char*",
    ctypes.c_void_p: "void*",
}


def c_type(kind):
    return C_TYPES.get(kind) or f"{c_type(kind._type_)}*"


def declared_in_the_core(macro):
    text = (compiler.SOURCES / "cuda" / "driver.h").read_text().replace("\\\n", "")
    line = re.search(rf"#define {macro}\(F\)(.*)", text)[1]
    return [[x.strip() for x in each.split(",")] for each in re.findall(r"F\((.*?)\)", line)]


FUNCTIONS = [
    (name, list(map(c_type, x))) for name, x in (driver.FUNCTIONS | nvrtc.FUNCTIONS).items()
]
FUNCTIONS += [(name, x) for name, *x in declared_in_the_core("KO_DRIVER_FUNCTIONS")]
CONSTANTS = driver.CONSTANTS | {
    name: x for _, x, name in declared_in_the_core("KO_DRIVER_CONSTANTS")
}


@pytest.fixture(params=[0, 1], ids=["CUDA 12", "CUDA 13"])
def holds(request, tmp_path):
    """Compiles and runs statements beside that version's headers, and gives any complaint."""
    package = Path(nvrtc.installed()[request.param].path).parent.parent
    folders = [package / "include", package.parent / "cuda_runtime" / "include"]

    def run(statements):
        source = (
            '#include <cuda.h>\n#include <nvrtc.h>\n#include "driver.h"\nusing ko::cuda::Handle;'
        )
        source += f"{AGREES}int main() {{\n{statements}\n}}"
        flags = [f"-I{folder}" for folder in (*folders, compiler.SOURCES / "cuda")]
        command = [
            *compiler.compiler(),
            "-std=c++17",
            *flags,
            "-xc++",
            "-",
            "-o",
            tmp_path / "check",
        ]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        return done.stderr if done.returncode else subprocess.run(tmp_path / "check").returncode

    return run


def statement_for(name, parameters):
    """The header must not rename it: the package asks for this very symbol."""
    renamed = f'#ifdef {name}\n#error "{name} stands for a later version"\n#endif\n'
    ours = f"static_cast<int (*)({', '.join(parameters)})>(nullptr)"
    return f'{renamed}static_assert(agrees({ours}, decltype(&{name}){{}}), "{name}");\n'


def test_each_function_has_the_parameters_of_nvidias(holds):
    assert {"cuLaunchKernel", "cuLibraryLoadData", "nvrtcCompileProgram"} < dict(FUNCTIONS).keys()
    assert holds("".join(statement_for(*each) for each in FUNCTIONS)) == 0


def test_each_constant_has_the_value_of_nvidias(holds):
    assert len(CONSTANTS) == 7
    checks = (
        f"if ((uintptr_t){name} != {x}) return {i + 1};"
        for i, (name, x) in enumerate(CONSTANTS.items())
    )
    assert holds("\n".join(checks)) == 0


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("cuInit", []),
        ("cuInit", ["size_t"]),
        ("cuDeviceGetCount", ["size_t*"]),
        ("cuCtxPushCurrent", ["void*"]),
    ],
)
def test_a_wrong_declaration_would_be_found(name, parameters, holds):
    assert name in holds(statement_for(name, parameters))
