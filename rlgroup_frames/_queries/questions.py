"""The question inside a prompt: its text without the chat template."""

import re
from collections import defaultdict
from collections.abc import Sequence

from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._words import find_shared_start


def _match_turn(roles: str) -> str:
    """A pattern for the start of a turn in common templates, with or without special tokens."""
    return (
        rf"(?:<\|im_start\|>|<start_of_turn>|<\|start\|>)(?:{roles})\b"
        rf"|<\|start_header_id\|>(?:{roles})<\|end_header_id\|>"
        rf"|<[|｜](?i:{roles})[|｜]>"
        rf"|^(?:\[(?:{roles})\]|{roles})$"
        rf"|^(?:### )?(?i:{roles}):"
        # Llama 3 leaves nothing between a message and the next role.
        rf"|(?:{roles})\n\n"
    )


_USER = re.compile(_match_turn("user|human") + r"|\[INST\]", re.MULTILINE)
_MARKS = re.compile(
    # The lookahead skips most positions quickly.
    r"(?=[<\[]|^|sy|de|us|hu|as)(?:"
    + _match_turn("system|developer|user|human|assistant")
    + r"|<start_of_turn>model|^model$|<[|｜][\w▁]+[|｜]>|</?s>|<bos>|<end_of_turn>|\[/?INST\]"
    + r"|(?:assistant\s*)?<think>\s*(?:</think>\s*)?\Z|assistant\s*\Z)",
    re.MULTILINE,
)
# Where an instruction may end and a question begin, or the reverse: at a line or a sentence.
_BREAK = re.compile(r"\n|(?<=[.?!:])\s|(?<=[。？！：>\]])|(?=<)|\s(?=[A-Z][a-z])")
_MOST_BREAKS = 6


def strip_template(prompt: str) -> str:
    """The text of all messages, without the template's markers."""
    return _MARKS.sub("\n", prompt).strip()


def extract_question(prompt: str) -> str:
    """The text from the user's first message on, without the template's markers."""
    user = _USER.search(prompt)
    return strip_template(prompt[user.end() :] if user else prompt)


def list_cuts(texts: Sequence[str]) -> list[tuple[int, int]]:
    """Ways to cut off an instruction that all these texts share, shortest cut first.

    Each is a number of characters to cut from the start, and a number to cut from the end.

    >>> list_cuts(["Add: 1 + 2", "Add: 1 + 23"])
    [(0, 0), (5, 0)]
    """
    if len(set(texts)) < 2:
        return [(0, 0)]
    opening = find_shared_start(texts)
    ending = find_shared_start([text[len(opening) :][::-1] for text in texts])[::-1]
    starts = [found.end() for found in _BREAK.finditer(opening)][-_MOST_BREAKS:]
    ends = [len(ending) - found.start() for found in _BREAK.finditer(ending)][:_MOST_BREAKS]
    pairs = {(start, end) for start in (0, *starts) for end in (0, *ends)}
    return sorted(pairs, key=lambda pair: (sum(pair), pair))


def cut(text: str, start: int, end: int) -> str:
    return text[start : len(text) - end].strip()


def shorten_questions(
    questions: Sequence[str], sources: Sequence[str | None], most: int
) -> list[str]:
    """The start of each question, without the instructions that its whole data source shares.

    >>> shorten_questions(["What is 1 + 2? Be brief.", "What is 3 + 5? Be brief."], ["a", "a"], 40)
    ['What is 1 + 2?', 'What is 3 + 5?']
    """
    by_source = defaultdict(list)
    for question, source in zip(questions, sources, strict=True):
        by_source[source].append(question)
    widest = {source: list_cuts(own)[-1] for source, own in by_source.items()}
    pairs = zip(questions, sources, strict=True)
    lines = (" ".join((cut(text, *widest[source]) or text).split()) for text, source in pairs)
    return [line if len(line) <= most else f"{line[: most - 1]}…" for line in lines]


def preview_questions(prompts: Sequence[str | None]) -> list[str | None]:
    """Each prompt's question, without the lines that all of them begin with."""
    texts = [extract_question(mask_secrets(prompt)) if prompt else None for prompt in prompts]
    distinct = list({text for text in texts if text})
    start = find_shared_start(distinct).rfind("\n") + 1 if len(distinct) > 1 else 0
    return [text and text[start:] for text in texts]
