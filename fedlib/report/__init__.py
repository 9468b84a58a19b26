"""Tables, figures, the ledger of claims and the page, in one style. It knows no paper or job."""

from fedlib.report.claims import (
    Claim,
    by_setting,
    count_claims,
    gains,
    gap,
    make_ledger,
    paired,
    verdict,
)
from fedlib.report.comparison import compare
from fedlib.report.figures import Picture
from fedlib.report.folder import Folder
from fedlib.report.forest import forest
from fedlib.report.guide import Guide
from fedlib.report.intervals import interval
from fedlib.report.page import folder_pages
from fedlib.report.style import BANDS, DOTS, PALETTE, colour, palette, panels, plain, use_style
from fedlib.report.tables import Table, setting
