"""The checkpoint file of a matrix-free solve, in the container of a .ctg file."""

from pathlib import Path
from typing import Any

import numpy as np

from costtogo.errors import ModelError
from costtogo.io.container import check_invariant, read_archive, write_archive
from costtogo.io.files import write_atomically

KIND = "solver checkpoint"


def write_solver_state(
    path: Path, fingerprint: str, scalars: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    """Replace `path` atomically. `fingerprint` identifies the model and the request."""
    try:
        with write_atomically(path) as stream:
            header = {"kind": KIND, "fingerprint": fingerprint, "scalars": scalars}
            write_archive(header, arrays, stream)
    except ModelError as error:
        raise ModelError(f"The checkpoint {path}: {error}.") from None


def read_solver_state(path: Path, fingerprint: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the scalars and arrays at `path`, which must have been written with `fingerprint`."""
    try:
        with read_archive(path) as (header, arrays):
            if header.get("kind") != KIND:
                raise ModelError("it is not the checkpoint of a solve. Choose another path")
            if header["fingerprint"] != fingerprint:
                raise ModelError(
                    "it belongs to another model: the code, data, objective or policy differs. "
                    "Choose another path, or delete the file"
                )
            check_invariant(isinstance(header["scalars"], dict), "scalars must be an object")
            return header["scalars"], arrays
    except ModelError as error:
        raise ModelError(f"The checkpoint {path}: {error}.") from None
