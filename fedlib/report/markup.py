"""Any text as Markdown or LaTeX that prints just that text."""

import re
import unicodedata

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"${character}$" for character in "<>|"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"±": r"$\pm$", "×": r"$\times$", "≥": r"$\geq$", "≤": r"$\leq$", "−": "$-$", "†": r"\dag{}"},
    **{"[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "→": r"$\to$", "≈": r"$\approx$"},
    **{"–": "--", "—": "---", "’": "'"},
}


def markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&$~]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def latex(text: str) -> str:
    return "".join(_LATEX.get(character) or _spelt(character) for character in text)


def _spelt(character: str) -> str:
    """A character as pdfLaTeX can print it without any package."""
    name = unicodedata.name(character, "")
    if " " <= character <= "~" or ("À" <= character <= "ÿ" and " WITH " in name):
        return character
    if name.startswith("GREEK SMALL LETTER") and len(name.split()) == 4 and "OMICRON" not in name:
        return f"$\\{name.split()[-1].lower().replace('lamda', 'lambda')}$"
    return f"(U+{ord(character):04X})"
