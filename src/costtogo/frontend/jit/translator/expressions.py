"""The expressions that compile: one method for each type of syntax node."""

import ast
import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.captures import Reference
from costtogo.frontend.jit.source_inspection import format_location
from costtogo.frontend.jit.translator import (
    comparisons,
    iteration,
    library,
    mappings,
    operators,
    scalars,
    sequences,
)
from costtogo.frontend.jit.translator.arrays import Subscript
from costtogo.frontend.jit.translator.builder import Builder
from costtogo.frontend.jit.translator.captures import capture_attribute, capture_value
from costtogo.frontend.jit.translator.collector import Collector
from costtogo.frontend.jit.translator.iteration import LoopOptions, Stream
from costtogo.frontend.jit.translator.scopes import Scope, find_assigned_names
from costtogo.frontend.jit.translator.types import Static, Tuple, describe_type
from costtogo.frontend.jit.translator.values import (
    NONE_VALUE,
    Value,
    check_persistent,
    get_items,
    make_constant,
    make_tuple,
)

OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ADVICE = {
    ast.Set: "a set would have another order in compiled code. Use a tuple or list.",
    ast.Global: "`global` does not compile.",
    ast.Nonlocal: "`nonlocal` does not compile.",
}
_ADVICE[ast.SetComp] = _ADVICE[ast.Set]


@dataclass(frozen=True)
class Evaluator:
    """Translates expressions in `scope`, and emits their code through `builder`."""

    builder: Builder
    scope: Scope

    @contextlib.contextmanager
    def locate_node(self, node: Any) -> Iterator[None]:
        """Make `node` the site of new containers, and the location of errors."""
        builder, source_line = self.builder, (self.scope.function.__code__, node.lineno)
        outer = builder.site, builder.source_line
        builder.site, builder.source_line = node, source_line
        try:
            yield
        except UncompilableError as reason:
            if "\n" in str(reason):
                raise
            raise UncompilableError(f"{reason}\n{format_location(*source_line)}") from None
        finally:
            builder.site, builder.source_line = outer

    def find_rule(self, prefix: str, node: ast.AST) -> Any:
        """Return the method named `prefix` plus the class of `node`, or reject the node."""
        if rule := getattr(self, f"{prefix}_{type(node).__name__}", None):
            return rule
        default = f"`{type(node).__name__.lower()}` does not compile."
        raise UncompilableError(_ADVICE.get(type(node), default))

    def evaluate(self, node: ast.expr | None) -> Value:
        """Translate the expression `node`. A missing expression is None."""
        if node is None:
            return NONE_VALUE
        with self.locate_node(node):
            return self.find_rule("_evaluate", node)(node)

    def test_condition(self, node: ast.expr) -> Value:
        """Return `bool(node)`. The operands of `and` and `or` then need no common type."""
        if isinstance(node, ast.BoolOp):
            return self._combine_operands(node, node.values, self.test_condition)
        with self.locate_node(node):
            return comparisons.get_truth(self.builder, self.evaluate(node))

    def _evaluate_Constant(self, node: ast.Constant) -> Value:
        return make_constant(node.value)

    def _evaluate_Name(self, node: ast.Name) -> Value:
        return self.scope.load_variable(self.builder, node.id)

    def _evaluate_NamedExpr(self, node: ast.NamedExpr) -> Value:
        self.scope.store_variable(
            self.builder, node.target.id, value := check_persistent(self.evaluate(node.value))
        )
        return value

    def _evaluate_Lambda(self, node: ast.Lambda) -> Value:
        return self.scope.make_closure(self.builder, node)

    def _evaluate_Attribute(self, node: ast.Attribute) -> Value:
        return self._read_attribute(
            self.builder.unwrap_optional(self.evaluate(node.value)), node.attr
        )

    def _read_attribute(self, owner: Value, name: str) -> Value:
        if name.startswith("__") and not name.endswith("__"):
            raise UncompilableError(
                f"the private name {name} does not compile. Use one underscore."
            )
        if isinstance(owner.type, Static) and owner.type.reference:
            return capture_attribute(self.builder.captured_values, owner.type.reference, name)
        if isinstance(owner.type, Tuple) and name in getattr(owner.type.cls, "_fields", ()):
            return get_items(owner)[owner.type.cls._fields.index(name)]
        if isinstance(self._find_member(owner, name), property):
            return self.builder.call_function(self._capture_member(owner, name, "fget"), owner)
        return library.read_attribute(self.builder, owner, name)

    def _find_member(self, owner: Value, name: str) -> Any:
        """Return what the class of a named tuple defines under `name`, or None."""
        is_named = isinstance(owner.type, Tuple) and hasattr(owner.type.cls, "_fields")
        return inspect.getattr_static(owner.type.cls, name, None) if is_named else None

    def _capture_member(self, owner: Value, name: str, *path: str) -> Value:
        getter = operator.attrgetter(".".join([name, *path]))
        reference = Reference((owner.type.cls, name), lambda _: getter(owner.type.cls))
        return capture_value(self.builder.captured_values, reference)

    def _evaluate_Subscript(self, node: ast.Subscript) -> Value:
        container = self.evaluate(node.value)
        return operators.read_subscript(self.builder, container, self.evaluate_subscripts(node))

    def evaluate_subscripts(self, node: ast.Subscript) -> list[Subscript]:
        """Translate the indices of `node`. A slice becomes [lower, upper, step]."""
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if not any(isinstance(part, ast.Slice) for part in parts):
            return [self.evaluate(node.slice)]
        return [
            [self.evaluate(bound) for bound in (part.lower, part.upper, part.step)]
            if isinstance(part, ast.Slice)
            else self.evaluate(part)
            for part in parts
        ]

    def _evaluate_BinOp(self, node: ast.BinOp) -> Value:
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        return operators.apply_binary(self.builder, OPERATORS[type(node.op)], left, right)

    def _evaluate_UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return scalars.negate_condition(self.builder, self.test_condition(node.operand))
        operand = self.evaluate(node.operand)
        return operators.apply_unary(self.builder, OPERATORS[type(node.op)], operand)

    def _evaluate_BoolOp(self, node: ast.BoolOp) -> Value:
        return self._combine_operands(node, node.values, self.evaluate)

    def _combine_operands(self, node: ast.BoolOp, operands: list[ast.expr], evaluate: Any) -> Value:
        first = evaluate(operands[0])
        if len(operands) == 1:
            return first
        truth = comparisons.get_truth(self.builder, first)
        evaluate_rest = functools.partial(self._combine_operands, node, operands[1:], evaluate)
        if isinstance(node.op, ast.And):
            return self.builder.emit_branch(truth, evaluate_rest, lambda: first)
        return self.builder.emit_branch(
            truth, lambda: self.builder.unwrap_optional(first), evaluate_rest
        )

    def _evaluate_IfExp(self, node: ast.IfExp) -> Value:
        return self.select_branch(node, self.evaluate)

    def select_branch(self, node: ast.IfExp, handle: Callable[[ast.expr], Any]) -> Value:
        """Translate a conditional expression, applying `handle` to each branch."""
        return self.builder.emit_branch(
            self.test_condition(node.test), lambda: handle(node.body), lambda: handle(node.orelse)
        )

    def _evaluate_Compare(self, node: ast.Compare) -> Value:
        return self._compare_chain(self.evaluate(node.left), list(zip(node.ops, node.comparators)))

    def _compare_chain(self, left: Value, links: list[tuple[ast.cmpop, ast.expr]]) -> Value:
        builder, ((relation, operand), *remaining_links) = self.builder, links
        if (
            isinstance(relation, ast.In | ast.NotIn)
            and isinstance(operand, ast.Set)
            and not remaining_links
        ):
            mappings.check_hashable(left)
            right = make_tuple(self._evaluate_elements(operand.elts))
        else:
            right = self.evaluate(operand)
        if isinstance(relation, ast.In | ast.NotIn):
            result = operators.contains_item(builder, right, left)
        elif isinstance(relation, ast.Is | ast.IsNot):
            result = comparisons.compare_identity(builder, left, right)
        else:
            result = operators.compare_values(builder, OPERATORS[type(relation)], left, right)
        if isinstance(relation, ast.NotIn | ast.IsNot):
            result = scalars.negate_condition(builder, result)
        if not remaining_links:
            return result
        truth = comparisons.get_truth(builder, result)
        return builder.emit_branch(
            truth, lambda: self._compare_chain(right, remaining_links), lambda: result
        )

    def _evaluate_Tuple(self, node: ast.Tuple | ast.List) -> Value:
        collector = Collector(self.builder)
        for element in node.elts:
            if isinstance(element, ast.Starred):
                items = self.evaluate(element.value)
                if isinstance(items.type, Tuple) and items.type.cls is not str:
                    for item in get_items(items):
                        collector.add(item)
                else:
                    iteration.visit_items(self.builder, items, collector.add, LoopOptions(True))
            else:
                collector.add(self.evaluate(element))
        cls = tuple if isinstance(node, ast.Tuple) else list
        return sequences.create_sequence(self.builder, collector.build_sequence(), cls)

    _evaluate_List = _evaluate_Tuple

    def _evaluate_elements(self, nodes: list[ast.expr], count: int | None = None) -> list[Value]:
        """Return the values of positional arguments. `count` is how many the callee needs."""
        values = self._evaluate_Tuple(ast.Tuple(nodes)) if _has_star(nodes) else None
        if values is None:
            return [self.evaluate(node) for node in nodes]
        if isinstance(values.type, Tuple):
            return list(get_items(values))
        if count is None:
            raise UncompilableError(
                "a starred argument compiles only if its length is known, got "
                f"{describe_type(values.type)}."
            )
        return list(sequences.unpack_items(self.builder, values, count))

    def _evaluate_Dict(self, node: ast.Dict) -> Value:
        if None in node.keys:
            raise UncompilableError("`**` in a dict does not compile.")
        entries = [(self.evaluate(k), self.evaluate(v)) for k, v in zip(node.keys, node.values)]
        return mappings.create_literal(
            self.builder, [key for key, _ in entries], [value for _, value in entries]
        )

    def _evaluate_GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp | ast.DictComp) -> Value:
        """The first iterable is evaluated at once, and the rest as the items are consumed."""
        builder, first = self.builder, self.evaluate(node.generators[0].iter)
        targets = sorted(set(find_assigned_names([clause.target for clause in node.generators])))
        variables = {name: f"%{name}_{builder.make_name()}" for name in targets}
        inner = replace(
            self, scope=replace(self.scope, variables={**self.scope.variables, **variables})
        )

        def push_level(level: int, body: iteration.Body, options: LoopOptions) -> None:
            if level == len(node.generators):
                if isinstance(node, ast.DictComp):
                    body(make_tuple([inner.evaluate(node.key), inner.evaluate(node.value or None)]))
                else:
                    body(check_persistent(inner.evaluate(node.elt)))
                return
            generator = node.generators[level]

            def run_iteration(item: Value) -> None:
                inner.assign_target(generator.target, item)
                condition = (
                    inner.test_condition(
                        ast.copy_location(ast.BoolOp(ast.And(), generator.ifs), node)
                    )
                    if generator.ifs
                    else comparisons.TRUE
                )
                builder.emit_branch(condition, lambda: push_level(level + 1, body, options))
                if level == 0:
                    for variable in variables.values():
                        builder.variables.pop(variable, None)

            is_simple = len(node.generators) == 1 and not generator.ifs
            with self.locate_node(node):
                iterable = inner.evaluate(generator.iter) if level else first
                clause_options = options if is_simple else LoopOptions(until=options.until)
                iteration.visit_items(builder, iterable, run_iteration, clause_options)

        if isinstance(node, ast.DictComp) and node.value is None:
            raise UncompilableError("`**` in a dict does not compile.")
        is_stable = self.scope.is_stable(builder, node)
        return iteration.make_iterator(Stream(functools.partial(push_level, 0), is_stable))

    def stream_items(self, node: ast.GeneratorExp | ast.ListComp | ast.DictComp) -> Value:
        """Return an iterator of a comprehension's items, for a caller that stores none of them."""
        with self.locate_node(node):
            return self._evaluate_GeneratorExp(node)

    def _evaluate_ListComp(self, node: ast.ListComp) -> Value:
        return sequences.collect_items(self.builder, self.stream_items(node), list)

    def _evaluate_DictComp(self, node: ast.DictComp) -> Value:
        return mappings.create_dict(self.builder, self.stream_items(node))

    def _evaluate_Call(self, node: ast.Call) -> Value:
        builder, receiver, name = self.builder, None, ""
        if isinstance(node.func, ast.Attribute):
            owner, name = builder.unwrap_optional(self.evaluate(node.func.value)), node.func.attr
            if isinstance(owner.type, Static):
                callee = self._read_attribute(owner, name)
            else:
                receiver = callee = owner
        else:
            callee = self.evaluate(node.func)
        function = callee.type.value if isinstance(callee.type, Static) else None
        if function is super and not node.args:
            return self._capture_super()
        fields = getattr(function, "_fields", None) if inspect.isclass(function) else None
        count = len(fields) - len(node.keywords) if fields else None
        arguments = self._evaluate_elements(node.args, count)
        if any(keyword.arg is None for keyword in node.keywords):
            raise UncompilableError("`**` in a call does not compile.")
        keywords = {str(keyword.arg): self.evaluate(keyword.value) for keyword in node.keywords}
        if receiver is None:
            return builder.module.call_function(builder, callee, arguments, keywords)
        if name != "_replace" and inspect.isfunction(self._find_member(receiver, name)):
            method = self._capture_member(receiver, name)
            return builder.module.call_function(builder, method, [receiver, *arguments], keywords)
        return library.call_method(builder, receiver, name, arguments, keywords)

    def _capture_super(self) -> Value:
        instance = self.scope.load_variable(self.builder, self.scope.first_parameter)
        if not (isinstance(instance.type, Static) and instance.type.reference):
            raise UncompilableError("super() does not compile here.")
        cls = self.scope.find_outer("__class__")
        reference = Reference.combine_references(super, cls, instance.type.reference)
        return capture_value(self.builder.captured_values, reference)

    def assign_target(self, target: ast.expr, value: Value) -> None:
        """Emit the assignment of `value` to `target`."""
        match target:
            case ast.Name(id=name):
                self.scope.store_variable(self.builder, name, value)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                for part, item in zip(targets, self._unpack_value(targets, value)):
                    self.assign_target(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Subscript():
                container, subscripts = (
                    self.evaluate(target.value),
                    self.evaluate_subscripts(target),
                )
                operators.store_subscript(self.builder, container, subscripts, value)
            case _:
                raise UncompilableError(
                    "it changes the problem, or a global, as it runs: it assigns to "
                    f"`{ast.unparse(target):.60}`."
                )

    def _unpack_value(self, targets: list[ast.expr], value: Value) -> list[Value]:
        builder = self.builder
        if not _has_star(targets):
            return list(sequences.unpack_items(builder, value, len(targets)))
        star = next(
            index for index, target in enumerate(targets) if isinstance(target, ast.Starred)
        )
        items, after = sequences.collect_items(builder, value, tuple), len(targets) - star - 1
        builder.require_condition(f"{sequences.get_length(builder, items).code} >= {star + after}")
        indices = map(make_constant, (*range(star), *range(-after, 0)))
        values = [sequences.index_sequence(builder, items, index) for index in indices]
        bounds = [make_constant(bound) for bound in (star, -after or None, None)]
        with self.locate_node(targets[star]):
            starred_items = sequences.slice_sequence(builder, items, bounds)
            values.insert(star, sequences.create_sequence(builder, starred_items, list))
        return values


def _has_star(nodes: list[ast.expr]) -> bool:
    return any(isinstance(node, ast.Starred) for node in nodes)
