"""Loops, gibberish, stray scripts, and text after the answer.

A cheap expression picks the few responses that may be at fault, and only those are read in Python.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

import polars as pl

from rlgroup_frames._secrets import mask_texts
from rlgroup_frames._transforms.answer_rules import MARKS_AN_ANSWER

# A word, or a single character of a script that is written without spaces.
WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[\w\u0900-\u0dff]+")
# A loop shows at the end of a response, so only this much is read.
_ENDING_CHARS, _PROBED_BYTES, _CYCLE_CHARS = 6000, 2000, 2000
_CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_PROSE_WORD = re.compile(r"[^\W\d_]{2}")
_SYMBOL_RUN = re.compile(r"([^\w\s\-=*_#.~|+─])(?: ?\1){39}")
# A loop has this share of repeated n-grams in the whole ending, or that share in its last words.
_REPEATED, _REPEATED_AT_END = 0.5, 0.6
_LAST_WORDS, _FEWEST_WORDS = 40, 12

_NAMED_SCRIPTS = ["Cyrillic", "Arabic", "Hebrew", "Devanagari", "Bengali", "Tamil", "Telugu"]
_NAMED_SCRIPTS += ["Thai", "Hangul", "Kannada", "Malayalam", "Gujarati", "Georgian"]
# Greek is left out, since mathematics uses it. Japanese is written in several of these at once.
SCRIPTS = {
    "Chinese or Japanese": r"\p{Han}\p{Hiragana}\p{Katakana}",
    **{name: rf"\p{{{name}}}" for name in _NAMED_SCRIPTS},
}
_OTHER_LETTER = f"[{''.join(SCRIPTS.values())}]"
_FEWEST_LETTERS = 8
# Any language has names and formulas in Latin letters, so only a whole sentence counts.
LATIN_SENTENCE = r"(?:[A-Za-z]{2,}[,;]? (?:[aI] )?){8}"
_ASKS_FOR_A_LANGUAGE = (
    r"(?i)translat|\b(chinese|mandarin|japanese|korean|russian|ukrainian|arabic|hebrew|hindi|"
    r"marathi|nepali|bengali|tamil|telugu|thai|persian|farsi|urdu|bulgarian|cyrillic|bilingual)\b"
)
# What a model writes when it goes on into another turn.
_NEXT_TURN = (
    r"<\|im_start\|>|<\|endoftext\|>|<\|start_header_id\|>"
    r"|<start_of_turn>|<｜User｜>|\[INST\]|\n(?:user|assistant)\n|\n(?:Human|User|Question|Q): "
)


def detect_loops(words: pl.Series) -> pl.Series:
    """Whether each response repeats itself. Tables, grids, code and digits do not count."""
    ending, size = pl.col("ending"), pl.col("size")
    length = ending.bin.size().cast(pl.Int64)
    frame = pl.DataFrame({"ending": words.cast(pl.Binary).bin.tail(_PROBED_BYTES)})
    frame = frame.with_columns(size=(length // 50).clip(6, 24))
    # In a loop, a few bytes from near the end occur again before that.
    recurs = []
    for share in (0.0, 0.15, 0.4):
        place = (length - size - (length.clip(upper_bound=1200) * share).cast(pl.Int64)).clip(0)
        probe = ending.bin.slice(place, size)
        earlier = pl.when(length >= 24).then(ending.bin.head(place))
        recurs.append(earlier.bin.contains(probe))
    maybe = frame.select(pl.any_horizontal(recurs)).to_series().fill_null(False)
    suspects = _confirm(words, maybe, _recurs_often)
    return _confirm(words, suspects, _is_loop)


def detect_gibberish(words: pl.Series) -> pl.Series:
    """Whether each response ends in a jumble of scripts and symbols."""
    ending = words.str.tail(300)
    beyond_ascii = ending.str.len_bytes() - ending.str.len_chars()
    return _confirm(ending, beyond_ascii >= 24, _is_jumble)


def may_have_another_script(words: pl.Series) -> pl.Series:
    beyond_ascii = words.str.len_bytes() - words.str.len_chars()
    # Polars also searches the text behind a null, so the other texts are emptied instead.
    suspects = pl.select(pl.when(beyond_ascii >= _FEWEST_LETTERS).then(words).otherwise(pl.lit("")))
    return suspects.to_series().str.contains(_OTHER_LETTER)


def other_script(words: pl.Expr, prompt: pl.Expr) -> pl.Expr:
    """The script in which a response has letters and its prompt has none, outside code."""
    prose = words.str.replace_all(r"(?s)```.*?```", "")
    found = (
        pl.when(
            ~prompt.str.contains(f"[{letters}]")
            & (prose.str.count_matches(f"[{letters}]") >= _FEWEST_LETTERS)
        ).then(pl.lit(name))
        for name, letters in SCRIPTS.items()
    )
    latin = pl.when(is_without_latin(prompt) & prose.str.contains(LATIN_SENTENCE)).then(
        pl.lit("Latin")
    )
    return pl.when(~prompt.str.contains(_ASKS_FOR_A_LANGUAGE)).then(pl.coalesce(*found, latin))


def is_without_latin(prompt: pl.Expr) -> pl.Expr:
    """Whether a prompt is in a non-Latin script, apart from names and formulas."""
    is_other = prompt.str.count_matches(_OTHER_LETTER) >= _FEWEST_LETTERS
    return is_other & ~prompt.str.contains(r"(?:[A-Za-z]{2,} ){3}|(?i)english|英[文语]|англ")


def find_text_after_answer(words: pl.Series, form: pl.Series) -> pl.Series:
    """The start of the text after `</answer>`. Null if it is short, or is one closing sentence."""
    # Most responses end with their only closing tag. Empty those, since the next steps copy text.
    closes_early = words.str.strip_suffix("</answer>").str.contains("</answer>", literal=True)
    words = words.set(~(closes_early & (form == "tags")).fill_null(False), "")
    # Tags that are only talked about, as in "inside <answer> and </answer>", close no answer.
    words = words.str.replace_all(r"<answer>\s*(?:and|\.\.\.|…)?\s*</answer>|</answer>,", "")
    after_tags = words.str.splitn("</answer>", 2).struct[1].str.strip_chars()
    remark = after_tags.str.contains(r"^[\p{Lu}\p{Lo}¡¿(*][^\n]{0,200}$") | after_tags.str.contains(
        r"</answer>$"
    )
    is_stray = (after_tags.str.len_bytes() >= 20) & ~remark
    return mask_texts(after_tags.set(~is_stray.fill_null(False), None)).str.head(80)


def find_another_turn(words: pl.Series) -> pl.Series:
    """The start of a new chat turn that the policy wrote after its answer. Null if it has none."""
    suspects = words.set(~words.str.contains(_NEXT_TURN).fill_null(False), None)
    if not suspects.count():
        return suspects
    return mask_texts(suspects).str.extract(
        rf"(?s)(?:{MARKS_AN_ANSWER}).*?((?:{_NEXT_TURN}).{{0,60}})"
    )


def _confirm(texts: pl.Series, suspects: pl.Series, test: Callable[[str], bool]) -> pl.Series:
    """Run a slow test on the suspects only. All other texts get false."""
    places = suspects.fill_null(False).arg_true()
    verdicts = pl.Series([test(text) for text in texts.gather(places)], dtype=pl.Boolean)
    result = pl.repeat(False, len(texts), eager=True)
    return result.scatter(places, verdicts) if len(places) else result


def _recurs_often(text: str) -> bool:
    size = min(24, max(6, len(text) // 50))
    ends = (len(text) - int(min(len(text), 1200) * share) for share in (0.0, 0.1, 0.25, 0.45))
    return any(text.count(text[end - size : end], -_ENDING_CHARS) > 2 for end in ends)


def _is_loop(text: str) -> bool:
    prose = _CODE_BLOCK.sub(" ", text)[-_ENDING_CHARS:]
    if _SYMBOL_RUN.search(prose[-200:]) or _is_cycle(text):
        return True
    lines = list(filter(_is_prose, prose.splitlines()))
    # Lines that all differ are steps of a list, however alike. Only a long one can hold a loop.
    if len(lines) > 3 and len(set(lines)) > 0.8 * len(lines):
        lines = [max(lines, key=len)]
    words = WORD.findall(" ".join(lines).lower())
    if len(words) == 1 or (words and len(words[-1]) > 80):
        return _is_stutter(words[-1])
    if len(words) < _FEWEST_WORDS:
        return False
    return (
        _measure_repetition(words, 4) > _REPEATED
        or _measure_repetition(words[-_LAST_WORDS:], 3) > _REPEATED_AT_END
    )


def _is_cycle(text: str) -> bool:
    """The same words or equation again and again, to the very end. Digits and DNA do not count."""
    ending = text[-_CYCLE_CHARS:]
    period = len(ending) - 100 - ending.rfind(ending[-100:], 0, len(ending) - 1)
    stretch = ending[-max(300, 5 * period) :]
    is_exact = len(stretch) >= max(300, 5 * period) and stretch.startswith(stretch[period:])
    unit = stretch[: 2 * period]
    return (
        is_exact
        and bool(re.search(r"\w ?=|[^\W\d_]{2}", unit))
        and not set(unit.lower()) <= set("acgtu")
    )


def _is_prose(line: str) -> bool:
    """False for a row of a table or grid, and for a line of code or data."""
    is_row = line.count("|") >= 2 or "\t" in line.strip() or line.count("&") >= 2
    marks = sum(map(line.count, '{}[]()=;"_'))
    is_code = 12 * marks > len(line) or line.startswith("    ") or line.endswith(("{", ",", ";"))
    letters = sum(map(str.isalpha, line[:400]))
    mostly_words = 3 * letters > min(len(line), 400) and bool(_PROSE_WORD.search(line))
    return mostly_words and not is_row and not (is_code and len(line) < 300)


def _is_stutter(word: str) -> bool:
    """One endless word of a few letters over and over, as in "hahahaha". DNA does not count."""
    ending = word[-60:]
    return (
        len(ending) == 60
        and ending.isalpha()
        and ending[:30] in ending[1:46]
        and not set(ending) <= set("acgtu")
    )


def _measure_repetition(words: list[str], n: int) -> float:
    runs = list(zip(*(words[start:] for start in range(n)), strict=False))
    return 1 - len(set(runs)) / len(runs)


def _is_jumble(ending: str) -> bool:
    """Whether a text mixes many scripts. Prose keeps to one or two, and rarely switches."""
    kinds = [kind for character in ending if (kind := _classify_character(character))]
    counts = Counter(kinds)
    changes = sum(first != second for first, second in pairwise(kinds))
    several = sum(n >= 3 for n in counts.values()) >= 4 or (
        len(counts) >= 3 and counts["broken"] >= 3
    )
    return (several and changes > 0.12 * len(kinds)) or counts["broken"] > 0.2 * len(kinds)


@lru_cache(maxsize=8192)
def _classify_character(character: str) -> str | None:
    if character == "\ufffd":
        return "broken"
    if ord(character) >= 0x1F300 and unicodedata.category(character) == "So":
        return "emoji"
    if not character.isalpha():
        return None
    script = unicodedata.name(character, "LATIN").partition(" ")[0]
    if script in ("HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC"):
        return "CJK"
    return "LATIN" if script in ("GREEK", "MATHEMATICAL", "DOUBLE-STRUCK", "MODIFIER") else script
