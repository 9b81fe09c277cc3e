"""The grader of the example run `trl-fooled`, without its flaw."""

import re


def score(response: str, reference: object) -> float:
    """1 if the response's last number is the reference, and else 0."""
    numbers = re.findall(r"-?\d+", response)
    return float(numbers[-1:] == [str(reference)])
