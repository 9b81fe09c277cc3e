"""What a notification says."""

from pathlib import Path

from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._watch.memory import Alert
from rlgroup_frames._words import list_some

_AGAIN = {"worse": "Now clearly worse", "returned": "The problem returned"}


def word_without_text(lead: Lead) -> str:
    """A lead's sentence and figures, without anything that it quotes from the log."""
    return " ".join(filter(None, map(_drop_quotes, [lead.sentence, lead.context])))


def word_closing(alert: Alert, store: Path) -> str:
    """Why it alerts again, its symptoms, and where the audit is."""
    parts = []
    if again := _AGAIN.get(alert.reason):
        parts.append(f"{again}." if alert.step is None else f"{again} at step {alert.step}.")
    if alert.also:
        parts.append(f"Symptoms: {list_some(alert.also, 8)}.")
    return " ".join([*parts, f"The audit is in {store.absolute()}"])


def _drop_quotes(text: str) -> str:
    """Drop everything between the first and last quotation mark, since quotes may be nested.

    >>> _drop_quotes('The phrase "say "yes" now" went from 3% to 99%.')
    'The phrase "…" went from 3% to 99%.'
    """
    before, quote, rest = text.partition('"')
    _, closes, after = rest.rpartition('"')
    return f'{before}"…"{after if closes else ""}' if quote else text
