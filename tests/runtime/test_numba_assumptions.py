"""The package's assumptions about Numba, and its use of only public imports."""

import ast
import gc
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import pytest

import costtogo
from costtogo.runtime.intrinsics import borrow_arrays, make_value_reader
from costtogo.runtime.keep_alive import pin_value
from costtogo.runtime.structs import generic_kernel


class Mixed(NamedTuple):
    frozen: np.ndarray
    flag: bool
    matrix: np.ndarray
    strided: np.ndarray
    pair: tuple
    word: str


def make_mixed():
    frozen, matrix = np.arange(3), np.arange(6.0).reshape(2, 3)
    frozen.flags.writeable = False
    return Mixed(frozen, True, matrix, matrix[:, 1], (np.ones(2), np.ones(3)), "ab" * len(frozen))


@numba.njit
def summarize_mixed(m):
    m.matrix[0, 0] = 9
    return m.frozen.sum(), m.flag, m.matrix[1, 0], m.strided.sum(), len(m.pair[1]), m.word[1:4]


SUMMARY = 3, True, 3.0, 5.0, 3, "bab"


def test_a_borrowed_value_is_the_same_value_and_no_reference_is_left():
    run, value = numba.njit(lambda m: summarize_mixed(borrow_arrays(m))), make_mixed()
    assert run(value) == SUMMARY and value.matrix[0, 0] == 9
    gc.collect()
    before = list(map(sys.getrefcount, value[2:]))
    run(value)
    assert list(map(sys.getrefcount, value[2:])) == before


def test_a_borrowed_array_stays_read_only():
    @numba.njit
    def write_first_item(m):
        borrow_arrays(m).frozen[0] = 1

    with pytest.raises(numba.TypingError):
        write_first_item(make_mixed())


def test_a_pinned_value_lives_as_long_as_its_owner():
    pin, value = numba.njit(lambda m: pin_value(borrow_arrays(m))), make_mixed()
    read = make_value_reader(numba.typeof(value))
    run = numba.njit(lambda address: summarize_mixed(read(address)))
    pin(value)
    gc.collect()
    initial_count = sys.getrefcount(value.word)
    owner = pin(value)
    assert run(owner[0].ctypes.data) == SUMMARY
    pinned_count = sys.getrefcount(value.word)
    del owner
    final_count = sys.getrefcount(value.word)
    assert pinned_count > initial_count == final_count


class Sampler(NamedTuple):
    rng: Any
    samples: np.ndarray
    is_doubled: bool
    shape: float

    def sample_row(self, row: int) -> None:
        self.samples[row, 0] = self.rng.random() * (2 if self.is_doubled else 1)
        self.samples[row, 1] = self.rng.standard_normal()
        self.samples[row, 2] = self.rng.beta(self.shape, 3.0)


@generic_kernel
def sample_rows(sampler):
    for row in range(len(sampler.samples)):
        sampler.sample_row(row)


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_compiled_generator_matches_numpy_and_advances_its_stream(bits):
    rng, reference_rng = np.random.Generator(bits(5)), np.random.Generator(bits(5))
    sample_rows(Sampler(rng, samples := np.zeros((500, 3)), True, 1.5))
    expected = [
        [2 * reference_rng.random(), reference_rng.normal(), reference_rng.beta(1.5, 3)]
        for _ in samples
    ]
    np.testing.assert_allclose(samples, expected, rtol=1e-14)
    assert rng.random() == reference_rng.random()


def list_imported_names():
    for path in Path(costtogo.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (f"{package}{alias.name}" for alias in node.names)


def test_nothing_private_is_imported_from_another_package():
    foreign = {name for name in list_imported_names() if not name.startswith("costtogo")}
    assert "numba.extending.intrinsic" in foreign
    private = {name for name in foreign if "._" in name or ".core." in f"{name}."}
    # Cache storage has no public interface. test_compile_cache.py guards these.
    expected = {f"numba.core.{name}" for name in ("caching", "ccallback", "serialize")}
    # Extensions of the GPU compiler emit MLIR through its bindings. test_cuda.py guards these.
    dialects = "arith", "builtin", "func", "llvm", "math", "memref", "nvvm"
    bindings = "ir", *(f"dialects.{name}" for name in dialects)
    assert private == expected | {f"numba_cuda_mlir._mlir.{name}" for name in bindings}
