"""The Bellman operator of a `StateSpace`, whose kernels recompute the outcomes in every sweep."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from costtogo.builder.implicit.launcher import Launcher
from costtogo.builder.implicit.state_space import StateSpace
from costtogo.errors import ModelError
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.codegen import Program
from costtogo.frontend.jit.context import StageTables
from costtogo.frontend.jit.matrix_free import backup_sink, discovery_sink
from costtogo.frontend.jit.matrix_free.backup_sink import BackupData
from costtogo.frontend.jit.matrix_free.device import DeviceArray
from costtogo.frontend.jit.matrix_free.key_maps import SetView
from costtogo.frontend.jit.matrix_free.programs import BackupProgram, BackupVariant
from costtogo.model.distributions import truncate_tails
from costtogo.model.kinds.continuous_time import ContinuousTimeKind
from costtogo.runtime.arrays import EPSILON, as_read_only
from costtogo.solvers.bellman.error_bounds import UNDERFLOW_ERROR
from costtogo.solvers.bellman.residual import BellmanResidual
from costtogo.solvers.iterative.underflow import UNDERFLOW_THRESHOLD
from costtogo.solvers.matrix_free import UnsupportedError


@dataclass(eq=False)
class Vector:
    """A value for each state, on the device, and the residual of the sweep that wrote them."""

    array: DeviceArray
    residual: BellmanResidual = BellmanResidual(0.0, 0.0, 0.0, 0.0, 0.0)  # noqa: RUF009 (immutable)
    has_infinite: bool = False


class MatrixFreeOperator:
    """Implements `BellmanOperator` for stage `stage` of `space`.

    A policy holds `backup_sink.TERMINAL`, or 1 + an index in `space.actions`. A terminal state
    keeps its terminal reward. Residuals include 0 if there is one, and omit infinite values.
    """

    supports_matrix_methods = False

    def __init__(self, space: StateSpace, launcher: Launcher) -> None:
        self.space, self.launcher, self.stage = space, launcher, 0
        self.visited_outcomes = 0.0  # an estimate of the work so far
        signature, device = space.signature, launcher.device
        maxima = space.maxima.clip(0.0).sum(axis=0)  # over the phases of one step
        self.discount, self.duration = signature.objective.discount, 1.0
        if signature.is_continuous:
            kind = ContinuousTimeKind.from_exit_rate(maxima[discovery_sink.MAX_TOTAL])
            self.discount, self.duration = kind.get_exact_discounting(signature.objective)
        gain, loss = maxima[discovery_sink.MAX_GAIN], maxima[discovery_sink.MAX_LOSS]
        self.max_abs_reward = self.duration * max(gain, loss)
        self._cancellation = 2 * self.duration * min(gain, loss)
        # The size of what cancels, or is paid at the end, in any value that may be near zero.
        ends = [discovery_sink.MAX_TERMINAL_REWARD, discovery_sink.MAX_TERMINAL_COST]
        self.gross_size = float(max(self._cancellation, *maxima[ends]))
        operation_count = 2 * maxima[discovery_sink.MAX_OUTCOMES] + 8 * space.phase_count
        self._roundoff = operation_count * EPSILON + 2 * maxima[discovery_sink.MAX_RARE_MASS]
        self.has_terminal_states = bool(space.sums[0, discovery_sink.TERMINAL_COUNT])
        self._rare_reward = maxima[discovery_sink.MAX_RARE_REWARD]
        is_unbounded = math.inf in (self._rare_reward, maxima[discovery_sink.MAX_TERMINAL_COST])
        self.skips_rare_outcomes = not (is_unbounded or signature.is_continuous)
        self._skipped_reward = 0.0  # in the latest sweep

        self._may_forbid = bool(maxima[discovery_sink.HAS_FORBIDDEN])
        self.policy_type = np.uint16 if len(space.actions) < 2**16 else np.uint32
        action_codes = space.actions.get_rows(np.arange(len(space.actions))).ravel()
        self.actions = device.upload_arrays((space.actions.to_view(), action_codes))
        self._no_values = device.allocate_zeros(0, np.float64)
        self._no_policy = device.allocate_zeros(0, self.policy_type)
        with truncate_tails(space.tail):
            self.interpreter = Interpreter(signature, space.tail)
        cache = functools.lru_cache(maxsize=2 * space.phase_count + 2)
        self.get_view, self._get_tables = cache(self._upload_view), cache(self._upload_tables)
        self._get_partition = cache(self._make_partition)
        self._get_program = functools.cache(self._compile_program)
        self._get_buffer = functools.lru_cache(maxsize=2)(self._allocate_buffer)

    def check_tails(self, value_scale: float) -> None:
        """Raise UnsupportedError unless the rewards have died out where the tails are truncated."""
        edge_reward = self.space.maxima[:, discovery_sink.MAX_EDGE_REWARD].clip(0.0).sum()
        max_error = self._roundoff * (value_scale + self._cancellation) + UNDERFLOW_THRESHOLD
        if self.space.is_truncated and self.duration * edge_reward > max_error:
            raise UnsupportedError(
                "a reward or cost that still matters at a tail probability of "
                f"{self.space.tail:g}. Clip the distribution with high="
            )

    def replace_launcher(self, launcher: Launcher) -> None:
        """Continue on the same device, with the process group of `launcher`."""
        self.launcher = launcher
        self._get_partition.cache_clear()
        self._get_program(False)  # this copies the data that discovery has checked

    def make_zero_vector(self) -> Vector:
        """Return a new vector of zeros for the states of `stage`."""
        size = len(self.space.get_layer(self.stage))
        return Vector(self.launcher.device.allocate_zeros(size, np.float64))

    def make_initial_policy(self) -> DeviceArray:
        """Return a new policy for `stage`. It is valid only after a backup."""
        size = len(self.space.get_layer(self.stage))
        return self.launcher.device.allocate_zeros(size, self.policy_type)

    def make_horizon_vector(self) -> Vector:
        """Return the terminal reward of each state of `stage`."""
        result = self.make_zero_vector()
        policy = MatrixFreeOperator.make_initial_policy(self)
        self._run_phase(0, self._no_values, result, policy, self._is_greedy, is_last=True)
        return result

    _is_greedy = True  # in a backup

    def apply_backup(self, v: Vector, policy: DeviceArray, result: Vector | None = None) -> Vector:
        """Return T v, in `result` if that is given, and make `policy` greedy for `v`."""
        result = self._sweep(v, policy, result or self.make_zero_vector(), self._is_greedy)
        if self._skipped_reward > self._roundoff * result.residual.Tv_norm:
            self.skips_rare_outcomes = False  # they would dominate the rounding error
            return self.apply_backup(v, policy, result)
        return result

    def apply_policy(self, v: Vector, policy: DeviceArray, sweep_count: int = 1) -> Vector:
        """Apply v <- r + discount * P v under `policy` `sweep_count` times, to a new vector."""
        for _ in range(sweep_count):
            v = self.sweep_policy(v, policy, self.make_zero_vector())
        return v

    def sweep_policy(
        self, v: Vector, policy: DeviceArray, result: Vector, damping: float = 0, shift: float = 0
    ) -> Vector:
        """Write damping * v + (1 - damping) * T_policy v - shift to `result`, and return it."""
        return self._sweep(v, policy, result, False, damping=float(damping), shift=float(shift))

    def compute_residual(self, v: Vector, Tv: Vector) -> BellmanResidual:
        """Return the extremes that the sweep from `v` to `Tv` measured."""
        return Tv.residual

    def get_rounding_bound(self, residual: BellmanResidual) -> float:
        """Bound the error of each entry of the latest sweep, from rounding and skipped outcomes."""
        scale = residual.rounding_scale + self._cancellation
        return 3 * self._roundoff * scale + 2 * self._skipped_reward + UNDERFLOW_ERROR

    def to_arrays(self, v: Vector, policy: DeviceArray) -> tuple[np.ndarray, np.ndarray]:
        """Return `v` and `policy` in host memory."""
        return self.download_values(v), self.launcher.device.download_array(policy)

    def download_values(self, v: Vector) -> np.ndarray:
        """Return `v` in host memory, which it may share."""
        return self.launcher.device.download_array(v.array)

    def _sweep(
        self, v: Vector, policy: DeviceArray, result: Vector, is_greedy: bool, **weights: Any
    ) -> Vector:
        """Run the phases of one step backward, from `v` to `result`."""
        self._skipped_reward = self._rare_reward if self.skips_rare_outcomes else 0.0
        values = v.array
        for phase in range(self.space.phase_count - 1, 0, -1):
            buffer = self._get_buffer(phase % 2)
            post_values = Vector(buffer[: len(self.space.get_layer(self.stage, phase))])
            self._run_phase(phase, values, post_values, self._no_policy, is_greedy=False)
            values = post_values.array
        if self.space.signature.objective.horizon is None:
            self._run_phase(0, values, result, policy, is_greedy, v.array, **weights)
        else:  # `v` belongs to the next stage
            self._run_phase(0, values, result, policy, is_greedy)
            result.residual = result.residual._replace(v_norm=v.residual.Tv_norm)
        return result

    def _run_phase(
        self,
        phase: int,
        next_values: DeviceArray,
        result: Vector,
        policy: DeviceArray,
        is_greedy: bool,
        previous_values: DeviceArray = None,
        is_last: bool = False,
        damping: float = 0.0,
        shift: float = 0.0,
    ) -> None:
        space, launcher = self.space, self.launcher
        k = self.stage if space.has_stages else 0
        program, fields = self._get_program(is_greedy)
        data = BackupData(
            self.get_view(k, phase),
            self.get_view(k, phase + (not is_last)),
            *self.actions,
            policy,
            next_values,
            result.array,
            self._no_values if previous_values is None else previous_values,
            previous_values is not None,
            self.discount if phase + 1 == space.phase_count else 1.0,
            self.duration,
            discovery_sink.RARE_PROBABILITY * self.skips_rare_outcomes,
            damping,
            shift,
        )
        table_stage = k if space.signature.is_staged and not is_last else 0
        tables = self._get_tables(program, table_stage, data.min_probability)
        partition, boundaries, outcome_count = self._get_partition(k, phase, is_greedy)
        arguments = fields, tables, data, phase - 1, self.stage, is_last
        maxima, _, failed_key = launcher.run_kernel(program, arguments, partition)
        if failed_key >= 0:
            raise ModelError(f"The data of {space.signature.name} changed while it was solved.")
        launcher.share_results(result.array, boundaries)
        if is_greedy:
            launcher.share_results(policy, boundaries)
        self.visited_outcomes += outcome_count
        result.residual = self._summarize_maxima(maxima.tolist())
        result.has_infinite = bool(maxima[backup_sink.HAS_INFINITE] > 0)

    def _summarize_maxima(self, maxima: list[float]) -> BellmanResidual:
        high, low = maxima[backup_sink.MAX_RISE], -maxima[backup_sink.MAX_FALL]
        if self.has_terminal_states or high < low:
            high, low = max(high, 0.0), min(low, 0.0)
        Tv_min, Tv_max = -maxima[backup_sink.MAX_NEGATED_VALUE], maxima[backup_sink.MAX_VALUE]
        if self.space.signature.objective.horizon is not None:
            Tv_min, Tv_max = low, high  # these include terminal states
        elif Tv_max < Tv_min:
            Tv_min = Tv_max = 0.0
        v_norm = max(maxima[backup_sink.MAX_ABS_PREVIOUS], 0.0)
        return BellmanResidual(low, high, Tv_min, Tv_max, v_norm)

    def _allocate_buffer(self, parity: int) -> DeviceArray:
        sizes = [len(layer) for stage in self.space.layers for layer in stage[2 - parity :: 2]]
        self.launcher.device.check_memory(8 * max(sizes), "A vector of post-decision values")
        return self.launcher.device.allocate_zeros(max(sizes), np.float64)

    def _upload_view(self, k: int, phase: int) -> SetView:
        if phase == self.space.phase_count:
            return self.get_view(k + self.space.has_stages, 0)
        return self.launcher.device.upload_arrays(self.space.get_layer(k, phase).to_view())

    def _make_partition(self, k: int, phase: int, is_greedy: bool) -> tuple[Any, Any, float]:
        """Return the words of each launch, the corresponding indices, and their outcome count."""
        offsets = self.space.get_layer(k, phase).offsets
        outcome_count = self.space.estimate_outcomes(k, phase, is_greedy)
        partition = self.launcher.partition_words(offsets, outcome_count)
        return partition, offsets[partition], outcome_count

    def _upload_tables(self, program: Program, k: int, min_probability: float) -> StageTables:
        with truncate_tails(self.space.tail):
            action_codes, codes, probabilities, offsets = program.make_tables(self.interpreter, k)
        is_kept = probabilities > min_probability
        codes = codes.reshape(-1, program.encodings.noise.width)[is_kept].ravel()
        arrays = codes, probabilities[is_kept], np.append(0, np.cumsum(is_kept))[offsets]
        tables = StageTables(action_codes, *map(as_read_only, arrays))
        return self.launcher.device.upload_arrays(tables)

    def _compile_program(self, is_greedy: bool) -> tuple[Program, tuple]:
        """Return a kernel, and a copy of the problem's data: the kernel does not check it again."""
        space, signature = self.space, self.space.signature
        label_sets = [space.actions, *(layer for stage in space.layers for layer in stage)]
        may_hash = any(labels.keys.is_hashed for labels in label_sets)
        variant = BackupVariant(is_greedy, is_greedy and self._may_forbid, may_hash)
        device, no_values = self.launcher.device, np.empty(0)
        view, actions = space.get_layer(0).to_view(), space.actions.to_view()
        no_codes, no_policy = np.empty(0, np.int64), np.empty(0, self.policy_type)
        other_items: Any = *[no_values] * 3, False, *[0.0] * 5
        data = BackupData(view, view, actions, no_codes, no_policy, *other_items)
        try:
            with truncate_tails(space.tail):
                program = BackupProgram.get_program(
                    device, signature, space.codec.encodings, space.is_exact, variant
                )
                fields = _copy_arrays(
                    program.captured_values.read_fields(signature.problem, space.tail)
                )
                tables = program.make_tables(self.interpreter, 0)
            program.compile_for((fields, tables, data, -1, 0, False))
        except UncompilableError as reason:
            raise ModelError(f"{signature.name} cannot be compiled: {reason}") from reason
        return program, device.upload_arrays(fields)


class FixedPolicyOperator(MatrixFreeOperator):
    """The operator T_policy. `get_policy(k)` is the table of the policy at stage k."""

    _is_greedy = False

    def __init__(self, space: StateSpace, launcher: Launcher, get_policy: Any) -> None:
        super().__init__(space, launcher)
        self._get_policy = get_policy

    def make_initial_policy(self) -> DeviceArray:
        return self._get_policy(self)


def _copy_arrays(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_copy_arrays, value))
    if isinstance(value, np.ndarray):
        return as_read_only(value.copy())
    return value
