"""Benchmark costtogo against mdpax on mdpax's three perishable inventory problems.

    python benchmarks/mdpax_race.py --peer-python PATH [--cases NAME ...] [--device cuda]
                                    [--timeout SECONDS] [--every-method] [--batch-sizes N ...]

Each library solves a case twice in a new process, in float64 and at its default tolerance. The
cold time runs from the problem's parameters to the policy, with no compiled code for the model.
The warm time is that of the second solve, and set-up is their difference. A warm mdpax reuses its
list of states, whereas costtogo discovers them again. Neither time includes imports, or the
compilation of costtogo's model-independent kernels, which happens once per installation.

Both policies are then evaluated on costtogo's model, from the empty state. A speedup is printed
only if the bounds do not show mdpax's policy to be the better one.

The two libraries model each MDP differently. mdpax enumerates the same random events in every
state. costtogo's models merge demands with the same successor, and `Platelets` draws its noise
components in sequence.
"""

import argparse
import dataclasses
import multiprocessing
import os
import subprocess
import tempfile
import time
from typing import Any, NamedTuple

from peer_process import call_peer, parse_arguments
from platelets import Platelets

import costtogo as ctg
from costtogo.problems import Perishable, Substitution
from costtogo.runtime.threads import get_thread_count

SCORE_TOLERANCE = 1e-9


class Case(NamedTuple):
    """One MDP, as costtogo's `problem` and as mdpax's class `peer_name` with `peer_parameters`."""

    problem: Any
    peer_name: str
    peer_parameters: dict


def make_perishable_case(life, lead_time):
    parameters = {"max_useful_life": life, "lead_time": lead_time}
    return Case(Perishable(life, lead_time), "DeMoorSingleProductPerishable", parameters)


def make_substitution_case(life, mean_a, mean_b, max_order_a, max_order_b):
    parameters = {
        "max_useful_life": life,
        "demand_poisson_mean_a": mean_a,
        "demand_poisson_mean_b": mean_b,
        "max_order_quantity_a": max_order_a,
        "max_order_quantity_b": max_order_b,
    }
    problem = Substitution(life, mean_a, mean_b, max_order_a, max_order_b)
    return Case(problem, "HendrixTwoProductPerishable", parameters)


def make_platelets_case(max_order):
    parameters = {"max_order_quantity": max_order}
    return Case(Platelets(max_order=max_order), "MirjaliliPlateletPerishable", parameters)


CASES = {
    # perishable-LIFE-LEAD_TIME
    **{
        f"perishable-{life}-{lead_time}": make_perishable_case(life, lead_time)
        for life, lead_time in ((2, 1), (3, 2), (4, 2), (5, 2), (5, 3))
    },
    "substitution-small": make_substitution_case(2, 2, 2, 4, 4),
    "substitution": make_substitution_case(2, 5, 5, 10, 10),
    "substitution-large": make_substitution_case(3, 7, 3, 20, 4),
    # platelets-MAX_ORDER; mdpax's default is 20
    **{f"platelets-{size}": make_platelets_case(size) for size in (4, 10, 15, 20)},
}
DEFAULT_CASES = {
    "cpu": ["perishable-4-2", "substitution", "platelets-10"],
    "cuda": ["perishable-5-2", "perishable-5-3"],
}

# Each is a solver of mdpax and its options.
PEER_METHODS = {
    "pi": ("PolicyIteration", {}),
    "pi-20": ("PolicyIteration", {"max_eval_iter": 20}),
    "pi-10": ("PolicyIteration", {"max_eval_iter": 10}),
    "pi-5": ("PolicyIteration", {"max_eval_iter": 5}),
    "pi-3": ("PolicyIteration", {"max_eval_iter": 3}),
    "vi": ("ValueIteration", {}),
    "semi-async-vi": ("SemiAsyncValueIteration", {}),
    "relative-vi": ("RelativeValueIteration", {}),
    "periodic-vi": ("PeriodicValueIteration", {"period": 7}),
}
POLICY_ITERATIONS = ["pi", "pi-20", "pi-10", "pi-5", "pi-3"]
APPLICABLE_METHODS = {
    Perishable: [*POLICY_ITERATIONS, "vi", "semi-async-vi"],
    Substitution: [*POLICY_ITERATIONS, "relative-vi"],
    Platelets: [*POLICY_ITERATIONS, "vi", "semi-async-vi", "periodic-vi"],
}
# The fastest method and CPU batch size on small cases. A default run times only these.
FASTEST_METHODS = {Perishable: "pi-10", Substitution: "pi-5", Platelets: "pi-3"}
CPU_BATCH_SIZES = {Perishable: 4, Substitution: 4, Platelets: 1024}
GPU_BATCH_SIZE = 16_384


def make_peer_policy(problem, actions):
    """Return mdpax's `actions`, a row for each of its state indices, as a policy for `problem`.

    mdpax orders each product's stock newest first, and its index is row-major.
    """
    life = problem.life
    if isinstance(problem, Substitution):
        shape = (problem.max_order_a + 1,) * life + (problem.max_order_b + 1,) * life
        axes = [*reversed(range(life)), *reversed(range(life, 2 * life))]
        orders_a, orders_b = (column.reshape(shape).transpose(axes).copy() for column in actions.T)
        return lambda x: (int(orders_a[x]), int(orders_b[x]))
    if isinstance(problem, Platelets):
        shape = (7,) + (problem.max_order + 1,) * (life - 1)
        orders = actions.reshape(shape).transpose(0, *reversed(range(1, life))).copy()
        return lambda x: int(orders[x[:-1]])
    orders = actions.reshape((problem.max_order + 1,) * len(problem.start())).T.copy()
    return lambda x: int(orders[x])


def run_peer(case, method, batch_size, device, timeout):
    """Return mdpax's times and policy, or None if its two solves exceed `timeout` seconds."""
    solver_name, options = PEER_METHODS[method]
    discount = 1.0 if isinstance(case.problem, Substitution) else case.problem.discount
    try:
        return call_peer(
            "mdpax_peer:time_mdpax",
            timeout,
            problem_name=case.peer_name,
            parameters=case.peer_parameters,
            solver_name=solver_name,
            options=options | {"gamma": discount, "max_batch_size": batch_size},
            device=device,
            cpu_count=get_thread_count(),
        )
    except subprocess.TimeoutExpired:
        return None


def score_policies(problem, device, peer_actions):
    """Return bounds on the value of costtogo's policy, and then of each of `peer_actions`."""
    policies = [make_peer_policy(problem, actions) for actions in peer_actions]
    return [
        ctg.evaluate(problem, policy, tolerance=SCORE_TOLERANCE, device=device).bounds()
        for policy in (ctg.solve(problem, device=device), *policies)
    ]


def time_costtogo(problem, device):
    """Return the seconds of a cold and of a warm solve, each on a new copy of `problem`."""
    solve, times = ctg.solve, {}  # the attribute access imports the solver
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["COSTTOGO_CACHE"] = cache_directory
        for name in ("cold", "warm"):
            start = time.perf_counter()
            solve(dataclasses.replace(problem), device=device).action()
            times[name] = time.perf_counter() - start
    return times


def call_in_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def is_proven_better(problem, bounds, other_bounds):
    """Return True if every value within `bounds` is better than all within `other_bounds`."""
    if isinstance(problem, Substitution):
        return bounds[0] > other_bounds[1]
    return bounds[1] < other_bounds[0]


def format_result(times, bounds):
    cold, warm = times["cold"], times["warm"]
    return (
        f"set-up {cold - warm:6.2f} s, warm {warm:8.3f} s, cold {cold:7.2f} s, "
        f"policy value {sum(bounds) / 2:.10g}"
    )


def benchmark_case(name, args):
    """Print the times and policy values of the case `name`, and the speedup over mdpax."""
    case, device = CASES[name], args.device
    family = type(case.problem)
    default_batch_size = CPU_BATCH_SIZES[family] if device == "cpu" else GPU_BATCH_SIZE
    peer_results = {}
    for method in APPLICABLE_METHODS[family] if args.every_method else [FASTEST_METHODS[family]]:
        for batch_size in args.batch_sizes or [default_batch_size]:
            label = f"mdpax {method}, batch {batch_size}"
            if result := run_peer(case, method, batch_size, device, args.timeout):
                peer_results[label] = result
            else:
                print(f"{name:19} {label:32} timed out after {args.timeout:g} s", flush=True)

    # Scoring comes first, so that the model-independent kernels are compiled before the timing.
    peer_actions = [result["policy"] for result in peer_results.values()]
    bounds, *peer_bounds = call_in_new_process(score_policies, case.problem, device, peer_actions)
    times = call_in_new_process(time_costtogo, case.problem, device)
    for (label, result), policy_bounds in zip(peer_results.items(), peer_bounds):
        print(f"{name:19} {label:32} {format_result(result, policy_bounds)}")
    print(f"{name:19} {'costtogo':32} {format_result(times, bounds)}")
    if any(is_proven_better(case.problem, other, bounds) for other in peer_bounds):
        print(f"{name:19} no speedup: mdpax's policy is better", flush=True)
    elif peer_results:
        warm, cold = (
            min(result[key] for result in peer_results.values()) / times[key]
            for key in ("warm", "cold")
        )
        print(f"{name:19} speedup: {warm:.1f}x warm, {cold:.1f}x cold", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, help="by default, some for --device")
    parser.add_argument("--device", choices=DEFAULT_CASES, default="cpu")
    parser.add_argument(
        "--timeout", type=float, default=200, help="the seconds for mdpax's two solves of a case"
    )
    parser.add_argument("--every-method", action="store_true", help="try each solver of mdpax")
    parser.add_argument("--batch-sizes", nargs="+", type=int, metavar="N", help="to try in mdpax")
    args = parse_arguments(parser, "mdpax")
    for name in args.cases or DEFAULT_CASES[args.device]:
        benchmark_case(name, args)


if __name__ == "__main__":
    main()
