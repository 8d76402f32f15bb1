"""HTML for notebooks. Every argument is plain text, and is escaped here, unless its type is `Html`.

Styles are inline, since viewers drop style sheets and scripts. Text keeps the page's own colour and tints
are translucent, so that the same markup suits light and dark themes.
"""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple, NewType

from rwkv_jax.display.words import printable, visible

Html = NewType("Html", str)

_WARM, _COOL, _RULE = "240,100,30", "50,140,240", "1px solid rgba(128,128,128,.35)"
_STRONGEST = 0.65  # Black and white text both stay legible on it.
_MOST_BITS = 16
_CELL = "padding:2px 10px;border:0;text-align:left"
_MONO = "font-family:ui-monospace,Menlo,Consolas,monospace"


class Cell(NamedTuple):
    text: str
    strength: float = 0.0  # From 0 to 1.
    hint: str = ""


class ScoredText(NamedTuple):
    """Some text, its log-probability if it has one, and the likeliest tokens in its place with theirs."""

    text: str
    logprob: float | None
    alternatives: Sequence[tuple[str, float]] = ()


def card(title: str, summary: str, *parts: Html) -> Html:
    # These classes keep MathJax from reading the text between two dollar signs as mathematics.
    return Html(
        f'<div class="tex2jax_ignore mathjax_ignore" style="border-left:3px solid rgba({_COOL},.7);'
        f'padding:2px 12px;margin:4px 0;line-height:1.6"><div><b>{_text(title)}</b> '
        f'<span style="opacity:.75">{_text(summary)}</span></div>{"".join(parts)}</div>'
    )


def note(text: str) -> Html:
    return Html(f'<div style="opacity:.75;font-size:.9em;margin-top:6px">{_text(text)}</div>')


def facts(rows: Iterable[tuple[str, str]]) -> Html:
    return _table(
        f'<td style="{_CELL};padding-left:0;opacity:.75;white-space:nowrap">{_text(name)}</td>'
        f'<td style="{_CELL};overflow-wrap:anywhere">{_text(value)}</td>'
        for name, value in rows
    )


def grid(header: Sequence[str], rows: Iterable[tuple[str, Sequence[Cell]]]) -> Html:
    """A table of tinted cells, with a label for each row."""

    def cell(text: str, strength: float = 0.0, hint: str = "") -> str:
        style = f"{_CELL};white-space:pre;{_tint(_COOL, strength)}"
        return f'<td style="{style}" title="{_text(hint)}">{_text(text)}</td>'

    top = "".join(f'<th style="{_CELL};border-bottom:{_RULE}">{_text(name)}</th>' for name in header)
    body = (
        f'<th style="{_CELL};white-space:pre">{_text(label)}</th>{"".join(cell(*c) for c in cells)}'
        for label, cells in rows
    )
    return _table((top, *body))


def coloured(pieces: Iterable[ScoredText]) -> Html:
    """Running text, tinted by surprise, with the details on hover."""
    spans = []
    for text, logprob, alternatives in pieces:
        if logprob is None:
            spans.append(f'<span style="opacity:.6">{_text(text)}</span>')
            continue
        bits = abs(logprob) / math.log(2)
        lines = [f"{visible(text)}  {_share(logprob)}, {bits:.1f} bits"]
        lines += ["Likeliest here:"] * bool(alternatives)
        lines += [f"{visible(token)}  {_share(other)}" for token, other in alternatives]
        hint = _text("\n".join(lines))
        spans.append(f'<span style="{_tint(_WARM, bits / _MOST_BITS)}" title="{hint}">{_text(text)}</span>')
    style = f"{_MONO};white-space:pre-wrap;overflow-wrap:anywhere;max-width:100ch"
    return Html(f'<div dir="auto" style="{style}">{"".join(spans)}</div>')


def surprise_key(hint: str) -> Html:
    steps = "".join(
        f'<span style="padding:0 8px;{_tint(_WARM, bits / _MOST_BITS)}">{bits}</span>'
        for bits in range(0, _MOST_BITS + 1, 4)
    )
    return Html(
        '<div style="font-size:.9em;margin-top:8px"><span style="opacity:.75">Surprise in bits</span> '
        f'{steps} <span style="opacity:.75">{_text(hint)}</span></div>'
    )


def _share(logprob: float) -> str:
    return f"{100 * math.exp(logprob):.3g}%"


def _table(rows: Iterable[str]) -> Html:
    # Notebooks stripe their tables' rows, which would look like a tint.
    body = "".join(f'<tr style="background:none">{row}</tr>' for row in rows)
    style = (
        "border-collapse:collapse;margin:4px 0;color:inherit;font-size:inherit;table-layout:auto;width:auto"
    )
    return Html(f'<div style="overflow-x:auto"><table style="{style}">{body}</table></div>')


def _tint(colour: str, strength: float) -> str:
    return f"background:rgba({colour},{_STRONGEST * (strength if strength < 1 else 1):.2f})"


def _text(text: str) -> str:
    return escape(printable(text, keep="\n\t")).replace("\n", "&#10;")
