"""Convert the Python functions of a kernel to CUDA device functions.

The functions are the ones that the CPU compiles. Each syntax tree is rewritten where
numba-cuda-mlir lacks a construct, or would compute another result than Numba does.
"""

import ast
import builtins
import copy
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

from numba_cuda_mlir import cuda
from numba_cuda_mlir.tools import generate_mangled_name

from costtogo.frontend.jit import checked_arithmetic
from costtogo.frontend.jit.cuda import intrinsics
from costtogo.frontend.jit.source_inspection import get_syntax_tree

_COUNTED_LOOP = """\
counter_{n}_, stop_{n}_, step_{n}_ = ...
while counter_{n}_ < stop_{n}_:
    {target} = counter_{n}_
    counter_{n}_ = counter_{n}_ + step_{n}_
"""


class FunctionConverter:
    """Converts functions and all that they call, except the keys of `substitutes`."""

    def __init__(self, substitutes: Mapping[Any, Any]) -> None:
        self._substitutes = {id(original): value for original, value in substitutes.items()}
        self._device_functions: dict[Any, Any] = {}

    def convert_global(self, value: Any) -> Any:
        """Return what device code uses in place of the global `value`."""
        value = self._substitutes.get(id(value), value)
        if not inspect.isfunction(value) or value.__module__.startswith("numba_cuda_mlir"):
            return value
        if value not in self._device_functions:
            self._device_functions[value] = self._convert_function(value)
        return self._device_functions[value]

    def _convert_function(self, function: Any) -> Any:
        tree = copy.deepcopy(get_syntax_tree(function))
        tree.decorator_list, tree.returns, tree.type_params = [], None, []
        for parameter in tree.args.args:
            parameter.annotation = None
        rewriter = _Rewriter(function, self.convert_global)
        module = ast.fix_missing_locations(ast.Module([rewriter.visit(tree)], []))
        exec(compile(module, function.__code__.co_filename, "exec"), rewriter.scope)
        converted = cuda.jit(device=True, inline="never")(rewriter.scope[tree.name])
        converted.has_padded_result = any(map(_has_result, ast.walk(tree)))
        _compile_once(converted)
        return converted


def _compile_once(dispatcher: Any) -> None:
    """Give type inference the symbol that lowering asks for, which would else compile it again."""
    compile_callee = dispatcher._compile_as_device_callee
    prefix = f"{dispatcher.py_func.__qualname__}_{id(dispatcher)}"

    def compile_with_symbol(argument_types: tuple, abi_name: str | None = None) -> Any:
        symbol = abi_name or generate_mangled_name(prefix, argument_types)
        return compile_callee(argument_types, symbol)

    dispatcher._compile_as_device_callee = compile_with_symbol


class _Rewriter(ast.NodeTransformer):
    """Rewrites the body of `function`, and collects its new globals in `scope`."""

    def __init__(self, function: Any, convert_global: Callable[[Any], Any]) -> None:
        self.scope: dict[str, Any] = {"__name__": function.__module__}
        self._function, self._convert_global = function, convert_global
        # On the CPU, only translated methods with their checks raise ZeroDivisionError.
        self._checks_divisors = function.__globals__.get("_checked") is checked_arithmetic

    def _bind_global(self, value: Any) -> ast.expr:
        self.scope[name := f"global_{len(self.scope)}_"] = self._convert_global(value)
        return ast.Name(name, ast.Load())

    def _make_call(self, function: Any, *arguments: ast.expr) -> ast.Call:
        return ast.Call(self._bind_global(function), list(arguments), [])

    def _resolve_global(self, node: ast.expr) -> Any:
        """Return the global or the module attribute that `node` names, or else None."""
        if isinstance(node, ast.Name) and node.id not in self._function.__code__.co_varnames:
            return self._function.__globals__.get(node.id, getattr(builtins, node.id, None))
        if isinstance(node, ast.Attribute):
            owner = self._resolve_global(node.value)
            if inspect.ismodule(owner) and owner is not cuda:  # its members are typed as attributes
                return getattr(owner, node.attr)
        return None

    def visit_Name(self, node: ast.Name | ast.Attribute) -> ast.AST:
        value = self._resolve_global(node)
        return self.generic_visit(node) if value is None else self._bind_global(value)

    visit_Attribute = visit_Name

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        """Replace the placeholder None, which cannot be passed inside a tuple."""
        return ast.Constant(False) if node.value is None else node

    def visit_Tuple(self, node: ast.Tuple) -> ast.AST:
        """Keep Python from folding a nested tuple into a constant, which cannot be lowered."""
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.elts = [*map(self._hide_tuple, node.elts)]
        return node

    def _hide_tuple(self, node: ast.expr) -> ast.expr:
        return self._make_call(intrinsics.get_value, node) if isinstance(node, ast.Tuple) else node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        """Pad the result, since a tuple of fewer than two scalars cannot be returned."""
        if node.value is None or not _has_result(node):
            return node
        node.value = ast.Tuple([node.value, ast.Constant(False), ast.Constant(False)], ast.Load())
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> Any:
        """Make a loop with step 1 a `while` loop, whose counter the optimizer recognizes."""
        match node.iter:
            case ast.Call(func=ast.Name(id="range"), args=bounds) if len(bounds) < 3:
                bounds = [ast.Constant(0), *map(self.visit, bounds)][-2:]
            case _:
                return self.generic_visit(node)
        template = _COUNTED_LOOP.format(target=ast.unparse(node.target), n=node.lineno)
        setup, loop = typing.cast(list[Any], ast.parse(template).body)
        setup.value = self._make_call(intrinsics.unify_range, *bounds)
        for child in (*ast.walk(setup), *ast.walk(loop)):
            ast.copy_location(child, node.target)
        node.iter = ast.Constant(0)
        self.generic_visit(node)
        loop.body, loop.orelse = loop.body + node.body, node.orelse
        return [setup, loop]

    def visit_Raise(self, node: ast.Raise) -> list[ast.stmt]:
        """End the thread. The `raise` that follows only ends the path for type inference."""
        stop = ast.Expr(self._make_call(intrinsics.exit_thread))
        return [stop, ast.copy_location(ast.Raise(self._bind_global(RuntimeError)), node)]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = self._resolve_global(node.func)
        if inspect.isclass(callee) and issubclass(callee, tuple) and callee is not tuple:
            items = self.visit(ast.Tuple(node.args, ast.Load()))
            return self._make_call(intrinsics.build_named_tuple, self._bind_global(callee), items)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "view":
            operands = map(self.visit, (node.func.value, *node.args))
            return self._make_call(intrinsics.reinterpret_bits, *operands)
        self.generic_visit(node)
        if getattr(self.scope.get(ast.unparse(node.func)), "has_padded_result", False):
            return ast.Subscript(node, ast.Constant(0), ast.Load())
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        """Check divisors, and round each product, which would be fused with a following sum."""
        self.generic_visit(node)
        if isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod) and self._checks_divisors:
            check = self._make_call(_check_divisor, node.right)
            node.right = ast.Subscript(check, ast.Constant(0), ast.Load())
        if not isinstance(node.op, ast.Mult) or ast.unparse(node.left) in ("1.0", "-1.0"):
            return node
        return self._make_call(intrinsics.multiply_unfused, node.left, node.right)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.op, ast.Mult):
            return self.generic_visit(node)
        current = ast.parse(ast.unparse(node.target), mode="eval").body
        product = ast.BinOp(current, node.op, node.value)
        return self.visit(ast.copy_location(ast.Assign([node.target], product), node))

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """Skip the wraparound of computed indices, which are never negative in a kernel."""
        is_variable = any(
            isinstance(child, ast.Name) and self._resolve_global(child) is None
            for child in ast.walk(node.slice)
        )
        has_slice = any(isinstance(child, ast.Slice) for child in ast.walk(node.slice))
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and is_variable and not has_slice:
            return self._make_call(intrinsics.load_item, node.value, node.slice)
        return node


def _has_result(node: ast.AST) -> bool:
    """Return True if `node` is a statement that returns something other than None."""
    return isinstance(node, ast.Return) and ast.unparse(node) not in ("return", "return None")


def _check_divisor(divisor: Any) -> Any:
    checked_arithmetic.require(divisor != 0)
    return divisor
