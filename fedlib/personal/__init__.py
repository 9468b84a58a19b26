"""Personalized federated learning: one round loop, and a short file for each method."""

from fedlib.personal.federation import Federation, Round
from fedlib.personal.hypernetwork import Hypernetwork
from fedlib.personal.loop import Progress, client_models, run_rounds, score, summarise
from fedlib.personal.method import Method, State, Traffic, setting
from fedlib.personal.registry import METHODS, make_method
