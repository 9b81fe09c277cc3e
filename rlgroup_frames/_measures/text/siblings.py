"""How alike siblings are, and whether they answer their own prompt."""

import re
from collections import Counter, defaultdict
from itertools import pairwise
from statistics import fmean

from rlgroup_frames._tables.text.degenerate import WORD

_NUMBER_OR_WORD = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]{4,}")
_MARKS_AS_SPACES = "".join(c if WORD.match(c) else " " for c in map(chr, range(128)))
# A response answers a prompt if it repeats this share of what is particular to that prompt.
_ANSWERS, _IGNORES = 0.6, 0.34
_FEWEST_PARTICULARS = 2


def similarity(responses: list[str]) -> float:
    """The share of their pairs of words that neighbouring siblings have in common."""
    pairs = [Counter(pairwise(_split_words(text.lower()))) for text in responses]
    return fmean(2 * _count_shared(a, b) / (a.total() + b.total() or 1) for a, b in pairwise(pairs))


def _split_words(text: str) -> list[str]:
    # For ASCII this gives the same words in a fifth of the time.
    return text.translate(_MARKS_AS_SPACES).split() if text.isascii() else WORD.findall(text)


def _count_shared(a: Counter[tuple[str, str]], b: Counter[tuple[str, str]]) -> int:
    return sum(min(a[pair], b[pair]) for pair in a.keys() & b.keys())


def answered_prompts(prompts: list[str], responses: list[list[str]]) -> list[int | None]:
    """For each group of one step: the other prompt that most of its responses answer, if any.

    What is particular to a prompt is its numbers and words that few of the others have.
    """
    tokens = [set(_NUMBER_OR_WORD.findall(prompt.lower())) for prompt in prompts]
    counts = Counter(token for own in tokens for token in own)
    common = max(1, len(prompts) // 4) + (len(prompts) > 3)
    rare = [{token for token in own if counts[token] <= common} for own in tokens]
    # Responses repeat a prompt's numbers far more faithfully than its words.
    numbers = [{token for token in own if token[0].isdigit()} for own in rare]
    particular = [
        n if len(n) >= _FEWEST_PARTICULARS else own for n, own in zip(numbers, rare, strict=True)
    ]
    holders = defaultdict(list)
    for number, own in enumerate(particular):
        for token in own if len(own) >= _FEWEST_PARTICULARS else ():
            holders[token].append(number)
    verdicts = []
    for own, siblings in zip(particular, responses, strict=True):
        others = []
        for response in siblings:
            said = set(_NUMBER_OR_WORD.findall(response.lower()))
            if len(own) >= _FEWEST_PARTICULARS and len(own & said) <= _IGNORES * len(own):
                hits = Counter(
                    number for token in sorted(said - own) for number in holders.get(token, ())
                )
                fitting = (
                    n
                    for n, k in hits.most_common()
                    if k >= max(_FEWEST_PARTICULARS, _ANSWERS * len(particular[n]))
                )
                others.append(next(fitting, None))
        others = [other for other in others if other is not None]
        verdicts.append(others[0] if 2 * len(others) > len(siblings) else None)
    # Misplaced responses answer a prompt each. Many that resemble one prompt are only generic.
    claims = Counter(verdicts)
    return [other if claims[other] <= 2 else None for other in verdicts]
