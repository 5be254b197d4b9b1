"""The CUDA `Target`: the generated code of the CPU, without what needs a heap or the host."""

from costtogo.frontend.jit.targets import CPU

_PRECOMPUTE = "Compute a table in a cached_property, and index it."
# For each pattern of generated code, the reason why a GPU cannot run it. The first match applies.
_REFUSALS = {
    r"_masses\.|merge_outcomes": (
        f"a GPU cannot create a distribution whose parameters depend on the state. {_PRECOMPUTE}"
    ),
    r"make_dict": "a GPU cannot create a dict or a set. Use a tuple, or separate variables.",
    r"make_list|sort_indices|\blist\(": (
        "a GPU cannot create a list that changes, is sorted or has a variable length. Use a tuple, "
        "or a loop that accumulates numbers."
    ),
    r"apply_(un|bin)ary_loop": (
        "a GPU cannot call NumPy's exp, log, power and the like. Use `math` or `**`."
    ),
    r"_np\.(empty|full|cumsum|flatnonzero|abs)\(|\.(astype|copy)\(|copy_if_reversed": (
        "a GPU cannot create an array. Use a tuple, or a loop that accumulates numbers."
    ),
    r"(sum|dot)_floats|_np\.arg(min|max)\(": (
        "a GPU cannot call NumPy's reductions. Use a loop, or the built-in sum, min or max."
    ),
}
CUDA = CPU._replace(name="cuda", refusals=tuple(_REFUSALS.items()))
