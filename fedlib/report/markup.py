"""Any text as Markdown or LaTeX that prints just that text, and Markdown as HTML."""

import html
import re
import unicodedata
from collections.abc import Sequence

import mistune

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"${character}$" for character in "<>|"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"±": r"$\pm$", "×": r"$\times$", "≥": r"$\geq$", "≤": r"$\leq$", "−": "$-$", "†": r"\dag{}"},
    **{"[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "→": r"$\to$", "≈": r"$\approx$"},
    **{"–": "--", "—": "---", "’": "'"},
}
# Markdown's own characters. An underscore is one of them only at the edge of a word.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&$~]|(?<!\w)_|_(?!\w)")


def markdown(text: str) -> str:
    """Text on one line, with a backslash before each character that Markdown would act on."""
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def prose(text: str) -> str:
    """Like `markdown`, for text that may be a whole paragraph or heading of a page."""
    text = markdown(text).replace("#", r"\#")
    text = re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", text)  # "1. " would start a numbered list
    text = re.sub(r"^[+-](?=[ -]|$)", r"\\\g<0>", text)  # "- " would start a list, "---" a rule
    # JupyterLab typesets what lies between two dollar signs, unless each has a tag of its own.
    text = text.replace(r"\$", r"<span>\$</span>")
    return text.replace(" ± ", " ±\u00a0")  # a narrow cell then wraps before the ±, not after it


def table(rows: Sequence[Sequence[str]], labels: int) -> str:
    """A header and rows of Markdown as a table. Columns after the first `labels` align right."""
    width = max(map(len, rows))
    lines = []
    for row in rows:
        padding = [""] * (width - len(row))
        lines.append(f"| {' | '.join([*row, *padding])} |")
    rule = "|" + "---|" * labels + "--:|" * (width - labels)
    return "\n".join([lines[0], rule, *lines[1:]])


class _Renderer(mistune.HTMLRenderer):
    def text(self, text: str) -> str:
        """mistune's own would show a user's "&lt;" as "<"."""
        return html.escape(text, quote=False)


def html_of(page: str) -> str:
    """Markdown as HTML. Tags pass through, so users' text must have been through `prose`."""
    convert = mistune.create_markdown(renderer=_Renderer(escape=False), plugins=["table"])
    return str(convert(page))


def latex(text: str) -> str:
    return "".join(_LATEX.get(character) or _spelt(character) for character in text)


def _spelt(character: str) -> str:
    """A character as pdfLaTeX can print it without any package."""
    name = unicodedata.name(character, "")
    is_ascii = " " <= character <= "~"
    is_accented = "À" <= character <= "ÿ" and " WITH " in name
    if is_ascii or is_accented:
        return character
    greek = re.fullmatch(r"GREEK SMALL LETTER (\S+)", name)
    if greek and greek[1] != "OMICRON":  # LaTeX has no command for omicron
        command = greek[1].lower().replace("lamda", "lambda")  # Unicode spells it without the b
        return f"$\\{command}$"
    return f"(U+{ord(character):04X})"
