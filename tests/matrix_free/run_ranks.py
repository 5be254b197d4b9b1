"""The program that `test_ranks.py` runs in each MPI rank. It writes its results as JSON."""

import json
import os
import sys
from pathlib import Path

from matrix_free.random_problems import make_table, make_tandem, make_workshop

import costtogo as ctg

CASES = {
    "discounted": (make_table(1, "discounted", max_states=900), {"discount": 0.9}),
    "average": (make_table(2, "average", max_states=900), {"criterion": "average"}),
    "total": (make_table(3, "total", max_states=900), {}),
    "finite": (make_table(4, "finite", max_states=900), {"horizon": 9}),
    "post-decision": (make_workshop(0).__replace__(capacity=200), {"discount": 0.9}),
    "continuous": (make_tandem(0).__replace__(capacity=20, discount_rate=1.0), {}),
}


def summarize_cases(**keywords):
    """Solve each case, and evaluate one policy. Return every number of the results."""
    summaries = {}
    for name, (problem, objective) in CASES.items():
        solution = ctg.solve(problem, matrix_free=True, **objective, **keywords)
        arrays = *solution.arrays(0), solution.policy
        summaries[name] = [repr(list(solution.states)), *(array.tolist() for array in arrays)]
    problem, objective = CASES["discounted"]
    evaluation = ctg.evaluate(problem, lambda x: 0, matrix_free=True, **objective, **keywords)
    return summaries | {"evaluation": evaluation.values.tolist()}


def get_error(problem, **keywords):
    try:
        ctg.solve(problem, discount=0.9, **keywords)
    except (ctg.ModelError, MemoryError) as error:
        return str(error)
    return "no error"


def run_rank(output_directory):
    from mpi4py import MPI

    from costtogo.frontend.jit.matrix_free.cpu_device import CpuDevice

    communicator, problem = MPI.COMM_WORLD, CASES["discounted"][0]
    rank, keywords = communicator.rank, {"communicator": communicator}
    os.environ["COSTTOGO_THREADS"] = str(1 + 3 * rank)  # so the ranks' devices differ
    results = {"cases": summarize_cases(**keywords)}

    # Only rank 0 uses the file, so the others may lack its directory.
    path = output_directory / ("state.ctg" if rank == 0 else "absent/state.ctg")
    for _ in range(2):
        solution = ctg.solve(problem, discount=0.9, checkpoint=path, **keywords)
    results["resumed"] = [solution.diagnostics[0].detail, solution.values.tolist()]
    results["unwritable"] = get_error(problem, checkpoint=path / "x", **keywords)

    invalid = problem.__replace__(probabilities=problem.probabilities.copy())
    invalid.probabilities[problem.get_index(solution.states[-1]), 0] = 0.1
    invalid.is_terminal = problem.is_terminal.copy()
    invalid.is_terminal[problem.get_index(solution.states[-1])] = False
    results["invalid"] = get_error(invalid, **keywords)
    results["mismatch"] = get_error(invalid if rank == 1 else problem, **keywords)

    launch_kernel, launch_count = CpuDevice.launch_kernel, 0

    def fail_in_backup(device, program, *arguments):
        nonlocal launch_count
        launch_count += type(program).__name__ == "BackupProgram"
        if rank == 1 and launch_count == 5:
            raise MemoryError("out of memory in rank 1")
        return launch_kernel(device, program, *arguments)

    CpuDevice.launch_kernel = fail_in_backup
    results["failure"] = get_error(problem, **keywords)
    (output_directory / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
