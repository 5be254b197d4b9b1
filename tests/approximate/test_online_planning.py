"""The rollout algorithm and Monte Carlo tree search."""

import pytest

import costtogo as ctg
from costtogo import problems
from costtogo.approximate import Rollout, TreeSearch


def order_nothing(stock):
    return 0


@pytest.mark.parametrize(
    ("compiled", "samples", "error"), [(True, 100_000, 0.03), (False, 500, 0.4)]
)
def test_rollout_estimates_the_base_policys_q(compiled, samples, error):
    problem = problems.Inventory(horizon=3)
    base = ctg.evaluate(problem, order_nothing)
    planner = Rollout(problem, order_nothing, samples=samples, compiled=compiled)
    expected = {
        u: sum(
            p * (problem.cost(0, u, w) + base.value(problem.dynamics(0, u, w), 1))
            for w, p in problem.noise().items()
        )
        for u in range(3)
    }
    assert planner.q(0) == pytest.approx(expected, abs=error)
    assert ctg.evaluate(problem, planner).value() == pytest.approx(3.7)


@pytest.mark.slow
def test_rollout_improves_on_the_best_base_stock():
    problem = problems.LostSales()

    def order_base_stock(x):
        return problem.base_stock(x, 19)

    planner = Rollout(problem, order_base_stock, samples=300)
    evaluation = ctg.evaluate(problem, planner)
    assert evaluation.loss() < ctg.evaluate(problem, order_base_stock).loss() / 4
    assert abs(planner.worth().mean - evaluation.value()) < 2 * planner.worth().margin
    assert "approximate" in repr(planner)
    # Repeat on a problem with too many states to enumerate.
    problem = problems.LostSales(lead_time=12)
    assert Rollout(problem, lambda x: problem.base_stock(x, 60)).action((0,) * 12) >= 5


@pytest.mark.parametrize(("compiled", "simulations"), [(True, 30_000), (False, 1500)])
def test_tree_search_finds_the_optimum(compiled, simulations):
    problem = problems.Inventory(horizon=3)
    planner = TreeSearch(problem, simulations=simulations, compiled=compiled)
    assert ctg.evaluate(problem, planner).losses.max() == 0
    assert planner.value(0) == pytest.approx(3.7, abs=0.2 if compiled else 1)


@pytest.mark.slow
def test_tree_search_is_near_optimal_on_pacman():
    game = problems.Pacman()
    planner = TreeSearch(env := ctg.make_env(game), game.cautious, depth=30)
    assert ctg.evaluate(game, planner).loss() < 0.05 * ctg.solve(game).value()
    assert ctg.train(env, planner, 5, seed=0)[0]["Accumulated Reward"].min() > 0  # all won
    assert ctg.evaluate(game, ctg.Agent()).value() < 0


def test_pacman_and_domestic_robot_closed_form_values():
    # The ghost must step west, and Pacman is at the last pellet before it can come further.
    assert ctg.solve(problems.Pacman("P.. G")).value() == 2 * (10 - 1) + 500
    # Here it gets there first, and Pacman runs into it.
    assert (
        ctg.evaluate(problems.Pacman("P .G"), lambda game: 2 if game.pacman < 3 else 3).value()
        == -502
    )
    robot = ctg.solve(problems.DomesticRobot(1, 4, ((0, 1), (0, 3))))
    assert robot.value() == pytest.approx(10 * 0.95 + 10 * 0.95**4)
    assert robot.q((0, 1, 2))[0, 0] == pytest.approx(-20 + 0.95 * (10 + 10 * 0.95**3))
    for layout in problems.pacman.LAYOUTS:
        game = problems.Pacman(layout)
        assert game.features(game.start()).shape == (10,)
    with pytest.raises(ctg.ModelError, match="The layout is one of"):
        problems.Pacman("huge")


def test_invalid_arguments_are_rejected():
    with pytest.raises(ctg.ModelError, match="This needs a Problem"):
        Rollout(ctg.build(problems.Inventory()))
    with pytest.raises(ctg.ModelError, match="simulations must be an integer"):
        TreeSearch(problems.Inventory(), simulations=0)
    with pytest.raises(ctg.ModelError, match="action 7: the action is not feasible"):
        Rollout(problems.Inventory(), lambda x: 7, compiled=False).action(0)
