"""`python -m keras_opt --build` and the wheel's hook. `check.py` tries both from nothing."""

import dataclasses
import os
import shutil
import subprocess
import sys

import pytest

from keras_opt import __main__ as command_line
from keras_opt._backend import compiler, loader
from keras_opt._kernels import loops
from keras_opt._kernels.selection import selector
from tests.install.check import NO_COMPILER, ROOT, TRAIN, ready

once = pytest.mark.once


def python(*arguments, **settings):
    environment = {**os.environ, **{name: str(value) for name, value in settings.items()}}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.only("tensorflow", path="fused")
def test_what_build_lists_is_all_that_a_compiled_fit_needs(tmp_path):
    built = python("-m", "keras_opt", "--build", KERAS_OPT_BUILD_CUDA=0)
    assert built.returncode == 0, built.stderr
    for path in ready(built.stdout):
        shutil.copy(path, tmp_path)
    script = f"import runpy; runpy.run_path({str(TRAIN)!r})['train'](jit_compile=True)"
    trained = python("-c", script, KERAS_OPT_CACHE=tmp_path, **NO_COMPILER)
    assert trained.returncode == 0, trained.stderr


@pytest.fixture
def build(monkeypatch, tmp_path, capsys):
    """Runs `--build` in this process, with no nvcc and no CUDA library, and gives its output."""
    monkeypatch.setattr(loader, "opened", list(loader.opened))
    monkeypatch.setattr(loader, "load_cuda_core", loader.load_cuda_core.__wrapped__)
    monkeypatch.setattr(loops, "_tried", set())
    monkeypatch.setattr(loops, "problem", None)
    monkeypatch.setattr(sys, "argv", ["keras_opt", "--build"])

    def run(**settings):
        usual = {**NO_COMPILER, "KERAS_OPT_CACHE": tmp_path, "KERAS_OPT_BUILD_CUDA": ""}
        for name, value in {**usual, **settings}.items():
            monkeypatch.setenv(name, str(value))
        command_line.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def with_nvcc(tmp_path):
    """Settings with an nvcc that makes an empty library, at once."""
    script = tmp_path / "bin" / "nvcc"
    script.parent.mkdir()
    script.write_text('#!/bin/sh\nfor last; do :; done\nc++ -shared -x c++ /dev/null -o "$last"\n')
    script.chmod(0o755)
    return {"CUDA_HOME": tmp_path, "PATH": os.environ["PATH"]}


def names(output):
    return [path.name.split("-")[0] for path in ready(output) if "loop-" not in path.name]


@once
def test_build_leaves_cuda_out_where_there_is_no_nvcc_and_says_so(build):
    output = build()
    assert names(output) == ["core", "torch"]
    assert "Left out: the CUDA library" in output
    assert "FusedAdam: fused" in output


@once
def test_build_takes_cuda_in_where_there_is_nvcc_unless_told_not_to(build, with_nvcc, tmp_path):
    assert "cuda" not in names(build(**with_nvcc, KERAS_OPT_BUILD_CUDA=0))
    assert ready(build(**with_nvcc))[-1] == tmp_path / compiler.cuda_library().file_name


@once
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"KERAS_OPT_BUILD_CUDA": 1}, "nvcc was not found"),
        ({"KERAS_OPT_BUILD_CUDA": "yes"}, "must be 0, 1 or unset"),
        ({"NVCC": "no-such-nvcc"}, "no-such-nvcc.*KERAS_OPT_BUILD_CUDA=0"),
        ({"NVCC": shutil.which("false")}, "false failed"),
    ],
)
def test_build_fails_without_a_cuda_library_that_was_asked_for(settings, complaint, build):
    with pytest.raises(SystemExit, match=complaint):
        build(**settings)


@once
def test_build_fails_if_it_cannot_keep_what_it_built(build, with_nvcc):
    with pytest.raises(SystemExit, match="is not writable"):
        build(**with_nvcc, KERAS_OPT_CACHE=f"{os.devnull}/cache")


@once
def test_build_fails_where_the_kernels_do_not_load(build, monkeypatch):
    monkeypatch.setattr(selector, "problem", "no C++ compiler was found")
    with pytest.raises(SystemExit, match="compiler was found"):
        build()
    monkeypatch.setattr(selector, "mode", "reference")
    with pytest.raises(SystemExit, match="switches the kernels off"):
        build()


@once
def test_a_release_that_would_lack_a_library_is_refused(tmp_path):
    build = ("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    done = python(*build, KERAS_OPT_RELEASE=1, CXX="no-such-compiler")
    assert "the wheel would lack a library" in done.stdout + done.stderr
    assert done.returncode
    assert list(tmp_path.iterdir()) == []


def write_intact(path):
    path.touch()
    compiler.seal(path)


@once
def test_a_jax_binding_is_taken_from_an_older_interface_but_never_a_newer(monkeypatch, tmp_path):
    binding = compiler.jax_binding()
    stem, _, minor = binding.built_for.rpartition(".")
    older, newer = (
        tmp_path / dataclasses.replace(binding, built_for=f"{stem}.{int(minor) + step}").file_name
        for step in (-1, 1)
    )
    monkeypatch.setenv("KERAS_OPT_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    write_intact(newer)
    with pytest.raises(compiler.BuildError, match="no-such-compiler"):
        next(compiler.candidates(binding))
    write_intact(older)
    assert next(compiler.candidates(binding)) == older


@once
def test_a_library_that_does_not_load_is_blamed_beside_the_missing_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_OPT_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    write_intact(tmp_path / compiler.CORE.file_name)

    def refuse(path):
        raise OSError("GLIBC_2.99 not found")

    with pytest.raises(compiler.BuildError, match=r"GLIBC_2\.99.*no-such-compiler"):
        loader.load(compiler.CORE, refuse)


@once
@pytest.mark.parametrize("blank", ["", " ", "\t"])
def test_a_blank_compiler_setting_counts_as_unset(blank, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    usual = compiler.compiler()
    monkeypatch.setenv("CXX", blank)
    assert compiler.compiler() == usual


@once
def test_a_compiler_setting_that_is_no_command_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "g++ '-O2")
    with pytest.raises(compiler.BuildError, match=r"CXX=.*not a command"):
        compiler.compiler()


@once
def test_the_cache_keeps_only_the_newest_builds(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_OPT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_KEPT_LOOPS", 3)
    library = compiler.loop_library("int unused;", loader.instruction_set())
    old = [tmp_path / f"{library.name}-{age:016x}.so" for age in range(5)]
    others = [tmp_path / "notes.txt", tmp_path / "building-killed"]
    others[1].mkdir()
    for age, path in enumerate([*old, *others]):
        path.touch()
        os.utime(path, (1000 - age, 1000 - age))
    built = next(compiler.candidates(library))
    assert set(tmp_path.iterdir()) == {built, *old[:2], others[0]}
