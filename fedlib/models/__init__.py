"""The papers' architectures, the names of their layers, and their FLOPs."""

from fedlib.models.catalogue import ARCHITECTURES, build, label, named_layers
from fedlib.models.counting import flops
