"""Translate a Problem's methods, and hand their results to the sinks in `template`.

A method that returns a collection hands over each item as it is made, so it builds no list or dict,
and may return a range here and a list there.
"""

import ast
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.captures import Reference
from costtogo.frontend.jit.state_encoding import StateEncoding
from costtogo.frontend.jit.translator import comparisons, iteration, mappings, scalars, sequences
from costtogo.frontend.jit.translator.builder import Builder
from costtogo.frontend.jit.translator.captures import capture_value
from costtogo.frontend.jit.translator.conversion import cast_scalar
from costtogo.frontend.jit.translator.expressions import Evaluator
from costtogo.frontend.jit.translator.functions import Target, Translator, format_call
from costtogo.frontend.jit.translator.library.distributions import (
    create_categorical,
    visit_outcomes,
)
from costtogo.frontend.jit.translator.outputs import Deferred, Output
from costtogo.frontend.jit.translator.types import (
    BOOL,
    FLOAT,
    INT,
    MAPPING,
    NEVER,
    NONE,
    OTHER_MAPPING,
    Scalar,
    Sites,
    Static,
    Tuple,
    Type,
    get_base_class,
)
from costtogo.frontend.jit.translator.values import Value, get_items, has_tag, make_tuple

type Sink = Callable[[Builder, Value], Any]
type Encoder = Callable[[Builder, Value], Value]


def call_method(
    translator: Translator,
    method: Reference,
    arguments: list[Value],
    keywords: dict[str, Value],
    output: Output,
) -> str:
    """Translate a method, and return the expression by which a template calls it."""
    callee = capture_value(translator.captured_values, method)
    if translator.is_evaluated_once(callee, arguments, keywords):

        def generate_body(builder: Builder) -> None:
            output.return_value(builder, builder.call_function(callee))

        function = translator.define_function("constant", {}, output, generate_body)
        return f"{function.name}({', '.join(output.parameters)})"
    target: Target = translator.bind_arguments(callee, arguments, keywords)
    return format_call(translator.translate_target(target, output), target, output.parameters)


def make_payoff_output() -> Output:
    """Return the output of a reward or cost method, which is a float."""
    return Output(lambda builder, v: Value(FLOAT, scalars.format_float(builder, v)), FLOAT)


def make_truth_output() -> Output:
    """Return the output of a predicate, which is a bool."""
    return Output(comparisons.get_truth, BOOL)


def make_label_output(encode: Encoder, width: int) -> Output:
    """Return the output of a method whose result `encode` converts to `width` codes."""
    return Output(encode, Tuple((INT,) * width))


class _EmittingOutput(Output):
    """Hands each item to `sink`."""

    parameters = "_env", "_context"

    def __init__(self, sink: Sink) -> None:
        super().__init__()
        self._sink = sink

    def return_result(self, evaluator: Evaluator, node: ast.expr | None) -> None:
        if node is not None and not _is_generator(evaluator):
            self.yield_items(evaluator, node)
        elif not _is_generator(evaluator):
            raise evaluator.builder.fall_back()
        evaluator.builder.emit_statement("return None")

    def return_value(self, builder: Builder, value: Value) -> None:
        iteration.visit_items(builder, value, functools.partial(self._sink, builder))

    def yield_item(self, evaluator: Evaluator, node: ast.expr) -> None:
        if isinstance(node, ast.IfExp):
            evaluator.select_branch(node, functools.partial(self.yield_item, evaluator))
        elif isinstance(node, ast.Starred):
            self.yield_items(evaluator, node.value)
        else:
            self._sink(evaluator.builder, evaluator.evaluate(node))

    def yield_items(self, evaluator: Evaluator, node: ast.expr) -> None:
        match node:
            case ast.IfExp():
                evaluator.select_branch(node, functools.partial(self.yield_items, evaluator))
            case ast.List(elts=items) | ast.Tuple(elts=items):
                for item in items:
                    self.yield_item(evaluator, item)
            case ast.ListComp():
                self.return_value(evaluator.builder, evaluator.stream_items(node))
            case ast.BinOp(op=ast.Add()) if _is_list_display(node):
                self.yield_items(evaluator, node.left)
                self.yield_items(evaluator, node.right)
            case ast.Call(args=[inner], keywords=[]) if _is_builtin_call(
                evaluator, node, list, tuple
            ):
                self.yield_items(evaluator, inner)
            case _:
                self.return_value(evaluator.builder, evaluator.evaluate(node))


def _is_generator(evaluator: Evaluator) -> bool:
    return inspect.isgeneratorfunction(evaluator.scope.function)


def _is_list_display(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _is_list_display(node.left) and _is_list_display(node.right)
    return isinstance(node, ast.List | ast.ListComp)


def _has_distinct_keys(evaluator: Evaluator, node: ast.DictComp) -> bool:
    """Return True if each loop of `node` is over a range, with its variable in the key."""
    key_parts = node.key.elts if isinstance(node.key, ast.Tuple) else [node.key]
    unmatched = {part.id for part in key_parts if isinstance(part, ast.Name)}
    for loop in node.generators:
        if not (
            isinstance(loop.target, ast.Name)
            and loop.target.id in unmatched
            and _is_builtin_call(evaluator, loop.iter, range)
        ):
            return False
        unmatched.remove(loop.target.id)
    return True


def _is_builtin_call(evaluator: Evaluator, node: ast.expr, *functions: Any) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return False
    callee = evaluator.evaluate(node.func).type
    return isinstance(callee, Static) and any(callee.value is function for function in functions)


def make_action_output(encode: Encoder) -> Output:
    """Return the output of `actions`, which visits each encoded action."""
    return _EmittingOutput(
        lambda b, u: b.emit_statement(f"_visit_action(_env, _context, {encode(b, u).code})")
    )


def make_transition_output(encode: Encoder) -> Output:
    """Return the output of `transitions`, which adds each (p, state, payoff) item."""

    def add_transition(builder: Builder, item: Value) -> None:
        if not sequences.is_sequence(item := builder.unwrap_optional(item)):
            raise builder.fall_back()
        probability, state, payoff = sequences.unpack_items(builder, item, 3)
        p = scalars.format_float(builder, probability)

        def add_possible() -> None:
            reward = scalars.format_float(builder, payoff)
            builder.emit_statement(
                f"_add_transition(_context, {p}, {encode(builder, state).code}, {reward})"
            )

        builder.emit_branch(comparisons.get_truth(builder, probability), add_possible)

    return _EmittingOutput(add_transition)


class NoiseOutput(_EmittingOutput):
    """Hands over each outcome with its probability. `outcome_type` is known at the end."""

    def __init__(self, are_rates: bool) -> None:
        super().__init__(self._add_outcome)
        self._are_rates = are_rates
        self._outcomes = Deferred()
        self.outcome_type: Type = NEVER

    def _add_outcome(self, builder: Builder, entry: Value) -> None:
        outcome, probability = get_items(entry)
        mappings.check_hashable(outcome)
        p = scalars.format_float(builder, probability)
        self._outcomes.add(builder, outcome, f"_evaluate_outcome(_env, _context, {{}}, {p})")

    def return_value(self, builder: Builder, value: Value) -> None:
        sites: Sites = getattr((value := builder.unwrap_optional(value)).type, "sites", frozenset())
        if has_tag(value, MAPPING) and sites >= OTHER_MAPPING and not self._are_rates:
            if sites != OTHER_MAPPING:
                raise UncompilableError("the noise may be a dict or a mapping of another class.")
            value = create_categorical(builder, value)
        visit_outcomes(builder, value, functools.partial(self._add_outcome, builder))

    def yield_item(self, evaluator: Evaluator, node: ast.expr) -> None:
        raise evaluator.builder.fall_back()

    def yield_items(self, evaluator: Evaluator, node: ast.expr) -> None:
        builder = evaluator.builder
        if _is_generator(evaluator):
            raise builder.fall_back()
        if isinstance(node, ast.DictComp) and _has_distinct_keys(evaluator, node):
            super().return_value(builder, evaluator.stream_items(node))
        else:
            self.return_value(builder, evaluator.evaluate(node))

    def finish_function(self, builder: Builder) -> Type:
        self.outcome_type = self._outcomes.emit_uses()
        return super().finish_function(builder)


def encode_label(
    builder: Builder, label: Value, encoding: StateEncoding
) -> tuple[Value, list[Any]]:
    """Return the tuple of a label's codes, and the type of each of its components."""
    components = list(_split_label(builder, label, encoding))
    codes = map(
        functools.partial(_encode_component, builder), components, encoding.list_component_types()
    )
    return make_tuple(Value(INT, code) for code in codes), [
        component.type for component in components
    ]


def _split_label(builder: Builder, label: Value, encoding: StateEncoding) -> Iterator[Value]:
    if encoding.value_type is type(None):
        builder.require_condition(comparisons.compare_identity(builder, label, Value(NONE)).code)
        yield Value(NONE)
    elif not encoding.parts:
        if not isinstance((label := builder.unwrap_optional(label)).type, Scalar):
            raise builder.fall_back()
        yield label
    else:
        if (
            not sequences.is_sequence(label := builder.unwrap_optional(label))
            or get_base_class(label.type) is not tuple
        ):
            raise builder.fall_back()
        classes = {site for site in (label.type.cls, *label.type.sites) if isinstance(site, type)}
        if encoding.value_type is not tuple and classes - {tuple, encoding.value_type}:
            raise UncompilableError(
                f"its labels are named tuples of {encoding.value_type.__name__} and of another "
                "class."
            )
        items = sequences.unpack_items(builder, label, len(encoding.parts))
        yield from itertools.chain(
            *map(functools.partial(_split_label, builder), items, encoding.parts)
        )


def _encode_component(builder: Builder, component: Value, cls: type) -> str:
    if component.type == NONE:
        return "0"
    if cls is float:
        return builder.assign_result(
            f"_checked.encode_float({cast_scalar(component, float)})", INT
        ).code
    if cls is bool and component.type.storage is not bool:
        builder.require_condition(f"({component.code} == 0) | ({component.code} == 1)")
    if component.type.storage is float:
        return builder.assign_result(f"_checked.encode_integral_float({component.code})", INT).code
    return cast_scalar(component, int)
