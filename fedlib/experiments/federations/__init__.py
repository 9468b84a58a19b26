"""Federations: clients that train together, round by round, under a personalized method."""

from fedlib.experiments.federations.cases import federation_case, tuned_method
from fedlib.experiments.federations.job import FederationCase, History, PersonalJob
from fedlib.experiments.federations.settings import FederationSetup
