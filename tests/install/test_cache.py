"""Where the cache is, what it deletes and what it trusts."""

import ctypes
import grp
import os
import pwd
import stat
import tempfile
import types

import pytest

from keras_opt._build import cache, compiler, loader

pytestmark = pytest.mark.once

MARKER = f"passed-{cache.digest()}"
STRANGER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def library(number):
    source = f'extern "C" __attribute__((visibility("default"))) int f() {{ return {number}; }}'
    return compiler.loop_library(source, "baseline")


def loaded_number():
    return loader.load(library(1), lambda path: ctypes.CDLL(str(path))).f()


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(loader, "opened", [])
    monkeypatch.setenv("KERAS_OPT_CACHE", str(tmp_path / "above" / "cache"))
    return tmp_path / "above" / "cache"


@pytest.fixture
def planted(folder):
    """A marker, and under the name of one library another that gives 2."""
    cache.write(MARKER, b"")
    other = next(compiler.candidates(library(2)))
    own = other.rename(folder / library(1).file_name)
    return [folder / MARKER, own, compiler.seal_beside(other).rename(compiler.seal_beside(own))]


@pytest.mark.parametrize(
    ("setting", "value", "expected"),
    [
        ("KERAS_OPT_CACHE", ".", "start"),
        ("KERAS_OPT_CACHE", "../beside", "beside"),
        ("KERAS_OPT_CACHE", "~/kernels", "home/kernels"),
        ("XDG_CACHE_HOME", "caches", "start/caches/keras_opt"),
        ("XDG_CACHE_HOME", "~/caches", "home/caches/keras_opt"),
    ],
)
def test_a_short_path_names_one_folder_throughout(setting, value, expected, folder, monkeypatch):
    top = folder.parents[1]
    (top / "start").mkdir(0o755)
    monkeypatch.chdir(top / "start")
    monkeypatch.delenv("KERAS_OPT_CACHE")
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.setenv(setting, value)
    assert loaded_number() == 1
    monkeypatch.chdir(top)
    cache.write(MARKER, b"")
    names = {path.name.removesuffix(".sha256") for path in (top / expected).iterdir()}
    assert names == {library(1).file_name, MARKER}


def test_it_keeps_the_newest_builds_and_deletes_only_what_it_made(folder, monkeypatch):
    monkeypatch.setattr(compiler, "_KEPT_LOOPS", 3)
    assert compiler.can_keep_files(folder)
    *ours, users_library = (folder / f"loop-{age:016x}.so" for age in range(6))
    users_data = folder / "building-footprints" / "train.csv"
    killed, running = (folder / f"building-{x}" / compiler._SCRATCH_MARK for x in "ab")
    for age, path in enumerate([*ours, users_library, users_data, killed, running]):
        path.parent.mkdir(exist_ok=True)
        path.touch()
        if path in ours:
            compiler.place_sealed(path, folder)
        if path != running:
            os.utime(path, (1000 - age, 1000 - age))
    os.utime(users_data.parent, (0, 0))
    built = next(compiler.candidates(library(1)))
    left = {path for path in folder.rglob("*") if path.is_file()}
    kept = [built, *ours[:2]]
    assert left == {*kept, *map(compiler.seal_beside, kept), users_library, users_data, running}


def behind_links(files):
    for path in files:
        path.symlink_to(path.rename(path.with_name(f"real-{path.name}")))


EXPOSURES = {
    "files for all": lambda files: [path.chmod(0o757) for path in files],
    "linked files": behind_links,
    "folder for all": lambda files: files[0].parent.chmod(0o777),
    "sticky folder": lambda files: files[0].parent.chmod(0o1777),
    "parent for all": lambda files: files[0].parents[1].chmod(0o757),
}
OF_STRANGERS = {
    "files": lambda files: [os.chown(path, STRANGER, -1) for path in files],
    "folder": lambda files: os.chown(files[0].parent, STRANGER, -1),
    "parent": lambda files: os.chown(files[0].parents[1], STRANGER, -1),
    "group": lambda files: (os.chown(files[0].parent, -1, STRANGER), files[0].parent.chmod(0o775)),
}


@pytest.mark.parametrize(
    "expose",
    [
        *(pytest.param(each, id=name) for name, each in EXPOSURES.items()),
        *(pytest.param(x, id=f"a stranger's {n}", marks=as_root) for n, x in OF_STRANGERS.items()),
    ],
)
def test_what_another_user_could_have_written_is_built_again(expose, planted, capsys):
    expose(planted)
    assert cache.read(MARKER) is None
    assert loaded_number() == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot trust" in line
    assert "KERAS_OPT_CACHE" in line


def test_a_cache_in_a_sticky_folder_or_behind_a_link_is_used(planted, folder, monkeypatch, capsys):
    folder.parent.chmod(0o1777)
    (link := folder.with_name("link")).symlink_to(folder)
    monkeypatch.setenv("KERAS_OPT_CACHE", str(link))
    assert cache.read(MARKER) == b""
    assert loaded_number() == 2
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("members", "content"), [([], b""), (["me", "colleague"], None)])
def test_only_a_private_group_may_write(members, content, planted, folder, monkeypatch):
    if os.geteuid() == 0:
        os.chown(folder, -1, STRANGER)
    folder.chmod(0o775)
    me = types.SimpleNamespace(pw_name="me", pw_gid=folder.stat().st_gid)
    group = types.SimpleNamespace(gr_name="me", gr_mem=members)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: me)
    monkeypatch.setattr(grp, "getgrgid", lambda _: group)
    assert cache.read(MARKER) == content


@pytest.mark.parametrize("umask", [0o002, 0o000])
def test_nobody_else_can_write_what_it_creates(umask, folder):
    before = os.umask(umask)
    try:
        built = next(compiler.candidates(library(1)))
        cache.write(MARKER, b"")
    finally:
        os.umask(before)
    modes = [
        stat.S_IMODE(x.stat().st_mode) for x in (folder.parent, folder, built, folder / MARKER)
    ]
    assert modes == [0o755, 0o755, 0o755, 0o644]


def test_nothing_is_built_in_a_temporary_folder_that_others_can_replace(planted, monkeypatch):
    planted[0].parent.chmod(0o777)
    monkeypatch.setattr(tempfile, "tempdir", str(planted[0].parent))
    with pytest.raises(compiler.BuildError, match=r"chmod go-w.*TMPDIR"):
        loaded_number()
