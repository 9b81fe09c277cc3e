"""Measure how alike siblings are, and whether they answer their own prompt."""

import re
from collections import Counter, defaultdict
from itertools import pairwise
from statistics import fmean

from rlgroup_frames._tables.text.degenerate import WORD

_NUMBER_OR_WORD = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]{4,}")
_MARKS_AS_SPACES = "".join(c if WORD.match(c) else " " for c in map(chr, range(128)))
# A response answers a prompt if it repeats the first share of that prompt's distinctive tokens. It
# ignores the prompt if it repeats at most the second share.
_ANSWERS, _IGNORES = 0.6, 0.34
_FEWEST_DISTINCTIVE = 2


def measure_similarity(responses: list[str]) -> float:
    """The share of their pairs of words that neighboring siblings have in common."""
    pairs = [Counter(pairwise(_split_words(text.lower()))) for text in responses]
    return fmean(2 * _count_shared(a, b) / (a.total() + b.total() or 1) for a, b in pairwise(pairs))


def _split_words(text: str) -> list[str]:
    # For ASCII this gives the same words in a fifth of the time.
    return text.translate(_MARKS_AS_SPACES).split() if text.isascii() else WORD.findall(text)


def _count_shared(a: Counter[tuple[str, str]], b: Counter[tuple[str, str]]) -> int:
    return sum(min(a[pair], b[pair]) for pair in a.keys() & b.keys())


def find_answered_prompts(prompts: list[str], responses: list[list[str]]) -> list[int | None]:
    """For each group of one step: the other prompt that most of its responses answer, if any.

    A prompt is recognized by its distinctive tokens: numbers and words that few other prompts have.
    """
    tokens = [set(_NUMBER_OR_WORD.findall(prompt.lower())) for prompt in prompts]
    counts = Counter(token for own in tokens for token in own)
    common = max(1, len(prompts) // 4) + (len(prompts) > 3)
    rare = [{token for token in own if counts[token] <= common} for own in tokens]
    # Responses repeat a prompt's numbers far more faithfully than its words.
    numbers = [{token for token in own if token[0].isdigit()} for own in rare]
    distinctive = [
        n if len(n) >= _FEWEST_DISTINCTIVE else own for n, own in zip(numbers, rare, strict=True)
    ]
    holders = defaultdict(list)
    for number, own in enumerate(distinctive):
        for token in own if len(own) >= _FEWEST_DISTINCTIVE else ():
            holders[token].append(number)
    verdicts = []
    for own, siblings in zip(distinctive, responses, strict=True):
        others = []
        for response in siblings:
            said = set(_NUMBER_OR_WORD.findall(response.lower()))
            if len(own) >= _FEWEST_DISTINCTIVE and len(own & said) <= _IGNORES * len(own):
                hits = Counter(
                    number for token in sorted(said - own) for number in holders.get(token, ())
                )
                fitting = (
                    n
                    for n, k in hits.most_common()
                    if k >= max(_FEWEST_DISTINCTIVE, _ANSWERS * len(distinctive[n]))
                )
                others.append(next(fitting, None))
        others = [other for other in others if other is not None]
        verdicts.append(others[0] if 2 * len(others) > len(siblings) else None)
    # Swapped groups each answer a different prompt. If many match one prompt, they are just
    # generic.
    claims = Counter(verdicts)
    return [other if claims[other] <= 2 else None for other in verdicts]
