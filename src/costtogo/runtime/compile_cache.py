"""Numba's disk cache, with a storage format that survives corruption and concurrent writers.

Numba maps signatures to numbered data files through an unlocked index, and verifies neither file.
Here each signature has one file, named by its key, checksummed and replaced atomically. With no
shared index, no lock is needed.

Numba has no public interface for cache storage, so this module alone uses its internals.
`tests/runtime/test_compile_cache.py` guards them.
"""

import contextlib
import hashlib
import pickle
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, ccallback, serialize

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def jit_cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `numba.njit(cache=True, **options)`."""

    def compile_function(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        _enable_cache(dispatcher, function)
        return dispatcher

    return compile_function


def compile_cached_cfunc(function: Callable[..., Any], signature: Any) -> Any:
    """Compile `function` like `numba.cfunc(signature, cache=True)`."""
    callback = ccallback.CFunc(function, (signature.args, signature.return_type), {}, {})
    _enable_cache(callback, function)
    callback.compile()
    return callback


def get_toolchain_versions() -> tuple:
    """Return the versions and settings, besides the source, that determine the machine code."""
    settings = [str(getattr(numba.config, name)) for name in ("BOUNDSCHECK", "OPT")]
    return sys.version, numba.__version__, llvmlite.__version__, np.__version__, *settings


def _enable_cache(compiler: Any, function: Callable[..., Any]) -> None:
    with contextlib.suppress(RuntimeError):  # no writable cache directory
        compiler._cache = _VerifiedCache(function)


class _VerifiedCache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        prefix = Path(self.cache_path, self._impl.filename_base)
        self._cache_file: Any = EntryStore(prefix, self._impl.locator.get_source_stamp())


class EntryStore:
    """The `load` and `save` of Numba's `IndexDataCacheFile`, with one file for each key."""

    def __init__(self, path_prefix: Path, source_stamp: Any) -> None:
        self._path_prefix, self._stamp = path_prefix, (source_stamp, get_toolchain_versions())

    def _get_path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr((self._stamp, key)).encode()).hexdigest()
        return Path(f"{self._path_prefix}.{digest[:16]}.nbc")

    def load(self, key: Any) -> Any:
        """Return the entry for `key`, or None if it is missing, corrupt or another key's."""
        with contextlib.suppress(Exception):  # unpickling may raise any exception type
            path = self._get_path(key)
            contents = memoryview(path.read_bytes())
            checksum, payload = contents[:_CHECKSUM_SIZE], contents[_CHECKSUM_SIZE:]
            if checksum == _compute_checksum(path, payload):
                stored_key, data = pickle.loads(payload)
                # Distinct types may have one repr, such as named tuples with one name.
                return data if stored_key == key else None
        return None

    def save(self, key: Any, data: Any) -> None:
        """Store the entry. A full or read-only disk only costs a later compilation."""
        path, payload = self._get_path(key), serialize.dumps((key, data))
        temporary_path = path.with_name(f"{secrets.token_hex(8)}.tmp")
        with contextlib.suppress(OSError):
            try:
                temporary_path.write_bytes(_compute_checksum(path, payload) + payload)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)


def _compute_checksum(path: Path, payload: bytes | memoryview) -> bytes:
    """Include the file name, so that an intact entry is invalid under any other name."""
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(payload)
    return checksum.digest()
