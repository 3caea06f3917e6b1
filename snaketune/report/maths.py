"""Find the LaTeX in a text, and turn it into MathML that can only be maths.

A formula becomes a tree of known tags and attributes, never markup, and the page builds its
elements from that. What cannot be shown faithfully stays as it was typed.
"""

import re
import unicodedata
from collections import Counter
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

Tree = list[Any]
"""A tag, its attributes, and its text or its children."""
Piece = str | tuple[str, Tree]
"""Plain text, or a formula's source with its tree."""

_LONGEST = 2000
# No formula holds its own opening mark, which keeps the search linear in a reply that loops.
_SPAN = re.compile(
    rf"""
    ```.*?(?:```|\Z) | `[^`\n]*` | \\[\\$]
    | \$\$ (?P<display> (?:(?!\$\$).){{1,{_LONGEST}}}) \$\$
    | \\\[ (?P<bracketed> (?:(?!\\\[|\\\])(?:\\.|[^\\])){{1,{_LONGEST}}}+) \\\]
    | \\\( (?P<inline> (?:(?!\\\(|\\\))(?:\\.|[^\\])){{1,{_LONGEST}}}+) \\\)
    | (?P<environment> \\begin\{{(?P<name>(?:align|equation|gather)\*?)\}}
        (?:(?!\\(?:begin|end)\{{(?P=name)).){{1,{_LONGEST}}} \\end\{{(?P=name)\}})
    # Prices are no formulas: "$5 and $10", "$5+$10", "$5*2=$<<10>>".
    | \$ (?!\s | \d[^$\n]{{0,200}}[-=+*/(]\$)
        (?P<dollars> (?:\\.|[^$\\\n]){{1,{_LONGEST}}}+ (?<!\s)) \$ (?!\d)
    | \$ (?P<spaced> [ ] (?=[^$\n]{{0,80}}[\\^_=]) (?:\\.|[^$\\\n]){{1,{_LONGEST}}}+ (?<=[ ])) \$
    | (?P<boxed> \\boxed\{{ (?:[^{{}}] | \{{ (?:[^{{}}] | \{{[^{{}}]*\}})*+ \}})*+ \}})
    """,
    re.VERBOSE | re.DOTALL,
)
_BLOCKS = ("display", "bracketed", "environment")
# These would define, hide, restyle or link text, or spell a character by its number.
_REFUSED = re.compile(
    r"&\#|\\(?:def|(?:re)?new[a-z]+|let|Declare[A-Za-z]+|unicode|href|style|class|[hv]?phantom"
    r"|[lr]lap|math[lrc]lap|smash|rule|raise|lower|move(?:left|right)|m?kern|[hm]skip|[hm]space)"
    r"(?![A-Za-z])"
)
_TAGS = {
    *("math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "mstyle", "mpadded", "menclose"),
    *("mfrac", "msqrt", "mroot", "msub", "msup", "msubsup", "munder", "mover", "munderover"),
    *("mtable", "mtr", "mtd"),
}
_ATTRIBUTES = {
    *("display", "displaystyle", "mathvariant", "notation", "columnalign", "linethickness"),
    *("stretchy", "fence", "form", "accent", "movablelimits", "width", "minsize", "maxsize"),
}
_PLAIN_VALUE = re.compile(r"[a-z -]+|\d(\.\d+)?(em)?")
_ARITIES = dict.fromkeys(("mfrac", "mroot", "msub", "msup", "munder", "mover"), 2)
_ARITIES |= dict.fromkeys(("msubsup", "munderover"), 3)


class Typesetter:
    """Once `most_characters` of distinct formulas are converted, new ones stay as typed."""

    def __init__(self, most_characters: int) -> None:
        self._left = most_characters
        self._trees: dict[tuple[str, bool], Tree | None] = {}
        self.ran_out = False

    def pieces(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        done = 0
        for match in _SPAN.finditer(text):
            kind = match.lastgroup
            if kind and (tree := self._tree(match[kind], kind in _BLOCKS)):
                pieces += [text[done : match.start()], (match[0], tree)]
                done = match.end()
        return [piece for piece in (*pieces, text[done:]) if piece]

    def answer(self, text: str) -> list[Piece]:
        """An answer has no marks around its LaTeX."""
        tree = self._tree(text, False) if re.search(r"\\[A-Za-z]|\^", text) else None
        return [(text, tree)] if tree else [text]

    def _tree(self, latex: str, is_block: bool) -> Tree | None:
        if (latex, is_block) not in self._trees:
            if self._left <= 0:
                self.ran_out = True
                return None
            self._left -= len(latex)
            self._trees[latex, is_block] = to_tree(latex, is_block)
        return self._trees[latex, is_block]


def to_tree(latex: str, is_block: bool = False) -> Tree | None:
    if len(latex) > _LONGEST or _REFUSED.search(latex) or not _is_balanced(latex):
        return None
    # A bare percent sign would make a comment of the rest.
    latex = re.sub(r"\\.|%", lambda found: r"\%" if found[0] == "%" else found[0], latex)
    latex = re.sub(r"\\(begin|end)\{(aligned|align|gather|equation)\*?\}", r"\\\1{align*}", latex)
    try:
        tree = _checked(convert_to_element(latex, display="block" if is_block else "inline"))
    except Exception:
        # The library has no common base for its errors, and a model can write anything.
        return None
    return tree if _shows_everything(latex, _text(tree)) else None


def _shows_everything(latex: str, shown: str) -> bool:
    """The library passes over some commands, and can drop a table's last row."""
    shown = unicodedata.normalize("NFKC", shown)
    typed = re.sub(r"\\begin\{array\}\{[^}]*\}|\\(begin|end)\{[^}]*\}|\\[A-Za-z]+|\\.", "", latex)
    letters = Counter(filter(str.isalnum, unicodedata.normalize("NFKC", typed)))
    return letters <= Counter(shown) and not re.search(r"\\[A-Za-z]", shown)


def _text(tree: Tree) -> str:
    return tree[2] if isinstance(tree[2], str) else "".join(map(_text, tree[2]))


def _is_balanced(latex: str) -> bool:
    depth = 0
    for mark in re.findall(r"\\.|[{}]", latex):
        depth += (mark == "{") - (mark == "}")
        if not 0 <= depth <= 30:
            return False
    return depth == 0


def _checked(element: Element) -> Tree:
    if element.tag not in _TAGS or len(element) != _ARITIES.get(element.tag, len(element)):
        raise ValueError(element.tag)
    attributes = {
        name: value
        for name, value in element.attrib.items()
        if name in _ATTRIBUTES and _PLAIN_VALUE.fullmatch(value)
    }
    if len(element):
        return [element.tag, attributes, [_checked(child) for child in element]]
    # The library writes symbols as character references.
    text = re.sub(r"&#x([0-9A-Fa-f]+);", lambda found: chr(int(found[1], 16)), element.text or "")
    return [element.tag, attributes, text]
