"""The kernel cache's folder, and the hash of the code that its keys hold."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jbs.base import fingerprint
from jbs.launch import cache

pytestmark = pytest.mark.once

A, B, C = (letter * 64 for letter in "abc")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JBS_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def test_an_entry_is_read_back_and_is_the_only_file(folder):
    assert cache.read(A) is None
    cache.write(A, b"data")
    assert (cache.read(A), cache.read(B)) == (b"data", None)
    assert os.listdir(folder) == [f"{A}.kernel"]
    assert folder.stat().st_mode & 0o077 == 0


def test_an_entry_has_the_permissions_of_any_new_file(folder):
    cache.write(A, b"data")
    (folder / "other").touch()
    assert (folder / f"{A}.kernel").stat().st_mode == (folder / "other").stat().st_mode


def test_a_damaged_entry_is_missing(folder):
    cache.write(A, b"some data")
    path = folder / f"{A}.kernel"
    whole = path.read_bytes()

    @given(st.integers(0, len(whole) - 1), st.integers(0, 7))
    def damage(index, bit):
        for content in (whole[:index], whole[:index] + bytes([whole[index] ^ 1 << bit]) + whole[index + 1 :]):
            path.write_bytes(content)
            assert cache.read(A) is None

    damage()
    (folder / f"{B}.kernel").write_bytes(whole)
    assert cache.read(B) is None


def test_a_reader_never_sees_half_an_entry(folder):
    contents = [bytes([number]) * 2**18 for number in range(4)]
    cache.write(A, contents[0])
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda data: cache.write(A, data) or cache.read(A), contents * 8)
    assert set(found) <= set(contents)


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file is in the way")
    cache.write(A, b"data")
    assert cache.read(A) is None
    assert folder.read_text() == "a file is in the way"


def test_the_least_recently_used_entries_are_evicted_and_no_other_file(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for key in (A, B):
        cache.write(key, bytes(1000))
    for name in ("notes.kernel", f"{C}.kernel.k1ll3d.tmp"):
        (folder / name).write_bytes(bytes(5000))
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    assert cache.read(A)
    cache.write(C, bytes(1000))
    assert sorted(os.listdir(folder)) == [f"{A}.kernel", f"{C}.kernel", "notes.kernel"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "/home/.cache/jbs"),
        ({"XDG_CACHE_HOME": "/fast"}, "/fast/jbs"),
        ({"XDG_CACHE_HOME": "/fast", "JBS_CACHE_DIR": "~/mine"}, "/home/mine"),
        ({"JBS_CACHE_DIR": ""}, "None"),
    ],
    ids=str,
)
def test_where_the_folder_is(monkeypatch, variables, expected):
    for name in ("JBS_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": "/home", **variables}.items():
        monkeypatch.setenv(name, value)
    assert str(cache.folder()) == expected


@pytest.mark.parametrize(
    "edited",
    ["jbs_kernels/common/gemm.py", "jbs/launch/patches/ptx_rewrite.py", "triton/__init__.py", "jax_triton/version.py"],
)
def test_the_fingerprint_follows_the_code_and_not_its_place(tmp_path, monkeypatch, edited):
    package = edited.split("/")[0]
    source = fingerprint.importlib.util.find_spec(package).submodule_search_locations[0]
    shutil.copytree(source, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__", "_C", "backends"))
    before = fingerprint.of_installed_code()
    monkeypatch.delitem(sys.modules, package, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert fingerprint.of_installed_code() == before
    with open(tmp_path / edited, "a") as file:
        file.write("\n")
    assert fingerprint.of_installed_code() != before
