"""One-shot federated learning: choose K of m uploaded models without data, and let them vote."""

from fedlib.oneshot.filtering import threshold
from fedlib.oneshot.market import Market
from fedlib.oneshot.select import (
    Selection,
    SelectionWarning,
    Settings,
    Steps,
    cv,
    dedes,
    ds,
    ld,
    rs,
)
from fedlib.oneshot.selectors import SELECTORS, selector
from fedlib.oneshot.votes import voter
from fedlib.oneshot.voting import lazy_vote, vote
