"""The devices by name. Only the requested one is imported."""

import pkgutil

from costtogo.frontend.jit.matrix_free.device import Device
from costtogo.runtime.process_group import ProcessGroup
from costtogo.runtime.validation import validate_choice

# Each is called with the process group.
_DEVICE_PATHS = {
    "cpu": "costtogo.frontend.jit.matrix_free.cpu_device:CpuDevice",
    "cuda": "costtogo.frontend.jit.cuda.device:CudaDevice",
}


def open_device(name: str, group: ProcessGroup) -> Device:
    """Return this rank's device of the kind `name`."""
    path = _DEVICE_PATHS[validate_choice(name, "device", tuple(_DEVICE_PATHS))]
    return pkgutil.resolve_name(path)(group)
