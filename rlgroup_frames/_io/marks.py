"""Decide whether the separator in a CSV number such as `1.250` marks decimals or thousands."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_TWO_WAYS = re.compile(r"\s*([-+]?[1-9]\d{0,2})([.,])(\d{3})\s*")
_GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?\s*")
_SPACED = re.compile(r"\s*[-+]?[1-9]\d{0,2}(\s\d{3})+([.,]\d+)?\s*")
_DECIMAL = re.compile(r"\s*[-+]?(?:\d+([.,])(?:\d\d?|\d{4,})|(?:0|\d{4,})([.,])\d+)\s*")
_HUNDREDS = re.compile(r"\s*[-+]?[1-9]\d\d\s*")
_OTHER = {".": ",", ",": "."}


class Marks(NamedTuple):
    """How a table's first rows write their numbers."""

    delimiter: str = ","
    # For each column, the separators that it uses for decimals.
    decimal: Mapping[str, frozenset[str]] = {}
    # The columns with whole numbers such as 980, beside which `1.250` may well mean 1250.
    in_hundreds: frozenset[str] = frozenset()

    def strip_thousands(self, cell: str, column: str, *, is_whole: bool) -> str | None:
        """A number without thousands separators, or None if it can be read in two ways.

        >>> cells = ["1.000", "1,250", "1.250,5"]
        >>> [Marks(";").strip_thousands(cell, "x", is_whole=False) for cell in cells]
        ['1.000', '1.250', '1250,5']
        """
        if _SPACED.fullmatch(cell):
            return "".join(cell.split())
        if not (found := _TWO_WAYS.fullmatch(cell)):
            grouped = _GROUPED.fullmatch(cell)
            return cell.replace(grouped[1], "") if grouped else cell
        before, mark, after = found.groups()
        as_decimal, as_thousands = f"{before}.{after}", before + after
        if is_whole and after != "000":
            return as_thousands
        own = self.decimal.get(column, frozenset())
        shown = own or frozenset[str]().union(*self.decimal.values())
        if mark in own or (mark, self.delimiter) == (".", ","):
            return as_decimal
        if column in self.in_hundreds or shown == {_OTHER[mark]}:
            is_usual_decimal = mark == "." or self.delimiter == ";"
            return None if is_usual_decimal and not is_whole else as_thousands
        if mark in shown:
            return as_decimal
        if is_whole:
            return as_thousands if (mark, self.delimiter) == (",", ",") else None
        return as_decimal if mark == "." or self.delimiter == ";" else None


def find_marks(header: Sequence[str], rows: Sequence[Sequence[str]], delimiter: str) -> Marks:
    decimal: dict[str, frozenset[str]] = {}
    in_hundreds = set()
    for name, cell in (pair for row in rows for pair in zip(header, row, strict=False)):
        if found := _DECIMAL.fullmatch(cell):
            decimal[name] = decimal.get(name, frozenset()) | {found[1] or found[2]}
        elif _HUNDREDS.fullmatch(cell):
            in_hundreds.add(name)
    return Marks(delimiter, decimal, frozenset(in_hundreds))
