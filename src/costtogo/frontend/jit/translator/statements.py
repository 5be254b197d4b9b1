"""The statements that compile: one method for each type of syntax node."""

import ast
import functools
import operator
from dataclasses import dataclass, replace
from typing import Any, Self

from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.translator import comparisons, iteration, operators
from costtogo.frontend.jit.translator.builder import Unreachable
from costtogo.frontend.jit.translator.comparisons import FALSE, TRUE
from costtogo.frontend.jit.translator.expressions import OPERATORS, Evaluator
from costtogo.frontend.jit.translator.iteration import Body, LoopOptions
from costtogo.frontend.jit.translator.outputs import Output
from costtogo.frontend.jit.translator.scopes import find_assigned_names, walk_scope
from costtogo.frontend.jit.translator.types import Scalar, Tuple
from costtogo.frontend.jit.translator.values import Value, check_storable, get_items, make_constant


@dataclass(frozen=True)
class Executor(Evaluator):
    """Translates statements. `output` handles `return` and `yield`."""

    output: Output

    def execute_statements(self, statements: list[ast.stmt]) -> None:
        """Translate `statements` in order."""
        for node in statements:
            with self.locate_node(node):
                self.find_rule("_execute", node)(node)

    def _execute_Pass(self, node: ast.Pass) -> None:
        pass

    def _execute_Expr(self, node: ast.Expr) -> None:
        match node.value:
            case ast.Yield(value=ast.expr() as item):
                self.output.yield_item(self, item)
            case ast.YieldFrom(value=items):
                self.output.yield_items(self, items)
            case ast.Constant():
                pass
            case ast.Call(func=ast.Name(id="print")):
                raise self.builder.fall_back()
            case expression:
                self.evaluate(expression)

    def _execute_Return(self, node: ast.Return) -> None:
        def return_value(value: ast.expr | None) -> None:
            if isinstance(value, ast.IfExp):
                self.select_branch(value, return_value)
            self.output.return_result(self, value)
            raise Unreachable

        return_value(node.value)

    def _execute_Raise(self, node: ast.Raise) -> None:
        raise self.builder.fall_back()

    def _execute_Assert(self, node: ast.Assert) -> None:
        self.builder.require_condition(self.test_condition(node.test).code)

    def _execute_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.scope.define_function(self.builder, node.name, node)

    def _execute_Assign(self, node: ast.Assign) -> None:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda() as function):
                self.scope.define_function(self.builder, name, function)
            case _:
                value = self.evaluate(node.value)
                for target in node.targets:
                    self.assign_target(
                        target, value if len(node.targets) == 1 else check_storable(value)
                    )

    def _execute_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign_target(node.target, self.evaluate(node.value))

    def _execute_AugAssign(self, node: ast.AugAssign) -> None:
        builder, target = self.builder, node.target

        def update_state(current: Value) -> Value:
            operand = self.evaluate(node.value)
            return operators.apply_augmented_assignment(
                builder, OPERATORS[type(node.op)], current, operand
            )

        if isinstance(target, ast.Subscript):
            container, subscripts = self.evaluate(target.value), self.evaluate_subscripts(target)
            result = update_state(operators.read_subscript(builder, container, subscripts))
            operators.store_subscript(builder, container, subscripts, result)
        else:
            self.assign_target(target, update_state(self.evaluate(target)))

    def _execute_If(self, node: ast.If) -> None:
        self.builder.emit_branch(
            self.test_condition(node.test),
            lambda: self.execute_statements(node.body),
            lambda: self.execute_statements(node.orelse),
        )

    def _execute_Break(self, node: ast.Break | ast.Continue) -> None:
        raise self.builder.emit_jump(type(node).__name__.lower())

    _execute_Continue = _execute_Break

    def _execute_While(self, node: ast.While) -> None:
        if node.orelse:
            raise UncompilableError("`else` after `while` does not compile.")
        body = ast.copy_location(
            ast.If(node.test, node.body, [ast.copy_location(ast.Break(), node)]), node
        )
        self.builder.emit_loop("while True:", lambda: self.execute_statements([body]))

    def _execute_For(self, node: ast.For) -> None:
        iterable = self.enter_loop_header(node).evaluate(node.iter)
        self.emit_for_loop(node, iterable, functools.partial(self.execute_iteration, node))

    def enter_loop_header(self, node: ast.For) -> Self:
        """Return the evaluator of `node.iter`, in which the loop's variables are volatile."""
        changing = self.scope.volatile_names | set(find_assigned_names([node]))
        return replace(self, scope=replace(self.scope, volatile_names=changing))

    def execute_iteration(self, node: ast.For, item: Value) -> None:
        """Translate the body of the loop `node` for `item`."""
        self.assign_target(node.target, item)
        self.execute_statements(node.body)

    def emit_for_loop(
        self, node: ast.For, iterable: Value, body: Body, options: LoopOptions | None = None
    ) -> None:
        """Generate the loop `node` and its `else`. A loop with a jump is never unrolled."""
        if any(isinstance(child, ast.Break | ast.Continue) for child in walk_scope(node.body)):
            indexed = iteration.get_indexed(self.builder, iterable)
            iteration.run_loop(
                self.builder, indexed, body, lambda: self.execute_statements(node.orelse)
            )
        else:
            iteration.visit_items(self.builder, iterable, body, options)
            self.execute_statements(node.orelse)

    def _execute_Match(self, node: ast.Match) -> None:
        self._execute_cases(check_storable(self.evaluate(node.subject)), node.cases)

    def _execute_cases(self, subject: Value, cases: list[ast.match_case]) -> None:
        if not cases:
            return
        case, bindings = cases[0], dict[str, Value]()

        def test_guard() -> Value:
            for name, value in bindings.items():
                self.scope.store_variable(self.builder, name, value)
            return self.test_condition(case.guard) if case.guard else TRUE

        is_match = self._match_pattern(case.pattern, subject, bindings)
        self.builder.emit_branch(
            self.builder.emit_branch(is_match, test_guard, lambda: FALSE),
            lambda: self.execute_statements(case.body),
            lambda: self._execute_cases(subject, cases[1:]),
        )

    def _match_pattern(self, pattern: Any, subject: Value, bindings: dict[str, Value]) -> Value:
        """Return whether `subject` matches. No pattern that compiles has side effects."""
        builder = self.builder

        def combine_matches(function: Any, matches: list[Value], initial: Value) -> Value:
            apply = functools.partial(operators.apply_binary, builder, function)
            return functools.reduce(apply, matches, initial)

        match pattern:
            case ast.MatchValue(value=node):
                is_equal = comparisons.compare_values(
                    builder, operator.eq, subject, self.evaluate(node)
                )
                return comparisons.get_truth(builder, is_equal)
            case ast.MatchSingleton(value=constant):
                return comparisons.compare_identity(builder, subject, make_constant(constant))
            case ast.MatchAs(pattern=inner, name=name):
                bindings |= {name: subject} if name else {}
                return self._match_pattern(inner, subject, bindings) if inner else TRUE
            case ast.MatchOr(patterns=choices) if not any(find_assigned_names(choices)):
                matches = [self._match_pattern(choice, subject, bindings) for choice in choices]
                return combine_matches(operator.or_, matches, FALSE)
            case ast.MatchSequence() if isinstance(subject.type, Scalar):
                return FALSE
            case ast.MatchSequence(patterns=parts) if isinstance(subject.type, Tuple):
                if not any(isinstance(part, ast.MatchStar) for part in parts):
                    if subject.type.cls is str or len(parts) != len(subject.type.items):
                        return FALSE
                    pairs = zip(parts, get_items(subject))
                    matches = [self._match_pattern(*pair, bindings) for pair in pairs]
                    return combine_matches(operator.and_, matches, TRUE)
        raise UncompilableError(f"the pattern `{ast.unparse(pattern)}` does not compile.")
