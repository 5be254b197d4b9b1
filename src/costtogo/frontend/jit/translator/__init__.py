"""Translate a subset of Python into typed code for Numba, without changing its meaning.

The subset is an explicit list: the node types in `statements` and `expressions`, and the functions
and methods registered in `library`. Numba's own type inference decides nothing, since it merges
int with float, and Python's scalars with NumPy's.

| Modules | Job |
|---|---|
| `types`, `values`, `conversion`, `builder` | Static types, and generated code with control flow |
| `scalars`, `sequences`, `mappings`, `arrays` | The rules for each type |
| `operators`, `comparisons`, `iteration` | Rules that span the types |
| `captures`, `encoding` | Data and objects from outside a function |
| `scopes`, `expressions`, `statements`, `functions`, `outputs` | The syntax of a function |
| `list_updates`, `list_values`, `list_aliases` | Scalar replacement of short lists |
| `roles`, `labels` | What becomes of the results of each of a Problem's methods |
"""
