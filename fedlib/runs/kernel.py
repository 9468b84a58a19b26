"""Who is running this notebook: `fedlib`, bare papermill, or a person."""

import os
import sys
from typing import Any

WHOLE_RUN = "FEDLIB_WHOLE_RUN"


def is_ours() -> bool:
    """Whether `reproduce` or `sweep` started this kernel, which then runs every cell once."""
    return WHOLE_RUN in os.environ


def is_interactive() -> bool:
    """Whether a person is running the cells. Papermill and nbval take no keyboard input."""
    request = getattr(_shell(), "parent_header", {})
    return bool(request.get("content", {}).get("allow_stdin"))


def history() -> list[str]:
    """The cells that this kernel has run. nbval keeps none."""
    return _shell().user_ns.get("In", []) if _shell() else []


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
