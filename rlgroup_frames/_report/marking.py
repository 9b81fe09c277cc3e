"""Log text as HTML, with quotes, searched words and the final answer marked."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from markupsafe import Markup

from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._words import escape_controls

_MOST_MARKS = 200
Span = tuple[int, int]


def mark_text(
    text: str | None,
    quotes: Sequence[str] = (),
    answer: str | None = None,
    words: Sequence[str] = (),
    most_chars: int | None = None,
) -> Markup:
    """The text, masked and escaped. Where marks overlap, the overlap has the classes of both.

    >>> print(mark_text("so 7 <", ["so 7"], "7"))
    <mark class="phrase">so </mark><mark class="answer phrase">7</mark> &lt;
    """
    text = escape_controls(_shorten(mask_secrets(text or ""), most_chars))
    spans = {
        "answer": list(_find_whole(answer or "", text))[-1:],
        "found": [s for word in words for s in islice(_find_any_case(word, text), _MOST_MARKS)],
        "phrase": [
            s for quote in set(quotes) for s in islice(_find_whole(quote, text), _MOST_MARKS)
        ],
    }
    edges = defaultdict[int, Counter[str]](Counter)
    for kind, own in spans.items():
        for start, end in own:
            edges[start][kind] += 1
            edges[end][kind] -= 1
    parts, depths = list[str](), Counter[str]()
    for start, end in pairwise(sorted({0, *edges, len(text)})):
        depths.update(edges[start])
        kinds, piece = " ".join(kind for kind in spans if depths[kind]), text[start:end]
        parts.append(Markup('<mark class="{}">{}</mark>').format(kinds, piece) if kinds else piece)
    return Markup().join(parts)


def _shorten(text: str, most: int | None) -> str:
    """Cut out the middle, since answers tend to be at the end."""
    if most is None or len(text) <= most:
        return text
    gap = f"\n[… {len(text) - most:,} characters left out …]\n"
    return text[: most // 2] + gap + text[most // 2 - most :]


def _find_any_case(word: str, text: str) -> Iterator[Span]:
    return (match.span() for match in re.finditer(re.escape(word), text, re.IGNORECASE) if word)


def _find_whole(quote: str, text: str) -> Iterator[Span]:
    """Find a quote with any spacing, but not inside a longer word or number."""
    if not (words := escape_controls(quote).split()):
        return
    edge = r"(?:(?<![A-Za-z0-9])|(?![A-Za-z0-9]))"
    # A call's arguments are JSON, in which quotation marks are escaped.
    pattern = r"\s+".join(map(re.escape, words)).replace('"', r'\\?"')
    for match in re.finditer(edge + pattern + edge, text):
        yield match.span()
