"""Compiled kernels that visit a problem's outcomes without storing them.

A kernel loops over the members of a set of states, and passes their outcomes to a sink module. The
discovery kernel runs every check of the translated methods. The backup kernel visits only outcomes
that discovery has visited, so it is compiled without those checks.

One generated source serves every `Device`. Sink modules therefore use only plain functions, named
tuples and the functions of `cpu_primitives`, which another device replaces by its own.
"""
