"""The compile cache survives corruption and concurrent writers, and its key misses no input."""

import ast
import inspect
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pytest

import costtogo
from costtogo.runtime import compile_cache, kernels, source_digests, structs
from costtogo.runtime.compile_cache import compile_cached_cfunc, jit_cached

PACKAGE = Path(costtogo.__file__).parent
CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "random": lambda data: random.Random(0).randbytes(len(data)),
    # These bytes are machine code: the file still unpickles.
    "garbled": lambda data: data[: (i := data.index(b"\x7fELF") + 64)] + bytes(32) + data[i + 32 :],
}


def double(x):
    return 2 * x


def double_count(count: int) -> int:
    return 2 * count


class Counter(NamedTuple):
    tally_value: int


def double_counter(counter):
    return 2 * counter.tally_value


def call_dispatcher():
    return jit_cached()(double)(21)


def call_cfunc():
    return compile_cached_cfunc(double, numba.int64(numba.int64)).ctypes(21)


def call_kernel():
    return kernels._compile_kernel(double_count)((21,))


def call_generic_kernel():
    arguments = structs.PinnedStruct((Counter(21),))
    return structs._compile_entry_point(double_counter, arguments)(arguments.address)


@pytest.fixture
def read_cache(tmp_path, monkeypatch):
    """Return a function that maps each cache file to its inode, which a rewrite changes."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    numba.config.reload_config()
    yield lambda: {path: path.stat().st_ino for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.undo()
    numba.config.reload_config()


@pytest.mark.skipif(sys.platform != "linux", reason="looks for an ELF header")
@pytest.mark.parametrize("call", [call_dispatcher, call_cfunc, call_kernel, call_generic_kernel])
def test_a_corrupt_entry_is_rebuilt_and_then_reused(call, read_cache):
    assert call() == 42
    (path,) = read_cache()
    for corrupt in CORRUPTIONS.values():
        path.write_bytes(corrupt(path.read_bytes()))
        corrupted = read_cache()
        assert call() == 42
        assert (rebuilt := read_cache()) != corrupted
    assert call() == 42
    assert read_cache() == rebuilt


def test_an_entry_is_never_used_for_another_signature(read_cache):
    dispatcher = jit_cached()(double)
    assert (dispatcher(1), dispatcher(0.25)) == (2, 0.5)
    first, second = read_cache()
    shutil.copy(first, second)
    dispatcher = jit_cached()(double)
    assert (dispatcher(0.25), jit_cached()(double)(1)) == (0.5, 2)
    assert list(map(type, [dispatcher(0.25), jit_cached()(double)(1)])) == [float, int]


def test_concurrent_writers_lose_no_entry(tmp_path):
    barrier = threading.Barrier(4)

    def write_entries(writer_index):
        store = compile_cache.EntryStore(tmp_path / "f", "stamp")
        for round_index in range(20):
            barrier.wait(30)
            store.save((writer_index, round_index), writer_index)
            store.save("shared", [writer_index] * 10_000)
            assert len(set(store.load("shared"))) == 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_entries, range(4)))
    store = compile_cache.EntryStore(tmp_path / "f", "stamp")
    assert all(store.load((writer, n)) == writer for writer in range(4) for n in range(20))


def test_a_full_disk_does_not_prevent_compiling(read_cache, monkeypatch):
    def raise_os_error(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "replace", raise_os_error)
    assert call_dispatcher() == 42
    assert not read_cache()


@pytest.mark.parametrize("library", [np, compile_cache.llvmlite, numba])
def test_the_key_covers_library_versions(library, read_cache, monkeypatch):
    call_dispatcher()
    monkeypatch.setattr(library, "__version__", library.__version__ + ".post1")
    call_dispatcher()
    assert len(read_cache()) == 2


def test_the_import_scanner_agrees_with_the_parser():
    for path in PACKAGE.rglob("*.py"):
        source, expected = path.read_text("utf-8"), set()
        for node in ast.parse(source).body:
            if isinstance(node, ast.Import):
                expected |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    stem = PACKAGE.parent / name.replace(".", "/")
                    is_module = stem.is_dir() or stem.with_suffix(".py").is_file()
                    expected.add(name if is_module else node.module)
        expected = {name for name in expected if name.startswith("costtogo")}
        assert expected <= source_digests._find_imports(source), path


def test_the_key_of_each_kernel_covers_every_function_that_it_reaches():
    for kernel in kernels._kernels:
        covered = source_digests.find_dependencies(kernel.function.__module__)
        visited, pending = set(), [kernel.function]
        while pending:
            visited.add(function := pending.pop())
            assert function.__module__ in covered
            for value in map(function.__globals__.get, function.__code__.co_names):
                if inspect.isfunction(value) and value.__module__.startswith("costtogo"):
                    pending += {value} - visited


def test_an_edit_changes_the_digest_of_indirect_importers_only(tmp_path):
    (package := tmp_path / "costtogo" / "runtime").mkdir(parents=True)
    shutil.copy(source_digests.__file__, package)
    sources = {"a": "from costtogo.runtime import (\n    b,\n)", "c": "LIMIT = 1", "d": ""}
    sources |= {"b": "from costtogo.runtime.c import LIMIT", "__init__": "", "../__init__": ""}
    for name, source in sources.items():
        (package / f"{name}.py").write_text(source)

    def compute_digests(statement=""):
        program = f"from costtogo.runtime.source_digests import *\n{statement}\n"
        program += "print(*(digest_modules('costtogo.runtime.' + name) for name in 'ad'))"
        return subprocess.check_output([sys.executable, "-Bc", program], cwd=tmp_path).split()

    before = compute_digests()
    during = compute_digests(f"time.sleep(0.05); Path({str(package)!r}, 'c.py').write_text('')")
    after = compute_digests()
    assert len({before[0], during[0], after[0]}) == 3
    assert before[1] == after[1]
