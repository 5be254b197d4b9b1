"""Time the build and the solve of large stored models at several thread counts.

    python benchmarks/thread_scaling.py [MODEL ...] [--threads 1 2 4 16] [--rounds 3]

Each time is the minimum over the rounds, after a warm-up. The values must be equal, bit for bit, at
every thread count. The target speedups over one thread are 1.7 on 2 cores and 5 on 16.
"""

import argparse
import os
import time

import numpy as np
from models import Fleet, SharedWarehouse, Tandem

import costtogo as ctg
from costtogo.problems import LostSales
from costtogo.runtime.resources import get_cpu_count

PROBLEMS = {
    "lost-sales": LostSales(lead_time=6),
    "discounted": Fleet(110),
    "post-decision": SharedWarehouse(),
    "slow-mixing": Tandem(600),
}


def measure_problem(problem, thread_count):
    """Return the seconds to build and to solve `problem`, and its values."""
    os.environ["COSTTOGO_THREADS"] = str(thread_count)
    start_time = time.perf_counter()
    model = ctg.build(problem)
    build_end = time.perf_counter()
    solution = ctg.solve(model)
    return (build_end - start_time, time.perf_counter() - build_end), solution.values


def compare_thread_counts(name, thread_counts, round_count):
    """Print the times of the problem `name`, and the speedups over the first of `thread_counts`."""
    _, expected_values = measure_problem(PROBLEMS[name], max(thread_counts))
    seconds = np.empty((round_count, len(thread_counts), 2))
    for round_index, column in np.ndindex(seconds.shape[:2]):
        seconds[round_index, column], values = measure_problem(
            PROBLEMS[name], thread_counts[column]
        )
        np.testing.assert_array_equal(values, expected_values)
    min_seconds = seconds.min(axis=0)
    for thread_count, times in zip(thread_counts, min_seconds):
        build, solve = (f"{t:6.2f} s {s:4.1f}x" for t, s in zip(times, min_seconds[0] / times))
        print(
            f"{name:14}{thread_count:3} threads  build {build}  solve {solve}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"of {', '.join(PROBLEMS)}; default: all")
    parser.add_argument(
        "--threads", type=int, nargs="+", default=[1, get_cpu_count()], help="thread counts"
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs at each thread count")
    arguments = parser.parse_args()
    for model_name in arguments.models or PROBLEMS:
        compare_thread_counts(model_name, arguments.threads, arguments.rounds)
