"""The catalogue of standard problems. Each module is also an example to copy."""

from costtogo.model.problem import Problem
from costtogo.problems.blackjack import Blackjack
from costtogo.problems.bobs_friend import BobsFriend
from costtogo.problems.bus_engine import BusEngine
from costtogo.problems.car_rental import CarRental
from costtogo.problems.cleaning_robot import CleaningRobot
from costtogo.problems.cliff_walking import CliffWalking
from costtogo.problems.domestic_robot import DomesticRobot
from costtogo.problems.forest import Forest
from costtogo.problems.gambler import Gambler
from costtogo.problems.gridworld import Gridworld
from costtogo.problems.growth import Growth
from costtogo.problems.inventory import Inventory
from costtogo.problems.lost_sales import LostSales
from costtogo.problems.machine_replacement import MachineReplacement
from costtogo.problems.mountain_car import MountainCar
from costtogo.problems.pacman import Pacman
from costtogo.problems.perishable import Perishable
from costtogo.problems.plants import PLANTS
from costtogo.problems.pong import Pong
from costtogo.problems.queue_admission import QueueAdmission
from costtogo.problems.random_walk import RandomWalk
from costtogo.problems.recycling_robot import RecyclingRobot
from costtogo.problems.savings import Savings
from costtogo.problems.substitution import Substitution
from costtogo.problems.toymaker import Toymaker
from costtogo.problems.windy_gridworld import WindyGridworld
from costtogo.problems.windy_target import WindyTarget

CATALOGUE: dict[str, type[Problem]] = {
    "inventory": Inventory,
    "bobs-friend": BobsFriend,
    "cleaning-robot": CleaningRobot,
    "machine-replacement": MachineReplacement,
    "gridworld": Gridworld,
    "recycling-robot": RecyclingRobot,
    "savings": Savings,
    "lost-sales": LostSales,
    "perishable": Perishable,
    "substitution": Substitution,
    "car-rental": CarRental,
    "gambler": Gambler,
    "blackjack": Blackjack,
    "windy-gridworld": WindyGridworld,
    "cliff-walking": CliffWalking,
    "queue-admission": QueueAdmission,
    "bus-engine": BusEngine,
    "pong": Pong,
    "forest": Forest,
    "toymaker": Toymaker,
    "random-walk": RandomWalk,
    "windy-target": WindyTarget,
    "domestic-robot": DomesticRobot,
    "pacman": Pacman,
    "mountain-car": MountainCar,
    "growth": Growth,
}
# The names registered with Gymnasium, as costtogo/NAME-v0.
ENVIRONMENTS = [*CATALOGUE, *PLANTS, "gaussian-bandit", "bernoulli-bandit", "drifting-bandit"]
