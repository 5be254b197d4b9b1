"""Merge each state-action pair's outcomes into a transition row and an expected reward.

Interpreted and compiled problems, tables and stochastic policies all use this module, so equal
outcomes always give the same model.
"""

from typing import NamedTuple

import numpy as np

from costtogo.model.sparse_mdp import Outcomes, TransitionMatrix
from costtogo.model.validation import find_probability_error, get_row_sum_tolerance
from costtogo.runtime.arrays import (
    EPSILON,
    FloatBuffer,
    IndexBuffer,
)
from costtogo.runtime.kernels import kernel
from costtogo.runtime.memory import Allocator

_HASH_MULTIPLIER = np.uint64(0x9E3779B1)


class MergedOutcomes(NamedTuple):
    """Stochastic rows without duplicate successors, and expected rewards (-inf if forbidden)."""

    rows: TransitionMatrix
    reward: np.ndarray
    reward_cancellation: np.ndarray  # empty if nothing cancels
    roundoff: float
    invalid_pair: int | None  # the first pair with invalid probabilities or rewards


def merge_outcomes(
    outcomes: Outcomes, are_rates: bool = False, allocate: Allocator = np.empty
) -> MergedOutcomes:
    """Merge duplicate successors in `outcomes`, normalize the rows and compute expected rewards.

    If `are_rates`, rows hold rates and are not normalized, and rewards are per unit time.
    `allocate` provides the arrays of the result.
    """
    n_pairs, outcome_count = len(outcomes.indptr) - 1, int(outcomes.indptr[-1])
    max_outcome_count = int(np.diff(outcomes.indptr).max(initial=0))
    indptr, indices = allocate(n_pairs + 1, np.uint32), allocate(outcome_count, np.uint32)
    probability = allocate(outcome_count, np.float64)
    reward, reward_cancellation = allocate(n_pairs, np.float64), allocate(n_pairs, np.float64)
    hash_table = np.zeros(max(1024, 4 << max_outcome_count.bit_length()), np.uint32)
    invalid_pair, has_cancellation = _merge_duplicates(
        outcomes, are_rates, hash_table, indptr, indices, probability, reward, reward_cancellation
    )
    return MergedOutcomes(
        TransitionMatrix.from_arrays(indptr, indices[: indptr[-1]], probability[: indptr[-1]]),
        reward,
        reward_cancellation if has_cancellation else reward_cancellation[:0].copy(),
        (2 * max_outcome_count + 2) * EPSILON,
        None if invalid_pair < 0 else invalid_pair,
    )


@kernel
def _merge_duplicates(
    outcomes: Outcomes,
    are_rates: bool,
    hash_table: IndexBuffer,
    indptr: IndexBuffer,
    indices: IndexBuffer,
    probability: FloatBuffer,
    reward: FloatBuffer,
    reward_cancellation: FloatBuffer,
) -> tuple[int, bool]:
    """Fill the output arrays. Return the first invalid pair or -1, and whether rewards cancel.

    `hash_table` maps a successor to its entry index plus 1, with linear probing. A slot that an
    earlier row filled counts as empty.
    """
    one, mask = np.uint64(1), np.uint64(hash_table.size - 1)
    entry_count, invalid_pair, has_cancellation = np.uint64(0), -1, False
    indptr[0] = 0
    for pair in range(reward.size):
        begin = entry_count
        total = min_probability = positive_sum = negative_sum = merged_probability = 0.0
        entry, previous_successor = begin, -1  # cached, since successors often repeat
        for outcome in range(outcomes.indptr[pair], outcomes.indptr[pair + 1]):
            p, successor = outcomes.probability[outcome], outcomes.indices[outcome]
            if p == 0:
                continue
            weighted_reward = p * outcomes.reward[outcome]
            total += p
            min_probability = min(min_probability, p)
            positive_sum += 0.0 if weighted_reward < 0 else weighted_reward
            negative_sum += weighted_reward if weighted_reward < 0 else 0.0
            if successor != previous_successor:
                slot = (successor * _HASH_MULTIPLIER >> np.uint64(16)) & mask
                while hash_table[slot] > begin and indices[hash_table[slot] - one] != successor:
                    slot = (slot + one) & mask
                if hash_table[slot] > begin:
                    entry = hash_table[slot] - one
                    merged_probability = probability[entry]
                else:
                    entry, merged_probability, indices[entry_count] = entry_count, 0.0, successor
                    entry_count += one
                    hash_table[slot] = entry_count
                previous_successor = int(successor)
            merged_probability += p
            probability[entry] = merged_probability
        indptr[pair + 1] = entry_count
        reward[pair] = positive_sum + negative_sum
        reward_cancellation[pair] = 2 * min(positive_sum, -negative_sum)
        has_cancellation |= bool(reward_cancellation[pair] != 0)
        outcome_count = outcomes.indptr[pair + 1] - outcomes.indptr[pair]
        if total and abs(total - 1) > outcome_count * EPSILON and not are_rates:
            reward[pair] /= total
            for index in range(begin, entry_count):
                probability[index] /= total
        is_distribution = min_probability >= 0 and (
            total < np.inf if are_rates else abs(total - 1) <= get_row_sum_tolerance(outcome_count)
        )
        if invalid_pair < 0 and not (
            positive_sum < np.inf and (is_distribution or negative_sum == -np.inf)
        ):
            invalid_pair = pair
    return invalid_pair, has_cancellation


def describe_outcome_error(
    outcomes: Outcomes, pair: int, sense: str, are_rates: bool = False
) -> str:
    """Describe the error in `pair`, which `merge_outcomes` reported as invalid."""
    span = slice(outcomes.indptr[pair], outcomes.indptr[pair + 1])
    probabilities = outcomes.probability[span]
    invalid_rates = probabilities[~((probabilities >= 0) & (probabilities < np.inf))]
    if are_rates and invalid_rates.size:
        return f"a rate is {invalid_rates[0]}".replace("nan", "NaN")
    if not are_rates and (cause := find_probability_error(probabilities)):
        return cause
    noun, infinity = ("reward", "inf") if sense == "max" else ("cost", "-inf")
    return f"the {noun} is {'NaN' if np.isnan(outcomes.reward[span]).any() else infinity}"
