"""Catalogue problems at sizes that are cheap to build, for tests that run all of them."""

from costtogo import problems

SMALL_PARAMETERS = {"substitution": {"max_order_a": 3, "max_order_b": 2}}


def make_catalogue_problem(name):
    return problems.CATALOGUE[name](**SMALL_PARAMETERS.get(name, {}))
