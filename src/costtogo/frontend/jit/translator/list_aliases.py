"""A conservative alias analysis, on the sites that the types of lists record.

Two lists can be the same object only if their types share a site. A type also records the sites of
the lists that it contains, except for an iterator, which may therefore refer to any list.
"""

import ast
from collections.abc import Iterable

from costtogo.frontend.jit.translator.builder import Builder
from costtogo.frontend.jit.translator.scopes import Scope
from costtogo.frontend.jit.translator.types import Iterator, Sites, Static, Type, contains_type

UNKNOWN = Iterator(None)  # the type of a value that may refer to any list


def may_refer_to(types: Iterable[Type], sites: Sites) -> bool:
    """Return True if a value of one of `types` may be, or may contain, a list from `sites`."""

    def is_alias(type_: Type) -> bool:
        return isinstance(type_, Iterator) or not sites.isdisjoint(getattr(type_, "sites", ()))

    return any(contains_type(type_, is_alias) for type_ in types)


def find_operand_types(builder: Builder, scope: Scope, root: ast.AST) -> dict[ast.AST, Type]:
    """Return the type of each node through which evaluating `root` may reach an existing list."""
    operand_types: dict[ast.AST, Type] = {}
    for node in ast.walk(root):
        if isinstance(node, ast.NamedExpr):
            operand_types[node] = UNKNOWN
        elif isinstance(node, ast.Name) and node.id in scope.variables:
            if value := builder.variables.get(scope.variables[node.id]):
                is_function = isinstance(value.type, Static) and isinstance(value.type.key, ast.AST)
                operand_types[node] = UNKNOWN if is_function else value.type
    return operand_types
