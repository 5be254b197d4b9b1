"""mdpax, as a function for `peer_process.call_peer`."""

import time

import jax
import numpy as np


def time_mdpax(problem_name, parameters, solver_name, options, device, cpu_count):
    """Return the seconds of a cold and of a warm solve, and the action of each state index.

    The warm solve reuses the problem's tables and the compiled functions. On the CPU, the batches
    are distributed over `cpu_count` JAX devices.
    """
    jax.config.update("jax_platforms", device)
    jax.config.update("jax_num_cpu_devices", cpu_count)
    jax.config.update("jax_enable_x64", True)
    from mdpax import problems, solvers

    start = time.perf_counter()
    problem = getattr(problems, problem_name)(**parameters)
    solver = getattr(solvers, solver_name)(problem, verbose=0, **options)
    np.asarray(solver.solve().policy)  # waits for asynchronous dispatch
    cold_end = time.perf_counter()
    solver._initialize_solver_state_elements()  # mdpax has no public reset
    policy = np.asarray(solver.solve().policy)
    return {"cold": cold_end - start, "warm": time.perf_counter() - cold_end, "policy": policy}
