"""Who is running this notebook: `fedlib`, bare papermill, or a person."""

import ast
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


def injected_names() -> list[str]:
    """The names that papermill set. It only warns of a misspelt one, and leaves no other trace."""
    cells = _shell().user_ns.get("In", []) if _shell() and not is_interactive() else []
    return [
        node.id
        for cell in cells
        if cell.startswith("# Parameters\n")
        for node in ast.walk(ast.parse(cell))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
