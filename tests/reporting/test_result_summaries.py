"""The summary of each type of result holds its values, and a repr computes nothing."""

import json

import numpy as np
import pytest

import costtogo as ctg
from costtogo import control
from costtogo.experiments.plant_assessment import PlantAssessment
from costtogo.reporting.dispatch import (
    format_html,
    format_repr,
    format_text,
    summarize_result,
)
from costtogo.reporting.summaries.exact import summarize_optimality_gap
from costtogo.reporting.summaries.plants import summarize_plant_solution
from costtogo.simulation.greedy_policy import FixedGreedyPolicy
from costtogo.solvers.results.values import START

# In the only state, "low" earns 1 per step and "high" earns 2.
TWO_ACTIONS = [("<s>", "low", "<s>", 1, 1), ("<s>", "high", "<s>", 1, 2)]


@pytest.fixture
def model():
    return ctg.MDP.from_table(TWO_ACTIONS, discount=0.5, start="<s>")


def test_a_solution_has_its_value_and_action(model):
    values = summarize_result(ctg.solve(model)).values
    assert values["value"] == pytest.approx(2 / (1 - 0.5))
    assert values["lower"] <= 4 <= values["upper"]
    assert (values["start"], values["action"], values["states"]) == ("<s>", "high", 1)


def test_an_evaluation_has_its_optimality_gap(model):
    values = summarize_optimality_gap(ctg.evaluate(model, lambda x: "low"), START, 0).values
    assert [values[key] for key in ("value", "optimum", "loss")] == pytest.approx([2, 4, 2])


def test_an_exported_policy_is_valid_json_with_infinite_values(tmp_path):
    solution = ctg.solve(ctg.MDP.from_table(TWO_ACTIONS, discount=1))
    solution.save(path := tmp_path / "policy.json")
    (record,) = json.loads(path.read_text(), parse_constant=pytest.fail)["policy"]
    assert (record["state"], record["value"]) == ("<s>", "Infinity")


def test_a_distribution_lists_its_probabilities(model):
    distribution = ctg.solve(model).stationary()
    assert summarize_result(distribution).table.rows == [("<s>", 1.0)]
    assert format_repr(distribution) == "Law({'<s>': 1})"
    assert "<td>&lt;s&gt;</td><td>1</td>" in format_html(distribution)


def test_a_heuristic_search_lists_its_candidates(model):
    best = ctg.best_heuristic(model, lambda x, action: action, ["low", "high"])
    assert dict(summarize_result(best).table.rows) == pytest.approx({"low": 2, "high": 4})
    assert repr(best) == "BestHeuristic(parameter='high', value=4, loss=0, of 2 candidates)"


def test_a_regulator_has_the_riccati_solution():
    # With A = B = Q = R = 1, P solves P**2 = P + 1, and K = P / (1 + P).
    plant, golden_ratio = control.LinearPlant(*np.ones((4, 1, 1))), (1 + 5**0.5) / 2
    summary = summarize_plant_solution(PlantAssessment(plant, control.solve(plant), start=[2.0]))
    assert summary.values["value"] == pytest.approx(4 * golden_ratio)
    assert summary.values["action"] == pytest.approx([-2 / golden_ratio])
    assert [row[1] for row in summary.table.rows] == pytest.approx([1 / golden_ratio, golden_ratio])


def test_a_repr_does_not_solve_for_the_bias():
    cycle = ctg.MDP.from_table([(0, "go", 1, 1, 0), (1, "go", 0, 1, 2)])
    solution = ctg.solve(cycle, criterion="average")
    solution.solved = solution.solved._replace(bias=lambda: pytest.fail("The bias was computed."))
    assert format_repr(solution).splitlines()[-1].split() == ["0..1", "go", "1"]
    solution.solved = ctg.solve(cycle, criterion="average").solved
    assert format_text(solution).splitlines()[-1].split() == ["0..1", "go", "-0.5", "to", "0.5"]


def test_a_repr_does_not_simulate():
    class CountingPolicy(FixedGreedyPolicy):
        title, simulation_count = "A policy", 0

        def worth(self):
            self.simulation_count += 1
            return ctg.Estimate.of(np.full(4, 3.0), 0.95)

    policy = CountingPolicy()
    assert "A policy" in format_repr(policy) and policy.simulation_count == 0
    assert "Value:  3 ± 0 (simulated: 4 episodes" in format_text(policy)
    assert policy.simulation_count == 1


def test_an_unknown_type_has_no_summary():
    with pytest.raises(TypeError, match="of type int"):
        summarize_result(3)
