"""The kernels under NVRTC 12 and 13, as pip installs them. `make gpu-check` runs this."""

import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from keras_opt._arguments.layouts import Layout
from keras_opt._arguments.matching import Membership
from keras_opt._build import cache, compiler, nvrtc
from keras_opt._kernels.native.cuda_source import COMMON, Formats, module_for
from keras_opt._kernels.update import NO_RULE, Update
from keras_opt._step.accumulation import _ADD
from keras_opt._tools import built_in
from tests.install.check import ready
from tests.rules.table import RULES

ARCHITECTURES = (75, 80, 89, 90, 100, 120)
VARIANTS = {
    "ensemble": [{"step_mode": mode} for mode in ("counter", "iteration", "table")],
    "rowwise": [{}, {"max_norm": 1.0, "weight_decay_mode": "l2"}],
}


def formulas_of(name):
    entry = RULES[name]
    membership = Membership(variant={"muon": Layout.of_rank(2), "emainplace": 1}.get(name, 0))
    rules = (entry.make(**x)._as_seen_by(membership) for x in VARIANTS.get(name, [{}]))
    formulas = [rule._formula((4, 4), entry.has_decay) for rule in rules]
    return formulas + [each.formula for x in formulas for each in Update(x, ()).sum_passes]


FORMULAS = {f"{name} {i}": x for name in RULES for i, x in enumerate(formulas_of(name))}
FORMULAS |= {"wrappers alone": NO_RULE, "accumulation": _ADD}


def in_formats(formula, weights="float32", gradient=None, has_master=False, state=None):
    wide = "float64" if weights == "float64" else "float32"
    slots = (
        () if formula.is_row_wise else (state if state and x.small else wide for x in formula.slots)
    )
    return module_for(formula, Formats(weights, gradient or weights, has_master, tuple(slots)))


def cleanly_compiled(module, architecture):
    """The PTX. It fails on a warning, a spill or any other use of local memory."""
    chosen = nvrtc.compiler_for(architecture)
    compiled = chosen.nvrtc.compile(module.source, chosen.target, ["--ptxas-options=--verbose"])
    assert compiled.cubin.startswith(b"\x7fELF")
    assert "warning" not in compiled.log.lower()
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", compiled.log)) == {"0"}
    ptx = compiled.ptx.decode()
    assert sorted(re.findall(r"\.entry (\w+)", ptx)) == sorted(module.kernels)
    assert max(map(int, re.findall(r"\.param .*_param_0\[(\d+)\]", ptx))) <= 4096
    return ptx


def test_both_versions_are_used():
    assert [nvrtc.compiler_for(each).nvrtc.version[0] for each in ARCHITECTURES] == [12] * 4 + [
        13
    ] * 2


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_shared_kernels_compile(architecture):
    cleanly_compiled(COMMON, architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", FORMULAS)
def test_each_rule_compiles_and_a_dense_one_moves_128_bits_at_once(name, architecture):
    formula = FORMULAS[name]
    ptx = cleanly_compiled(in_formats(formula), architecture)
    wide = r"\S*\.(?:v4\.[fbu]32|v2\.[bu]64)"
    if getattr(formula, "is_sum", False):
        loop = ptx.partition(".entry ko_sum_tiles")[2].partition(".entry")[0]
        assert len(re.findall(rf"\bld(?!\.param){wide}", loop)) >= 2
    elif not formula.is_row_wise and formula is not NO_RULE:
        loop = ptx.partition(".entry ko_update_tiles")[2].partition(".entry")[0]
        # The weights, the slots, a wrapper's four copies, and among the loads the gradient.
        assert len(re.findall(rf"\bld(?!\.param){wide}", loop)) >= len(formula.slots) + 5
        assert len(re.findall(rf"\bst{wide}", loop)) >= len(formula.slots) + 5


OTHER_FORMATS = [
    {"weights": "float16", "has_master": True, "state": "int8"},
    {"weights": "bfloat16", "gradient": "float32", "state": "bfloat16"},
    {"weights": "float64"},
]


@pytest.mark.parametrize("k", range(len(OTHER_FORMATS)))
@pytest.mark.parametrize("name", FORMULAS)
def test_each_rule_compiles_in_other_formats(name, k):
    architecture = ARCHITECTURES[(list(FORMULAS).index(name) + 2 * k) % len(ARCHITECTURES)]
    cleanly_compiled(in_formats(FORMULAS[name], **OTHER_FORMATS[k]), architecture)


def registers_in(operands):
    """An address of 64 bits takes two."""
    found = re.findall(r"\bR(\d+)(\.64)?", operands)
    return {int(first) + k for first, is_wide in found for k in range(1 + bool(is_wide))}


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("formats", "loads"),
    [
        ({}, 5),
        ({"weights": "bfloat16", "state": "int8"}, 8),
        ({"weights": "bfloat16", "state": "bfloat16"}, 6),
        (OTHER_FORMATS[0], 10),
    ],
)
def test_a_tiles_loads_are_all_issued_before_the_first_is_used(
    formats, loads, architecture, tmp_path
):
    chosen, source = (
        nvrtc.compiler_for(architecture),
        in_formats(FORMULAS["adam 0"], **formats).source,
    )
    (cubin := tmp_path / "adam.cubin").write_bytes(
        chosen.nvrtc.compile(source, chosen.target).cubin
    )
    (disassembler,) = Path("build/gpu/nvrtc").rglob("bin/nvdisasm")
    sass = subprocess.check_output([disassembler, "-c", cubin], text=True)
    code = re.findall(r"/\*\w+\*/\s+(?:@\S+ )?(\S+) *([^;]*);", sass)
    # Only a tile's loads are marked to leave the cache first.
    places = [i for i, (name, _) in enumerate(code) if name.startswith("LDG.E.EF")]
    assert len(places) == loads
    awaited = set()
    for name, operands in code[places[0] : places[-1] + 1]:
        assert not awaited & registers_in(operands), f"{name} {operands} waits for a load"
        if name.startswith("LDG"):
            first, words = int(re.match(r"R(\d+)", operands)[1]), {"128": 4, "64": 2}
            awaited.update(range(first, first + words.get(name.rpartition(".")[2], 1)))


def test_both_compilers_lay_the_arguments_out_alike():
    names = ("Parcel", "MergeArguments", "SortArguments", "MeasureArguments", "DenseArguments")
    names += (
        "RowArguments",
        "DenseTarget",
        "RowTarget",
        "SortedGradient",
        "Wrapper",
        "BusyWrapper",
        "LookupArguments",
        "TallyArguments",
    )
    sizes = "".join(f"template struct Size<sizeof({name}), {i}>;" for i, name in enumerate(names))
    start = '#include "arguments.h"\nusing namespace ko; using namespace ko::cuda;\n'
    source = f"{start}template <int kBytes, int> struct Size {{ static void known() {{}} }};{sizes}"
    command = [
        *compiler.compiler(),
        "-std=c++17",
        f"-I{compiler.SOURCES / 'cuda'}",
        "-S",
        "-o-",
        "-xc++",
        "-",
    ]
    assembly = subprocess.run(
        command, input=source, capture_output=True, text=True, check=True
    ).stdout
    on_host = {names[int(i)]: size for size, i in re.findall(r"SizeILi(\d+)ELi(\d+)E", assembly)}
    assert len(on_host) == len(names)
    checks = "".join(f"static_assert(sizeof({name}) == {size});" for name, size in on_host.items())
    for each in nvrtc.installed():
        each.compile(start + checks, "sm_75")


@pytest.mark.parametrize(
    ("architecture", "driver", "expected"),
    [
        (75, (12, 2), "NVRTC 12.5 sm_75"),
        (120, (13, 0), "NVRTC 13.0 sm_120"),
        (120, (12, 8), "NVRTC 12.5 compute_90"),
        (150, (14, 0), "NVRTC 13.0 compute_121"),
    ],
)
def test_the_compiler_suits_the_driver_and_the_gpu(architecture, driver, expected):
    chosen = nvrtc.compiler_for(architecture, driver)
    assert f"{chosen.nvrtc} {chosen.target}" == expected


def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_OPT_CACHE", str(tmp_path))
    chosen, module = nvrtc.compiler_for(75), in_formats(NO_RULE)
    with mock.patch.object(chosen.nvrtc, "compile", wraps=chosen.nvrtc.compile) as compile_it:
        images = [chosen.image(module.kind, module.source) for _ in range(2)]
        assert compile_it.call_count == 1
        (path,) = tmp_path.glob("*.cubin")
        path.write_bytes(path.read_bytes()[:-100])
        images.append(chosen.image(module.kind, module.source))
        assert compile_it.call_count == 2
    assert len(set(images)) == 1


def test_a_cache_that_cannot_be_written_only_costs_time(monkeypatch):
    monkeypatch.setenv("KERAS_OPT_CACHE", "/dev/null/cache")
    assert nvrtc.compiler_for(75).image("trace", in_formats(NO_RULE).source)


def test_the_cache_keeps_the_newest_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_OPT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_KEPT", 2)
    for k in range(4):
        cache.write(f"trace-sm_7{k}-{cache.digest(k)}.cubin", b"")
    assert len(list(tmp_path.glob("*.cubin"))) == 2


def test_a_failed_compile_quotes_its_error():
    with pytest.raises(
        compiler.BuildError, match=r"12\.5 failed for sm_75.*undefined.*pip install"
    ):
        nvrtc.compiler_for(75).nvrtc.compile("int x = y;", "sm_75")


def test_build_fills_the_cache_for_gpus_that_are_not_there():
    command = [sys.executable, "-m", "keras_opt", "--build", "--gpu", "sm_75"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    cubins = [path for path in ready(output) if path.suffix == ".cubin"]
    assert len(cubins) == len(built_in.default_modules())
    assert all(path.read_bytes().startswith(b"\x7fELF") for path in cubins)
    assert re.search(r"^NVRTC: 12\.5 .*, 13\.0 ", output, re.MULTILINE)


def test_what_pip_has_installed_comes_before_a_toolkit(monkeypatch, tmp_path):
    (tmp_path / "lib64").mkdir()
    (in_toolkit := tmp_path / "lib64" / "libnvrtc.so.12").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    places = list(nvrtc._places())
    assert places[: places.index(in_toolkit)] == [each.path for each in nvrtc.installed()]


def test_the_first_nvrtc_of_cuda_12_compiles_them_too():
    (path,) = Path("build/gpu/oldest-nvrtc").absolute().rglob("libnvrtc.so.12")
    oldest = nvrtc.Nvrtc(path)
    assert oldest.version == (12, 0)
    others = (in_formats(FORMULAS[name], **OTHER_FORMATS[0]) for name in ("lion 0", "ensemble 0"))
    for module in (COMMON, *others):
        assert oldest.compile(module.source, "sm_75").cubin.startswith(b"\x7fELF")
