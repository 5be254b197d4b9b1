"""Translate each function that is called, once for each combination of argument types."""

import ast
import contextlib
import functools
import inspect
import operator
import re
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.captures import CapturedValues, Reference
from costtogo.frontend.jit.source_inspection import format_location, get_syntax_tree
from costtogo.frontend.jit.translator import iteration, library
from costtogo.frontend.jit.translator.builder import Builder, SourceLine, Unreachable
from costtogo.frontend.jit.translator.captures import (
    capture_attribute,
    capture_owner,
    capture_result,
    capture_value,
)
from costtogo.frontend.jit.translator.encoding import is_tuple_class
from costtogo.frontend.jit.translator.list_updates import ListUpdateExecutor
from costtogo.frontend.jit.translator.outputs import GeneratorOutput, Output
from costtogo.frontend.jit.translator.scopes import FunctionNode, Scope, get_body, walk_scope
from costtogo.frontend.jit.translator.statements import Executor
from costtogo.frontend.jit.translator.types import (
    HEAP_LISTS,
    NEVER,
    Scalar,
    Static,
    Type,
    describe_type,
    is_closure,
    is_mutable,
)
from costtogo.frontend.jit.translator.values import (
    NONE_VALUE,
    Value,
    check_storable,
    get_items,
    make_tuple,
    make_value,
    reject_operation,
)
from costtogo.model import distributions
from costtogo.runtime.introspection import get_signature

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "scipy", "pandas"}
_CACHE_WRAPPER = type(functools.cache(abs))


class Function(NamedTuple):
    """A generated function, with the location of the user's code that it translates."""

    name: str
    text: str
    result: Type
    location: str  # in the user's code
    source_lines: dict[str, SourceLine | None]  # by statement of `text`

    def find_location(self, pattern: str) -> str | None:
        """Return the user's location of the first statement that matches `pattern`, or None."""
        for statement in map(str.strip, self.text.splitlines()[2:]):
            if re.search(pattern, statement):
                source_line = self.source_lines.get(statement)
                return format_location(*source_line) if source_line else self.location
        return None


class Target(NamedTuple):
    """A user's function with its arguments bound."""

    node: FunctionNode
    scope: Scope
    arguments: dict[str, Value]
    is_cached: bool = False


class Translator:
    """Collects the generated functions of one model. It implements `builder.Module`."""

    def __init__(self, captured_values: CapturedValues, hints: dict[Hashable, Type]) -> None:
        self.captured_values, self.hints = captured_values, hints
        self.functions: list[Function] = []
        self._specializations: dict[Hashable, Function] = {}
        self._call_stack: list[ast.AST] = []
        self._cached_types: list[Type] = []  # of the results that a function's cache refers to

    def call_function(
        self, builder: Builder, callee: Value, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value:
        """Emit a call of `callee`: a library rule, a named tuple or a user function."""
        function: Any = callee.type.value if isinstance(callee.type, Static) else None
        if rule := library.find_function(function):
            self.captured_values.add_guard(callee.type.reference)
            return library.apply_rule(builder, rule, function.__name__, arguments, keywords)
        if inspect.isclass(function) and is_tuple_class(function):
            return self._create_named_tuple(callee.type.reference, arguments, keywords)
        if self.is_evaluated_once(callee, arguments, keywords):
            return capture_result(self.captured_values, callee.type.reference)
        target = self.bind_arguments(builder.unwrap_optional(callee), arguments, keywords)
        is_generator = any(
            isinstance(node, ast.Yield | ast.YieldFrom)
            for node in walk_scope(get_body(target.node))
        )
        if is_generator and (is_closure(callee.type) or _has_mutable(target) or target.is_cached):
            raise UncompilableError(
                "a generator that shares variables with its caller does not compile: "
                f"{getattr(target.node, 'name', '<lambda>')}."
            )
        key = target.node, target.scope.reference.key, *map(_get_key, target.arguments.values())
        if key not in self._specializations:
            output = GeneratorOutput() if is_generator else Output()
            self._specializations[key] = self.translate_target(target, output)
        generated = self._specializations[key]
        result = builder.assign_result(
            format_call(generated, target, Output.parameters), generated.result
        )
        if generated.result == NEVER:
            raise builder.fall_back()
        if target.is_cached and is_mutable(generated.result):
            raise UncompilableError(
                "a cached function whose result may be changed does not compile: it returns "
                f"{describe_type(generated.result)}."
            )
        if target.is_cached:
            self._cached_types.append(generated.result)
        if is_generator:
            return iteration.make_iterator(iteration.get_indexed(builder, result))
        return result

    @staticmethod
    def is_evaluated_once(
        callee: Value, arguments: list[Value], keywords: dict[str, Value]
    ) -> bool:
        """A Python function of no arguments runs in the interpreter, so it may call anything."""
        if arguments or keywords or not isinstance(callee.type, Static):
            return False
        function = getattr(callee.type.value, "__func__", callee.type.value)
        is_python = inspect.isfunction(function) or isinstance(function, _CACHE_WRAPPER)
        return is_python and not inspect.isgeneratorfunction(function)

    def _create_named_tuple(
        self, cls: Reference, arguments: list[Value], keywords: dict[str, Value]
    ) -> Value:
        constructor = cls.derive_reference("__new__", operator.attrgetter("__new__"))
        bound = self._bind_signature(constructor, [NONE_VALUE, *arguments], keywords)
        return make_tuple(list(bound.values())[1:], self.captured_values.read_value(cls))

    def bind_arguments(
        self, callee: Value, arguments: list[Value], keywords: dict[str, Value]
    ) -> Target:
        """Resolve `callee`, and bind `arguments` and `keywords` to its parameters."""
        if is_closure(callee.type):
            closure = callee.type.tag
            names = [argument.arg for argument in closure.node.args.args]
            bound = dict(zip(names, arguments)) | keywords
            has_simple_parameters = (
                ast.unparse(closure.node.args).count("*") + len(closure.node.args.posonlyargs) == 0
            )
            if (
                not has_simple_parameters
                or sorted([*names[: len(arguments)], *keywords]) != sorted(names)
                or len(arguments) > len(names)
            ):
                raise UncompilableError(
                    "a call does not fit its nested function: the parameters are "
                    f"({ast.unparse(closure.node.args):.60}), got {len(arguments)} positional "
                    f"arguments and the keywords {list(keywords)}."
                )
            bound = {name: bound[name] for name in names} | dict(
                zip(closure.free_names, get_items(callee))
            )
            return Target(
                closure.node, closure.scope.enter_function(closure.node, closure.free_names), bound
            )
        if not (isinstance(callee.type, Static) and (reference := callee.type.reference)):
            raise reject_operation("a call", callee)
        function, captured_values = callee.type.value, self.captured_values
        if isinstance(function, types.MethodType):
            unbound = capture_attribute(captured_values, reference, "__func__")
            owner = capture_owner(captured_values, reference)
            return self.bind_arguments(unbound, [owner, *arguments], keywords)
        if isinstance(function, _CACHE_WRAPPER):
            wrapped = capture_attribute(captured_values, reference, "__wrapped__")
            return self.bind_arguments(wrapped, arguments, keywords)._replace(is_cached=True)
        module = str(getattr(function, "__module__", ""))
        if (
            not inspect.isfunction(function)
            or module.split(".")[0] in _LIBRARIES
            or module == distributions.__name__
        ):
            hint = " Remove its Numba decorator." if hasattr(function, "py_func") else ""
            name = getattr(function, "__name__", f"{function!r:.40}")
            raise UncompilableError(f"compiled code cannot call {name}.{hint}")
        node = get_syntax_tree(function)
        scope = Scope(function, reference, {}, frozenset()).enter_function(node)
        return Target(node, scope, self._bind_signature(reference, arguments, keywords))

    def _bind_signature(
        self, function: Reference, arguments: list[Value], keywords: dict[str, Value]
    ) -> dict[str, Value]:
        signature = get_signature(self.captured_values.read_value(function), follow_wrapped=False)
        try:
            bound_arguments = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise UncompilableError(f"a call does not fit its function ({error}).") from None
        bound = {}
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                raise UncompilableError(
                    f"a function with **kwargs does not compile, got the parameter **{name}."
                )
            if parameter.kind is parameter.VAR_POSITIONAL:
                bound[name] = make_tuple(bound_arguments.get(name, ()))
            elif name in bound_arguments:
                bound[name] = check_storable(bound_arguments[name])
            else:
                default = function.derive_reference(
                    ("default", name), functools.partial(_get_default, name)
                )
                bound[name] = capture_value(self.captured_values, default)
        return bound

    def translate_target(self, target: Target, output: Output) -> Function:
        """Translate the body of `target`, with `output` handling its results."""
        if target.node in self._call_stack:
            raise UncompilableError(
                "a function that calls itself does not compile: "
                f"{getattr(target.node, 'name', '<lambda>')} is recursive."
            )

        def generate_body(builder: Builder) -> None:
            self._make_executor(builder, target, output).execute_statements(
                [*get_body(target.node), ast.copy_location(ast.Return(), target.node)]
            )

        self._call_stack.append(target.node)
        try:
            location = format_location(target.scope.function.__code__, target.node.lineno)
            name = getattr(target.node, "name", "lambda")
            return self.define_function(name, target.arguments, output, generate_body, location)
        finally:
            self._call_stack.pop()

    def _make_executor(self, builder: Builder, target: Target, output: Output) -> Executor:
        # A generator's result refers to every list that it has yielded.
        if HEAP_LISTS in self.hints or isinstance(output, GeneratorOutput):
            return Executor(builder, target.scope, output)
        argument_types = tuple(argument.type for argument in target.arguments.values())
        return ListUpdateExecutor(builder, target.scope, output, argument_types, self._cached_types)

    def define_function(
        self,
        name: str,
        arguments: dict[str, Value],
        output: Output,
        generate_body: Callable[[Builder], Any],
        location: str = "",
    ) -> Function:
        """Generate a function of `arguments`, whose body `generate_body` emits."""
        builder, parameters = Builder(self), list(output.parameters)
        for parameter, argument in arguments.items():
            if not _is_static(argument):
                parameters.append(builder.make_name())
                argument = make_value(argument.type, parameters[-1])
            builder.variables[parameter] = argument
        output.start(builder)
        with contextlib.suppress(Unreachable):
            generate_body(builder)
        try:
            result = output.finish_function(builder)
        except UncompilableError as reason:
            raise UncompilableError(f"{reason}\n{location}") from None
        name = f"_{re.sub(r'[^0-9A-Za-z]', '_', name).strip('_')}_{len(self.functions)}"
        text = "\n".join(
            ["@_inline", f"def {name}({', '.join(parameters)}):", *builder.render_lines()]
        )
        function = Function(name, text, result, location, builder.source_lines)
        self.functions.append(function)
        return function

    def render_functions(self, caller: str) -> str:
        """Return the text of the functions that the code `caller` needs, directly or not."""
        required_sources: list[str] = []
        for function in reversed(self.functions):  # a callee is defined before its callers
            if any(f"{function.name}(" in text for text in (caller, *required_sources)):
                required_sources.append(function.text)
        return "\n\n".join(reversed(required_sources))


def format_call(function: Function, target: Target, parameters: tuple[str, ...]) -> str:
    """Format a call of `function` with `parameters` and the non-static arguments of `target`."""
    codes = [argument.code for argument in target.arguments.values() if not _is_static(argument)]
    return f"{function.name}({', '.join([*parameters, *codes])})"


def _is_static(argument: Value) -> bool:
    """Such an argument is built into the function, and not passed."""
    if isinstance(argument.type, Scalar):
        return False
    return isinstance(argument.type, Static) or bool(argument.reference or argument.constant)


def _get_key(argument: Value) -> Hashable:
    if not _is_static(argument):
        return argument.type
    return argument.type, argument.constant, argument.reference and argument.reference.key


def _has_mutable(target: Target) -> bool:
    return any(is_mutable(argument.type) for argument in target.arguments.values())


def _get_default(name: str, function: Any) -> Any:
    return get_signature(function, follow_wrapped=False).parameters[name].default
