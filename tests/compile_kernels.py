"""Fill the kernel cache before a test run, whose workers would otherwise each compile them."""

import importlib
import pkgutil

from costtogo.runtime import kernels

PACKAGES = ["model", "frontend", "builder", "solvers", "io"]

if __name__ == "__main__":
    for name in PACKAGES:
        package = importlib.import_module(f"costtogo.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    for name in PACKAGES:
        kernels.compile_kernels(("costtogo", name))
