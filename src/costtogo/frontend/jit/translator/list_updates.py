"""Scalar replacement: update a short list of numbers without allocating it.

Such a list is stored as a tuple. If one local variable holds the only reference to it, an update
is equivalent to binding that variable to a new tuple. Any other update restarts translation with a
Numba list for the list's sites, as in `sequences`.
"""

import ast
from collections.abc import Generator
from dataclasses import dataclass, field, replace

from costtogo.frontend.jit.translator import iteration, list_values, operators
from costtogo.frontend.jit.translator.conversion import read_item
from costtogo.frontend.jit.translator.expressions import OPERATORS, Evaluator
from costtogo.frontend.jit.translator.iteration import Indexed, LoopOptions
from costtogo.frontend.jit.translator.list_aliases import UNKNOWN, find_operand_types, may_refer_to
from costtogo.frontend.jit.translator.list_values import (
    is_short_sequence,
    is_value_list,
    require_heap,
)
from costtogo.frontend.jit.translator.scopes import find_assigned_names, walk_scope
from costtogo.frontend.jit.translator.statements import Executor
from costtogo.frontend.jit.translator.types import NEVER, UNBOUND, Iterator, Restart, Type
from costtogo.frontend.jit.translator.values import Value, make_constant, make_tuple

_UPDATE_METHODS = frozenset(["append", "extend", "insert", "pop", "reverse"])


@dataclass(frozen=True)
class ListUpdateExecutor(Executor):
    """An executor that tracks the references to lists from outside the local variables."""

    # The function's arguments, the iterables of enclosing loops, and a value that is being unpacked
    held_types: tuple[Type, ...]
    cached_types: list[Type]  # the results of cached functions, shared by the whole module
    # What the temporaries of the current statement may refer to
    operand_types: dict[ast.AST, Type] = field(default_factory=dict)

    def execute_statements(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            operand_types: dict[ast.AST, Type] = {node: UNKNOWN}
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return):
                operand_types = find_operand_types(self.builder, self.scope, node)
            Executor.execute_statements(replace(self, operand_types=operand_types), [node])

    def _hold_types(self, *types: Type) -> "ListUpdateExecutor":
        return replace(self, held_types=(*self.held_types, *types))

    def _get_variable(self, name: str) -> Value:
        return self.builder.variables.get(self.scope.variables.get(name, "")) or Value(UNBOUND)

    def _holds_value_list(self, name: str) -> bool:
        return is_value_list(self._get_variable(name).type)

    def _rebind_list(self, name: str, old: Value, items: list[Value]) -> None:
        """Replace the items of the list `old`, if `name` is still the only reference to it."""
        builder, variable = self.builder, self.scope.variables[name]
        new = make_tuple(items, list, old.type.sites)
        other_types = [value.type for key, value in builder.variables.items() if key != variable]
        if (
            builder.variables[variable] is not old
            or not is_value_list(new.type)
            or may_refer_to([*other_types, *self.held_types, *self.cached_types], old.type.sites)
        ):
            raise require_heap(old)
        builder.variables[variable] = new

    def _evaluate_index(self, sequence: Value, target: ast.Subscript) -> Value:
        index = self.evaluate_subscripts(target)
        if len(index) > 1 or isinstance(index[0], list):
            raise require_heap(sequence)
        return index[0]

    def assign_target(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Subscript(value=ast.Name(id=name)) if self._holds_value_list(name):
                index = self._evaluate_index(old := self._get_variable(name), target)
                items = list_values.replace_item(self.builder, old, index, value)
                self._rebind_list(name, old, items)
            case _:
                Executor.assign_target(self._hold_types(value.type), target, value)

    def _execute_AugAssign(self, node: ast.AugAssign) -> None:
        builder, function = self.builder, OPERATORS[type(node.op)]
        match node.target:
            case ast.Subscript(value=ast.Name(id=name)) if self._holds_value_list(name):
                index = self._evaluate_index(old := self._get_variable(name), node.target)
                item = operators.read_subscript(builder, old, [index])
                item = operators.apply_binary(builder, function, item, self.evaluate(node.value))
                self._rebind_list(name, old, list_values.replace_item(builder, old, index, item))
            case ast.Name(id=name) if isinstance(node.op, ast.Add) and self._holds_value_list(name):
                old, operand = self._get_variable(name), self.evaluate(node.value)
                items, _ = list_values.call_method(builder, old, "extend", [operand])
                self._rebind_list(name, old, items)
            case _:
                super()._execute_AugAssign(node)

    def _evaluate_Call(self, node: ast.Call) -> Value:
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method), keywords=[]):
                if method in _UPDATE_METHODS and self._holds_value_list(name):
                    return self._call_update_method(node, name, method)
        return super()._evaluate_Call(node)

    def _call_update_method(self, node: ast.Call, name: str, method: str) -> Value:
        old, arguments = self._get_variable(name), self._evaluate_elements(node.args)
        items, result = list_values.call_method(self.builder, old, method, arguments)
        consumed_nodes = set(ast.walk(node))
        pending_types = [t for key, t in self.operand_types.items() if key not in consumed_nodes]
        self._hold_types(*pending_types)._rebind_list(name, old, items)
        return result

    def _evaluate_GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp | ast.DictComp) -> Value:
        """An update inside a comprehension needs a Numba list, which the base class gives it."""
        return Evaluator(self.builder, self.scope)._evaluate_GeneratorExp(node)

    def _execute_For(self, node: ast.For) -> None:
        """Unroll a short loop that updates a sequence: its indices and lengths become constants."""
        builder, rolled_key = self.builder, (node, "rolled")
        updated_names = {
            name
            for name in _find_updated_names(node.body)
            if is_short_sequence(self._get_variable(name).type)
        }
        rebound_names = set(find_assigned_names([node]))
        live_names = set(filter(self._holds_value_list, updated_names - rebound_names))
        is_unrollable = bool(updated_names) and rolled_key not in builder.hints
        iterable, held_types = self.enter_loop_header(node)._evaluate_iterable(
            node.iter, live_names, is_unrollable
        )
        is_indexed = not isinstance(iterable.type, Iterator) or isinstance(
            iterable.type.source, Indexed
        )
        if is_unrollable := is_unrollable and is_indexed:
            indexed = iteration.get_indexed(builder, iterable)
            iterable, length = iteration.make_iterator(indexed), indexed.length.constant
            is_unrollable = length is not None and length <= iteration.get_unroll_limit(builder)

        def run_iteration(item: Value) -> None:
            held_types.append(item.type)  # the iterable may still contain any earlier item
            self._hold_types(*held_types).execute_iteration(node, item)
            types = [self._get_variable(name).type for name in updated_names]
            if is_unrollable and not all(map(is_short_sequence, types)):
                raise Restart([rolled_key], NEVER)

        self.emit_for_loop(node, iterable, run_iteration, LoopOptions(unroll=is_unrollable))

    def _evaluate_iterable(
        self, node: ast.expr, live_names: set[str], should_specialize: bool
    ) -> tuple[Value, list[Type]]:
        """Return the iterable of a loop, and the types of the values that it refers to.

        A list in `live_names` is read from its variable at each iteration, so it is not an alias.
        """
        builder, function = self.builder, self._find_iterator_class(node)
        match node:
            case ast.Name(id=name) if name in live_names:
                return iteration.make_iterator(self._index_variable(name)), []
            case ast.Call(args=[ast.Name(id=name)], keywords=[]) if (
                function is reversed and name in live_names
            ):
                indexed = iteration.reverse_indexed(builder, self._index_variable(name))
                return iteration.make_iterator(indexed), []
            case ast.Call(func=callee, args=arguments) if function:
                parts = [
                    self._evaluate_iterable(argument, live_names, should_specialize)
                    for argument in arguments
                ]
                keywords = {str(part.arg): self.evaluate(part.value) for part in node.keywords}
                iterable = builder.module.call_function(
                    builder, self.evaluate(callee), [value for value, _ in parts], keywords
                )
                held_types = [type_ for _, types in parts for type_ in types]
                return iterable, [*held_types, *(value.type for value in keywords.values())]
        operand_types = list(find_operand_types(builder, self.scope, node).values())
        if not isinstance((iterable := self.evaluate(node)).type, Iterator):
            if should_specialize:
                limit = iteration.get_unroll_limit(builder)
                iterable = iteration.specialize_range(builder, iterable, limit)
            return iterable, [iterable.type]
        is_lazy = any(isinstance(child, ast.GeneratorExp | ast.Lambda) for child in ast.walk(node))
        return iterable, [UNKNOWN] if is_lazy else operand_types

    def _find_iterator_class(self, node: ast.expr) -> type | None:
        """Return `enumerate`, `reversed` or `zip` if `node` calls it, without `*` or `:=`."""
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return None
        if node.func.id in self.scope.variables or any(
            isinstance(child, ast.Starred | ast.NamedExpr) for child in ast.walk(node)
        ):
            return None
        callee = getattr(self.evaluate(node.func).type, "value", None)
        return next((cls for cls in (enumerate, reversed, zip) if cls is callee), None)

    def _index_variable(self, name: str) -> Indexed:
        """Return a view of the list in `name` that sees later updates of its items."""
        initial = self._get_variable(name)
        length = len(initial.type.items)

        def get_current() -> Value:
            current = self._get_variable(name)
            if not is_value_list(current.type) or len(current.type.items) != length:
                raise require_heap(initial)
            return current

        return Indexed(
            make_constant(length),
            lambda index: read_item(self.builder, get_current(), index),
            check_length=get_current,
        )


def _find_updated_names(statements: list[ast.stmt]) -> Generator[str]:
    """Yield the variables that `statements` update in place or rebind to a longer sequence."""
    for node in walk_scope(statements):
        match node:
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id=name), attr=method) if method in _UPDATE_METHODS:
                yield name
            case ast.AugAssign(target=ast.Name(id=name), op=ast.Add()):
                yield name
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if _is_extension_of(
                value, name
            ):
                yield name


def _is_extension_of(node: ast.expr, name: str) -> bool:
    """Return True for `(*name, item)`, `name + (item,)` and the like."""
    match node:
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            return any(
                isinstance(p, ast.Starred) and _is_extension_of(p.value, name) for p in parts
            )
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _is_extension_of(left, name) or _is_extension_of(right, name)
    return isinstance(node, ast.Name) and node.id == name
