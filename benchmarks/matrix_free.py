"""Time the matrix-free solver on one problem, with its peak memory.

    python benchmarks/matrix_free.py lost-sales-7 [--device cuda] [--stored] [--repeats N]
    python benchmarks/matrix_free.py lost-sales-7 --threads 1 2 16
    mpiexec -n 2 python -m mpi4py benchmarks/matrix_free.py lost-sales-7 --mpi --threads 1

Each run includes the discovery of the states. The first also compiles, or loads the compiled code.
With --mpi, the time that rank 0 spends in each exchange of values, waiting included, is shown too.
"""

import argparse
import os
import resource
import time

import costtogo as ctg
from costtogo.problems import LostSales, Perishable, Substitution
from costtogo.runtime.process_group import MpiGroup

PROBLEMS = {
    "lost-sales": LostSales,
    "perishable": Perishable,
    "substitution": Substitution,
}


def make_problem(name):
    """Parse a name such as lost-sales-7 or perishable-5-2. The numbers are the first fields."""
    family = name.rstrip("-0123456789")
    return PROBLEMS[family](*map(int, name.removeprefix(family).split("-")[1:]))


def record_exchanges():
    """Return a list that gets the bytes and the seconds of each exchange between the ranks."""
    exchanges, share_slices = [], MpiGroup.share_slices

    def time_exchange(group, array, boundaries):
        start = time.perf_counter()
        share_slices(group, array, boundaries)
        exchanges.append((array.nbytes, time.perf_counter() - start))

    MpiGroup.share_slices = time_exchange
    return exchanges


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problem")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", nargs="+", default=[""])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--mpi", action="store_true")
    parser.add_argument("--stored", action="store_true", help="build the matrix instead")
    parser.add_argument("--default", action="store_true", help="let solve choose")
    args = parser.parse_args()
    problem, communicator, exchanges = make_problem(args.problem), None, record_exchanges()
    if args.mpi:
        from mpi4py.MPI import COMM_WORLD as communicator
    keywords = {"matrix_free": None if args.default else not args.stored, "device": args.device}
    for threads in (count for count in args.threads for _ in range(args.repeats)):
        os.environ["COSTTOGO_THREADS"], solution = threads, None
        exchanges.clear()
        start = time.perf_counter()
        solution = ctg.solve(problem, communicator=communicator, **keywords)
        seconds = time.perf_counter() - start
        if communicator is None or communicator.rank == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            print(f"{solution.bounds()}: {seconds:.3f} s, peak {peak:.2f} GB")
            print(f"  {solution.diagnostics[-1].detail}", flush=True)
            if exchanges:
                byte_count, seconds = map(sum, zip(*exchanges))
                print(
                    f"  {len(exchanges)} exchanges of {byte_count / 1e9:.2f} GB in {seconds:.2f} s"
                )


if __name__ == "__main__":
    main()
