"""`device="cuda"`, compared with the interpreted, stored model.

Tests that take `gpu` are skipped without one, unless COSTTOGO_EMULATE_GPU=1. Those that take
`emulated_gpu` always run. The emulator also compiles each kernel for a real GPU.
"""

import dataclasses
import functools
import inspect
import math
import os
import subprocess
import sys
from dataclasses import dataclass

import cuda_emulator
import numpy as np
import pytest

import costtogo as ctg
from costtogo import dist, problems
from costtogo.errors import SizeLimitError
from costtogo.frontend.jit.cuda import device
from costtogo.runtime.process_group import ProcessGroup

pytest.importorskip("numba_cuda_mlir")

# The problems of the catalogue whose states are finite, and whose labels are numbers.
CATALOGUE = {
    "car-rental": problems.CarRental(capacity=5, max_move=2),
    "cleaning-robot": problems.CleaningRobot(),
    "domestic-robot": problems.DomesticRobot(),
    "inventory": problems.Inventory(),
    "lost-sales": problems.LostSales(),
    "pacman": problems.Pacman(),
    "perishable": problems.Perishable(),
    "pong": problems.Pong(),
    "queue-admission": problems.QueueAdmission(),
    "savings": problems.Savings(),
    "substitution": problems.Substitution(2, 2, 2, 4, 4),
    "windy-target": problems.WindyTarget(),
}
# Each takes seconds to compile, so the others are compiled only with COSTTOGO_EMULATE_GPU=1.
ALWAYS_COMPILED = ["car-rental", "perishable", "queue-admission", "substitution"]
IS_EMULATING = os.environ.get("COSTTOGO_EMULATE_GPU") == "1"
open_emulator = functools.cache(cuda_emulator.EmulatedDriver)


@pytest.fixture
def emulated_gpu(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("COSTTOGO_CACHE", str(tmp_path_factory.getbasetemp() / "emulated"))
    monkeypatch.setattr(device, "_open_driver", open_emulator)
    monkeypatch.setattr(
        "costtogo.frontend.jit.cuda.compiler.compile_cubin", cuda_emulator.compile_ir
    )


@pytest.fixture
def gpu(request):
    if IS_EMULATING:
        return request.getfixturevalue("emulated_gpu")
    try:
        return device.CudaDevice(ProcessGroup())
    except ctg.ModelError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["emulated_gpu", "gpu"])
def any_gpu(request):
    request.getfixturevalue(request.param)


def assert_bounds_hold(problem, *policy, **keywords):
    """Compare the bounds in up to 50 states with a far more accurate solve of the stored model."""
    run = ctg.evaluate if policy else ctg.solve
    actual = run(problem, *policy, device="cuda", **keywords)
    keywords.pop("checkpoint", None)
    expected = run(problem, *policy, matrix_free=False, tolerance=1e-10, **keywords)
    states = [*actual.model.states]
    for x in states[:: len(states) // 50 + 1]:
        (low, high), (expected_low, expected_high) = actual.bounds(x), expected.bounds(x)
        assert low <= expected_high
        assert expected_low <= high
        assert low == high or high - low <= 1e-4 * max(1, abs(low))
    return actual


def test_lost_sales_has_the_published_optimum(any_gpu):
    solution = assert_bounds_hold(problems.LostSales(lead_time=2))
    assert solution.value() == pytest.approx(6.09, abs=0.005)  # Zipkin (2008)


@pytest.mark.parametrize("name", CATALOGUE)
def test_catalogue_bounds_hold(gpu, name):
    assert_bounds_hold(CATALOGUE[name])


class KernelCompiled(BaseException):
    """Ends a solve once its first kernel is compiled."""


@pytest.mark.parametrize("name", CATALOGUE if IS_EMULATING else ALWAYS_COMPILED)
def test_catalogue_compiles_to_ptx_without_fused_products(emulated_gpu, monkeypatch, name):
    """The discovery kernel has every method of the problem, with its checks."""
    from numba_cuda_mlir.mlir_optimization import get_lto_ptx

    from costtogo.frontend.jit.cuda import compiler

    def stop_with_ptx(kernel, capability):
        raise KernelCompiled(get_lto_ptx(compiler.compile_kernel(kernel, capability).cres))

    monkeypatch.setattr(compiler, "compile_cubin", stop_with_ptx)
    monkeypatch.setattr(device, "_handles", {})
    monkeypatch.setattr(device.EntryStore, "load", lambda *_: None)
    with pytest.raises(KernelCompiled) as compiled:
        ctg.solve(CATALOGUE[name], device="cuda")
    ptx = str(compiled.value)
    assert ".target sm_90" in ptx
    assert "mul.rn.f64" in ptx
    assert "fma.rn.f64" not in ptx or name == "savings"  # its `pow` is made of them


@dataclass
class Walk(ctg.Problem):
    """Pay 1 for a step that succeeds with probability 1/2, or 3 for a sure one."""

    length: int = 300
    spacing: int = 1
    criterion: str = "total"

    def start(self):
        return self.length * self.spacing

    def actions(self):
        return 1, 3

    def noise(self, x, price):
        return {1: 0.5, 0: 0.5} if price == 1 else {1: 1.0}

    def dynamics(self, x, price, step):
        return x - step * self.spacing

    def cost(self, x, price):
        return math.inf if price == 1 and x == self.spacing else price

    def terminal(self, x):
        return x == 0


@pytest.mark.parametrize("spacing", [1, 3, 10**12], ids=["full", "sparse", "hashed"])
def test_total_cost_with_a_forbidden_action(gpu, spacing):
    low, high = assert_bounds_hold(Walk(spacing=spacing)).bounds()
    assert low <= 2 * 299 + 3 <= high


def test_finite_horizon(gpu):
    assert_bounds_hold(problems.Perishable(), horizon=7)


def test_discounting_in_continuous_time(gpu):
    assert_bounds_hold(problems.QueueAdmission(discount_rate=0.1))


def test_evaluation_of_a_tabulated_policy(gpu):
    assert_bounds_hold(problems.Perishable(), lambda x: max(0, 6 - x[0] - x[1]))


def test_evaluation_of_a_compiled_policy(gpu, monkeypatch):
    monkeypatch.setattr("costtogo.solvers.matrix_free.tabulation._MAX_INTERPRETED_STATES", 0)
    assert_bounds_hold(problems.Perishable(), lambda x: max(0, 6 - x[0] - x[1]))


def test_an_infeasible_policy_is_reported_with_its_state(gpu):
    with pytest.raises(ctg.ModelError, match=r"\(3, 3\).*takes action 11"):
        ctg.evaluate(problems.Perishable(), lambda x: 11 if x == (3, 3) else 1, device="cuda")


def test_a_checkpoint_resumes(gpu, tmp_path, monkeypatch):
    problem, path = problems.Perishable(), tmp_path / "checkpoint"
    monkeypatch.setattr("costtogo.solvers.matrix_free.checkpoint._MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("costtogo.solvers.matrix_free.checkpoint._INTERVAL_FACTOR", 0)
    launch_kernel, counts = device.CudaDevice.launch_kernel, []

    def count_launch(*arguments):
        counts[-1] += 1
        if len(counts) == 2 and counts[1] > 0.8 * counts[0]:
            raise KeyboardInterrupt
        return launch_kernel(*arguments)

    monkeypatch.setattr(device.CudaDevice, "launch_kernel", count_launch)
    counts.append(0)
    ctg.solve(problem, device="cuda")
    counts.append(0)
    with pytest.raises(KeyboardInterrupt):
        ctg.solve(problem, device="cuda", checkpoint=path)
    counts.append(0)
    assert_bounds_hold(problem, checkpoint=path)
    assert counts[2] < 0.7 * counts[0]


@dataclass
class Faulty(ctg.Problem):
    """Each field is the state in which action 1 has that fault."""

    bad_sum: int = -1
    zero_divisor: int = -1
    zero_modulus: int = -1
    bad_index: int = -1
    raised: int = -1
    prices: tuple = (1.0, 2.0)
    discount: float = 0.5

    def states(self):
        return range(200)

    def actions(self):
        return 0, 1

    def noise(self, x, u):
        return {0: 0.5, 1: 0.4 if u and x == self.bad_sum else 0.5}

    def dynamics(self, x, u, w):
        if u and x == self.raised:
            raise ValueError("out of stock")
        return x + w if x < 199 else w

    def cost(self, x, u):
        price = self.prices[2 if u and x == self.bad_index else u]
        remainder = 7 % (x - self.zero_modulus if u else 1)
        return price + remainder + min(1.0, 1 / abs(x - self.zero_divisor if u else 1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("bad_sum", "0.9"),
        ("zero_divisor", "ZeroDivisionError"),
        ("zero_modulus", "ZeroDivisionError"),
        ("bad_index", "IndexError"),
        ("raised", "out of stock"),
    ],
)
def test_a_fault_is_reported_with_its_state_and_action(any_gpu, fault, message):
    with pytest.raises(ctg.ModelError, match=r"state 131\b.*action 1\b") as raised:
        ctg.solve(Faulty(**{fault: 131}), device="cuda")
    assert message in str(raised.value)


@dataclass
class Arithmetic(ctg.Problem):
    """Every state is terminal, so its value is exactly its terminal reward."""

    rate: float = 0.1
    horizon: int = 1

    def states(self):
        return [(i, y) for i in range(-7, 8) for y in (-2.5, -0.3, 0.7, 3.0)]

    def dynamics(self, x):
        return x

    def reward(self, x):
        return 0.0

    def terminal(self, x):
        return True

    def terminal_reward(self, x):
        i, y = x
        nearest = None  # its placeholder is a nested tuple of constants
        for j in range(i):
            if nearest is None or abs(j - y) < nearest[0]:
                nearest = abs(j - y), j
        i += 0 if nearest is None else nearest[1]
        unfused = (i * self.rate + y) - i / 10
        return unfused + (i // 3 + i % -4 + round(y) + math.floor(y) + y // 0.4) * 2.0**-20


def test_arithmetic_has_the_results_of_python(gpu):
    solution = ctg.solve(problem := Arithmetic(), device="cuda")
    states = problem.states()
    assert [solution.value(x) for x in states] == [problem.terminal_reward(x) for x in states]


@dataclass
class Refused(ctg.Problem):
    """The last line of `cost` in each subclass needs what a GPU lacks."""

    weights: np.ndarray = dataclasses.field(default_factory=lambda: np.arange(1.0, 6.0))
    discount: float = 0.5

    def states(self):
        return range(5)

    def dynamics(self, x):
        return x


class UsesList(Refused):
    def cost(self, x):
        return sorted([3 * i % 4 for i in range(x + 1)])[0]


class UsesDict(Refused):
    def cost(self, x):
        return len({i % 2: i for i in range(x)})


class UsesArray(Refused):
    def cost(self, x):
        weights = self.weights
        return (weights * x)[1]


class UsesReduction(Refused):
    def cost(self, x):
        return self.weights[x:].sum()


class UsesUfunc(Refused):
    def cost(self, x):
        return np.exp(x)


class UsesDistribution(Refused):
    def cost(self, x):
        return dist.binomial(x, 0.5)[0]


@pytest.mark.parametrize(
    ("cls", "construct"),
    [
        (UsesList, "create a list"),
        (UsesDict, "create a dict"),
        (UsesArray, "create an array"),
        (UsesReduction, "call NumPy's reductions"),
        (UsesUfunc, "call NumPy's exp"),
        (UsesDistribution, "create a distribution"),
    ],
)
def test_an_unsupported_construct_is_refused_with_its_line(emulated_gpu, cls, construct):
    lines, first_line = inspect.getsourcelines(cls.cost)
    with pytest.raises(ctg.ModelError, match=f"a GPU cannot {construct}") as raised:
        ctg.solve(cls(), device="cuda")
    location = f'File "{__file__}", line {first_line + len(lines) - 1}, in cost'
    assert str(raised.value).endswith(f"{location}\n    {lines[-1].strip()}")


def test_an_allocation_beyond_the_memory_is_one_error(any_gpu):
    with pytest.raises(SizeLimitError, match=r"needs 8,388,608 MiB of GPU memory, but only [\d,]+"):
        device.CudaDevice(ProcessGroup()).allocate_zeros(2**40, float)


def test_a_model_beyond_the_memory_is_one_error(emulated_gpu, monkeypatch):
    monkeypatch.setattr(open_emulator(0), "get_memory_status", lambda: (2**22, 2**30))
    monkeypatch.setattr("costtogo.builder.implicit.discovery.BYTES_PER_STATE", 2**20)
    with pytest.raises(SizeLimitError, match=r"LostSales.*GPU memory, but only 4 MiB"):
        ctg.solve(problems.LostSales(lead_time=2), device="cuda")


def test_arrays_survive_a_round_trip(any_gpu):
    cuda = device.CudaDevice(ProcessGroup())
    matrix = np.arange(12.0).reshape(3, 4).T
    uploaded, (empty, number) = cuda.upload_arrays((matrix, (np.empty(0, bool), 5)))
    vector = cuda.allocate_zeros(5, np.uint16)
    cuda.write_array(vector[1:3], np.array([7, 8]))
    assert cuda.download_array(uploaded).tolist() == matrix.tolist()
    assert (cuda.download_array(empty).shape, number) == ((0,), 5)
    assert cuda.download_array(vector).tolist() == [0, 7, 8, 0, 0]


def test_a_missing_package_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setattr(device, "_open_driver", device.Driver)
    monkeypatch.setitem(sys.modules, "numba_cuda_mlir", None)
    with pytest.raises(ctg.ModelError, match=r'pip install "costtogo\[gpu\]"'):
        ctg.solve(problems.LostSales(), device="cuda")


def test_a_missing_gpu_is_one_error():
    code = "from costtogo.frontend.jit.cuda.driver import Driver; Driver(0)"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )
    assert 'ModelError: device="cuda" needs an NVIDIA GPU' in process.stderr.splitlines()[-1]
