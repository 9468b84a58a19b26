"""Model markets: m clients each train a model and upload it once."""

from fedlib.experiments.markets.cases import (
    MarketCase,
    field_job,
    layer_names,
    market_case,
    market_job,
    oracle_job,
)
from fedlib.experiments.markets.job import MarketJob
from fedlib.experiments.markets.settings import PARTITIONS, MarketSetup
