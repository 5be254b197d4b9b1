"""The commands that simulate and train."""

import json

import gymnasium as gym
import pandas as pd
import pytest
from cli_runner import make_output_reader

import costtogo as ctg


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """A function that runs a command line, and returns its error message or else stdout."""
    return make_output_reader(tmp_path, monkeypatch, capsys)


def test_simulate_a_plant(cli):
    """Full push for a unit of time and then full brake bring the mass to rest."""
    command_line = (
        "simulate double-integrator --policy optimal --policy random --episodes 2 --seed 0"
    )
    optimal, _ = json.loads(cli(f"{command_line} --json"))["policies"]
    assert optimal["mean"] == pytest.approx(2, abs=0.02)
    assert "--average does not apply" in cli(f"{command_line} --average")


def test_simulate_estimates_and_compares_policy_values(cli):
    command_line = (
        "simulate blackjack --policy optimal --policy stick_on_20 --episodes 400000 --seed 0"
    )
    optimal, heuristic = json.loads(cli(f"{command_line} --json"))["policies"]
    assert (optimal["mean"], heuristic["mean"]) == pytest.approx((-0.046556, -0.353554), abs=0.005)
    assert (
        heuristic["difference_lower"] < heuristic["difference"] < heuristic["difference_upper"] < 0
    )
    assert "less optimal" in cli(command_line)
    (lake,) = json.loads(cli("simulate FrozenLake-v1 --seed 0 --episodes 50000 --json"))["policies"]
    assert lake["mean"] == pytest.approx(14 / 17, abs=0.01)


def test_train_save_and_resume(cli):
    command_line = (
        "train inventory --horizon 3 --with alpha=harmonic(power=0.8) --with epsilon=0.3 --seed 0"
    )
    uninterrupted = json.loads(cli(f"{command_line} --episodes 4000 --json"))
    assert (
        uninterrupted["value"],
        uninterrupted["optimum"],
        uninterrupted["gap"],
    ) == pytest.approx((3.7, 3.7, 0))
    assert "Optimum:" in cli(f"{command_line} --episodes 1000 --out half.ctg")
    resumed = json.loads(
        cli("train inventory --horizon 3 --resume half.ctg --episodes 3000 --json")
    )
    assert resumed["error"] == uninterrupted["error"]
    assert "half.ctg" in cli("simulate inventory --horizon 3 --policy half.ctg")
    assert "must be a costtogo.Problem or an MDP, got <QLearning" in cli("solve half.ctg")
    assert json.loads(cli("train Blackjack-v1 --episodes 50 --json"))["episodes"] == 50


def test_train_and_reproduce_write_learning_curves(cli, tmp_path):
    command_line = (
        "train gambler --agent sarsa --agent n-step-sarsa --with n=2 --runs 3 --steps 100 --seed 0"
    )
    assert "optimum" in cli(f"{command_line} --out curves.csv")
    assert pd.read_csv(tmp_path / "curves.csv").shape == (2 * 3 * 21, 7)
    scores = json.loads(cli("train gaussian-bandit --agent ucb --runs 20 --out ucb.png --json"))
    assert (scores["steps"], list(scores["agents"]["ucb"])) == (
        1000,
        ["reward", "optimal", "regret"],
    )
    assert "optimum" in cli("reproduce ten-armed --runs 10")
    for name in ("ucb.png", "ten-armed.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train inventory --agent qlearning", "Did you mean 'q-learning'"),
        ("train inventory --with alpha=2", "step size alpha"),
        ("train inventory --with lr=0.1", "No selected learner has a setting 'lr'"),
        ("train inventory --with epsilon=linear(1,0)", "missing a required argument: 'over'"),
        ("train inventory --with epsilon=cosine(1)", "no schedule or features 'cosine'"),
        ("train inventory --runs 2 --out a.ctg", "--out for learning curves must end in"),
        ("train inventory --out nowhere/a.ctg", "no such directory"),
        ("train inventory --resume missing.ctg", "cannot read it"),
        ("train CartPole-v1", "is continuous"),
        ("train Nothing-v0", "Gymnasium cannot make"),
        ("train gaussian-bandit --set arms=0", "number of arms"),
        ("simulate inventory --policy best", "no policy 'best'"),
        ("simulate inventory --confidence 95", "confidence"),
        ("reproduce clif", "Did you mean 'cliff'"),
        ("reproduce cliff --out a.txt", "A figure is saved as"),
    ],
)
def test_invalid_arguments_give_an_error_message(cli, command_line, message):
    assert message in cli(command_line)


def test_a_learner_is_not_saved_as_a_table(tmp_path):
    with pytest.raises(ctg.ModelError, match=r"saved as \.ctg"):
        ctg.agents.UCB(ctg.agents.GaussianBandit()).save(tmp_path / "ucb.csv")


@pytest.mark.slow
def test_solve_and_train_with_continuous_states(cli):
    result = json.loads(cli("solve growth --grid 0.02:2:101 --refine --json"))
    exact = ctg.problems.Growth().exact_value(1)
    assert abs(result["refined_value"] - exact) < abs(result["value"] - exact) < 0.003
    assert result["worth"]["lower"] < exact < result["worth"]["upper"]
    assert "The answer is approximate" in cli("solve growth")
    assert "LOW:HIGH:N" in cli("solve growth --grid 0:2")
    command_line = (
        "train mountain-car --agent linear-sarsa --with features=tiles(8,(8,8)) --with epsilon=0"
    )
    assert json.loads(cli(f"{command_line} --seed 0 --json"))["simulated_worth"] < 120


def test_simulate_a_gymnasium_environment_with_no_table(cli):
    cli("train Blackjack-v1 --episodes 50 --seed 0 --out agent.ctg")
    command_line = (
        "simulate Blackjack-v1 --policy agent.ctg --policy random --episodes 40 --seed 0 --json"
    )
    saved, _ = json.loads(cli(command_line))["policies"]
    expected = ctg.simulate(gym.make("Blackjack-v1"), ctg.load("agent.ctg"), 40, seed=0)
    assert saved["mean"] == pytest.approx(expected.mean)
    assert "optimal policy is unknown" in cli("simulate Blackjack-v1")


@pytest.mark.parametrize("model", ["pendulum", "cart-pole", "inventory", "Blackjack-v1"])
def test_the_listed_policies_exclude_the_methods_of_the_model(cli, model):
    assert cli(f"simulate {model} --policy zzz").endswith("The choices are optimal, random.")
