"""The container of a .ctg file: a ZIP file of header.json and of .npy arrays, without pickle."""

import contextlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from costtogo.errors import ModelError

VERSION = 1
# A kind of archive that the reader of version 1 lacks has a later version, which it then names.
MATRIX_FREE_KIND, MATRIX_FREE_VERSION = "matrix-free solution", 2
_CHUNK_BYTES = 2**22
MAX_BYTES, _MAX_HEADER_BYTES = 2**36, 2**30
# The exceptions that missing or ill-typed header entries cause.
_MALFORMED_HEADER_ERRORS = (
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
)


def write_archive(header: dict[str, Any], arrays: Mapping[str, Any], stream: IO[bytes]) -> None:
    """Write `header` as JSON and `arrays` uncompressed to `stream`. A None array is omitted."""
    header = {"format": "costtogo", "version": VERSION} | header
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo("header.json"), json.dumps(header), zipfile.ZIP_DEFLATED)
        for name, array in arrays.items():
            if array is not None:
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(
                        member, np.ascontiguousarray(array), allow_pickle=False
                    )


@contextlib.contextmanager
def read_archive(source: Path | bytes) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """Yield the header and the arrays of `source`.

    Errors from missing or ill-typed entries, in the block too, are reported as a corrupt file.
    """
    try:
        with zipfile.ZipFile(
            io.BytesIO(source) if isinstance(source, bytes) else source
        ) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ModelError(f"the archive contains more than {MAX_BYTES:,} bytes, the limit")
            if archive.getinfo("header.json").file_size > _MAX_HEADER_BYTES:
                raise ModelError(
                    f"header.json contains more than {_MAX_HEADER_BYTES:,} bytes, the limit; got "
                    f"{archive.getinfo('header.json').file_size:,}"
                )
            header = json.loads(archive.read("header.json"))
            version = MATRIX_FREE_VERSION if header.get("kind") == MATRIX_FREE_KIND else VERSION
            if header["format"] != "costtogo" or header["version"] != version:
                raise ModelError(
                    f"the archive has format version {header['version']!r:.20}, and this "
                    f"costtogo reads version {version}. Upgrade costtogo"
                )
            file_size = len(source) if isinstance(source, bytes) else source.stat().st_size
            names = [
                name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")
            ]
            arrays = {name: _read_array(archive, f"{name}.npy", file_size) for name in names}
        yield header, arrays
    except ModelError:
        raise
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError, *_MALFORMED_HEADER_ERRORS) as error:
        message = (
            getattr(error, "strerror", None)
            or f"the file is corrupt, truncated or not a .ctg archive ({error!s:.80})"
        )
        raise ModelError(f"cannot read it: {message}") from None


def _read_array(archive: zipfile.ZipFile, name: str, file_size: int) -> np.ndarray:
    """Read the member `name`. Compression is rejected, so the file size bounds the memory use."""
    if (member := archive.getinfo(name)).compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} is compressed")
    check_invariant(member.file_size <= file_size, f"{name} must fit in the file")
    with archive.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        check_invariant(dtype.kind in "iuf", f"{name} must have a numeric dtype, got {dtype}")
        data = np.empty(member.file_size - stream.tell(), np.uint8)
        for begin in range(0, data.size, _CHUNK_BYTES):
            chunk = data.data[begin : begin + _CHUNK_BYTES]
            chunk[:] = stream.read(len(chunk))
    data.flags.writeable = False
    return data.view(dtype).reshape(shape)


def check_invariant(condition: Any, description: str) -> None:
    """Raise ValueError with `description` of the expected property unless `condition` is true."""
    if not condition:
        raise ValueError(f"check failed: {description}")


def is_index_array(indices: np.ndarray, start: int, stop: int) -> bool:
    """Return whether `indices` is a one-dimensional integer array with values in [start, stop)."""
    return (
        indices.dtype.kind in "iu"
        and indices.ndim == 1
        and bool(np.all((start <= indices) & (indices < stop)))
    )
