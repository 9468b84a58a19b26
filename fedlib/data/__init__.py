"""Datasets, and the ways of dealing them out to clients."""

from fedlib.data.dataset import Dataset
from fedlib.data.partitions import (
    SCHEMES,
    Split,
    as_dealt,
    class_counts,
    default_k,
    partition,
    partition_label,
)
from fedlib.data.sources import DATASETS, DataUnavailable, load_dataset
from fedlib.data.sources.outlines import outline
