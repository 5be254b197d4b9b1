"""Generate the statements of one function, and track its variables through branches and loops.

A user's variable is bound to a `Value`. Where paths meet with different values, a new variable of
the joined type is assigned on each path, as a phi node is in SSA form.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Protocol

from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.captures import CapturedValues
from costtogo.frontend.jit.translator.conversion import convert_value, get_present
from costtogo.frontend.jit.translator.types import NONE, UNBOUND, Optional, Static, Type, join_types
from costtogo.frontend.jit.translator.values import NONE_VALUE, Value, check_storable, make_value

_MAX_LOOP_PASSES = 20
_GENERATED_NAME = re.compile(r"\bv\d+\b")
type Variables = dict[str, Value]
type SourceLine = tuple[CodeType, int]


class Unreachable(Exception):
    """Control does not pass the last generated statement."""


@dataclass
class Block:
    """Statements under `header`. A dict is a parallel assignment, {target: source}."""

    header: str = ""
    lines: list["str | dict[str, str] | Block"] = field(default_factory=list)


@dataclass
class Path:
    """The end of a control-flow path, to which statements can still be added."""

    block: Block
    variables: Variables


@dataclass
class Loop:
    """The control-flow paths that leave a loop body by `break` or `continue`."""

    breaks: list[Path] = field(default_factory=list)
    continues: list[Path] = field(default_factory=list)


class Module(Protocol):
    """What the functions of one generated module share."""

    captured_values: CapturedValues
    hints: dict[Hashable, Type]  # for each site of a mutable container, the type of its items

    def call_function(
        self, builder: "Builder", callee: Value, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value:
        """Emit a call of `callee`, and return its result."""


class Builder:
    """Emits the statements of one generated function, and tracks its variables."""

    def __init__(self, module: Module) -> None:
        self.module, self.captured_values, self.hints = module, module.captured_values, module.hints
        self.block = self._root = Block()
        self.variables: Variables = {}
        self.loops: list[Loop] = []
        self.site: Hashable = None  # the syntax node that is being translated
        self.source_line: SourceLine | None = None  # that of `site`
        self.source_lines: dict[str, SourceLine | None] = {}  # by generated statement
        self.copy_count = 1  # the product of the lengths of the enclosing unrolled loops
        self._counter = itertools.count()

    def make_name(self) -> str:
        """Return an unused variable name."""
        return f"v{next(self._counter)}"

    def emit_statement(self, statement: str) -> None:
        """Append `statement` to the current block."""
        self.block.lines.append(statement)
        self.source_lines.setdefault(statement, self.source_line)

    def assign_result(self, code: str, type_: Type) -> Value:
        """Evaluate `code` here, and return its result."""
        self.emit_statement(f"{(name := self.make_name())} = {code}")
        return make_value(type_, name)

    def call_function(self, callee: Value, *arguments: Value) -> Value:
        """Emit a call of `callee` with positional `arguments`."""
        return self.module.call_function(self, callee, list(arguments), {})

    def require_exact_types(self) -> None:
        """Translate again, with the class of each number in the data, unless that is the case."""
        if not self.captured_values.is_exact:
            raise UncompilableError("its result depends on the classes of its data.")

    def require_condition(self, condition: str) -> None:
        """Emit a run-time check that falls back to the interpreter if `condition` is false."""
        self.emit_statement(f"_checked.require({condition})")

    def fall_back(self) -> Unreachable:
        """Emit an interpreter fallback. Return `Unreachable` for the caller to raise."""
        self.emit_statement("raise _InterpreterFallback")
        return Unreachable()

    def unwrap_optional(self, value: Value, absent: Static = NONE) -> Value:
        """Return `value` for an operation that Python rejects if the value is `absent`."""
        if value.type == absent:
            raise self.fall_back()
        if isinstance(value.type, Optional) and value.type.absent == absent:
            self.require_condition(f"{value.code}[0]")
            return get_present(value)
        return value

    @staticmethod
    def check_defined(value: Value) -> Value:
        """Raise the error of a variable whose types on different paths have no join."""
        if isinstance(value.type, Static) and isinstance(value.type.value, UncompilableError):
            raise UncompilableError(str(value.type.value))
        return value

    def reserve_block(self, header: str = "") -> Block:
        """Return an empty block here, to be filled when more is known."""
        self.block.lines.append(block := Block(header))
        return block

    @contextlib.contextmanager
    def enter_block(self, block: Block) -> Iterator[Block]:
        """Emit the statements of the `with` body into `block`."""
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def nest_block(self, header: str) -> contextlib.AbstractContextManager[Block]:
        """Return a context in which statements are emitted under `header`."""
        return self.enter_block(self.reserve_block(header))

    def end_path(self) -> Path:
        """Return the current path: a block reserved at its end, and its variables."""
        return Path(self.reserve_block(), dict(self.variables))

    def emit_jump(self, statement: str) -> Unreachable:
        """Generate `break` or `continue`. Raise the result."""
        loop = self.loops[-1]
        (loop.breaks if statement == "break" else loop.continues).append(self.end_path())
        self.emit_statement(statement)
        return Unreachable()

    def leave_loop(self) -> None:
        """Emit `break`, and raise the exception that ends the current path."""
        raise self.emit_jump("break")

    def emit_branch(
        self,
        condition: Value,
        if_true: Callable[[], Value | None],
        if_false: Callable[[], Value | None] = lambda: None,
    ) -> Value:
        """Generate an `if` on a bool. Return the result of the branch that is taken."""
        if condition.constant is not None:
            return (if_true if condition.constant else if_false)() or NONE_VALUE
        before, paths, result = self.variables, [], self.make_name()
        for header, generate in ((f"if {condition.code}:", if_true), ("else:", if_false)):
            self.variables = dict(before)
            with self.nest_block(header), contextlib.suppress(Unreachable):
                value = check_storable(generate() or NONE_VALUE)
                self.variables[f"%{result}"] = value
                paths.append(self.end_path())
        self._merge_paths(paths)
        return self.check_defined(self.variables.pop(f"%{result}"))

    def emit_loop(
        self, header: str, body: Callable[[], Any], on_exit: Callable[[], Any] | None = None
    ) -> None:
        """Generate a loop. `on_exit` generates its `else`; `while True` has no such exit."""
        entry, carried = self.end_path(), dict[str, Value]()
        for _ in range(_MAX_LOOP_PASSES):
            self.variables, loop, block = entry.variables | carried, Loop(), Block(header)
            start = Path(block, dict(self.variables))
            self.loops.append(loop)
            with self.enter_block(block), contextlib.suppress(Unreachable):
                body()
                loop.continues.append(self.end_path())
            self.loops.pop()
            changed = _join_variables([start, *loop.continues])
            if all(name in carried and carried[name].type == t for name, t in changed.items()):
                break
            carried |= {name: make_value(t, self.make_name()) for name, t in changed.items()}
        else:
            raise UncompilableError("the type of a variable keeps changing in this loop.")
        for path in (entry, *loop.continues):
            self._assign_variables(path, carried)
        self.block.lines.append(block)
        self.variables, exits = start.variables, loop.breaks
        if header != "while True:":
            with self.nest_block("else:" if exits else ""), contextlib.suppress(Unreachable):
                if on_exit:
                    on_exit()
                exits = [*exits, self.end_path()]
        self._merge_paths(exits)

    def _merge_paths(self, paths: list[Path]) -> None:
        if not paths:
            raise Unreachable
        joined = _join_variables(paths)
        merged = {name: make_value(type_, self.make_name()) for name, type_ in joined.items()}
        for path in paths:
            self._assign_variables(path, merged)
        self.variables = paths[0].variables | merged

    def _assign_variables(self, path: Path, targets: Variables) -> None:
        with self.enter_block(path.block):
            moves = {
                target.code: convert_value(self, _get_binding(path, name), target.type).code
                for name, target in targets.items()
                if not isinstance(target.type, Static)
            }
            path.block.lines.append({t: source for t, source in moves.items() if t != source})

    def render_lines(self) -> list[str]:
        """Return the generated lines, indented once, without assignments that nothing reads."""
        sources: dict[str, list[str]] = {}
        pending: list[str] = []
        for line in _walk_lines(self._root):
            if isinstance(line, dict):
                for target, source in line.items():
                    sources.setdefault(target, []).extend(_GENERATED_NAME.findall(source))
            else:
                pending += _GENERATED_NAME.findall(line)
        live = set()
        while pending:
            live.add(name := pending.pop())
            pending += sources.pop(name, [])
        return _render_block(self._root, live, "    ") or ["    pass"]


def _get_binding(path: Path, name: str) -> Value:
    return path.variables.get(name) or Value(UNBOUND)


def _join_variables(paths: list[Path]) -> dict[str, Type]:
    """Return the joined type of each variable that differs between `paths`."""
    joined: dict[str, Type] = {}
    for name in dict.fromkeys(name for path in paths for name in path.variables):
        values = [_get_binding(path, name) for path in paths]
        if any(value is not values[0] and value != values[0] for value in values):
            try:
                joined[name] = join_types(*(Builder.check_defined(value).type for value in values))
            except UncompilableError as conflict:  # an error only if the variable is read
                joined[name] = Static("conflict", conflict)
    return joined


def _walk_lines(block: Block) -> Iterator[str | dict[str, str]]:
    yield block.header
    for line in block.lines:
        yield from _walk_lines(line) if isinstance(line, Block) else [line]


def _render_block(block: Block, live: set[str], indent: str) -> list[str]:
    lines = []
    for line in block.lines:
        if isinstance(line, str):
            lines.append(indent + line)
        elif isinstance(line, dict):
            if targets := [target for target in line if target in live]:
                sources = ", ".join(line[target] for target in targets)
                lines.append(f"{indent}{', '.join(targets)} = {sources}")
        elif not line.header:
            lines += _render_block(line, live, indent)
        elif (body := _render_block(line, live, indent + "    ")) or line.header != "else:":
            lines += [indent + line.header, *(body or [f"{indent}    pass"])]
    return lines
