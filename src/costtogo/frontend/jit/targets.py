"""The devices for which a generated module can be compiled."""

from typing import NamedTuple


class Target(NamedTuple):
    """A device, and the source that defines a generated module's decorators for it.

    `decorators` must define `_inline` and `_jitable(**options)` for functions that compiled code
    calls, and `_jit_cached(**options)` for those that Python calls. `check_removal` may follow
    it, and makes the translated functions skip their run-time checks.
    """

    name: str
    decorators: str
    check_removal: str = ""
    refusals: tuple[tuple[str, str], ...] = ()  # (pattern of generated code, reason)


CPU = Target(
    "cpu",
    """\
from numba.extending import register_jitable as _jitable
from costtogo.runtime.compile_cache import jit_cached as _jit_cached

_inline = _jitable(forceinline=True, no_cfunc_wrapper=True)
""",
    """\
from costtogo.frontend.jit.matrix_free.cpu_primitives import inline_unchecked as _inline
from costtogo.frontend.jit.matrix_free.cpu_primitives import remove_checks as _remove_checks

_checked, _containers = _remove_checks(_checked), _remove_checks(_containers)
""",
)
