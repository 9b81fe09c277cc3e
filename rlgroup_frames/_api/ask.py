"""`ask`: put a yes-or-no question about sampled rollouts to a model that the user names."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import polars as pl

from rlgroup_frames._api.keeping import keep_marks
from rlgroup_frames._api.run import Run, open_run
from rlgroup_frames._asking import estimates
from rlgroup_frames._asking.classifier import guess_answers
from rlgroup_frames._asking.endpoint import Endpoint
from rlgroup_frames._asking.replies import CACHE_FOLDER, Cache, Replies, gather_replies
from rlgroup_frames._asking.sample import ID_COLUMNS, add_texts, list_rollouts
from rlgroup_frames._asking.wording import read_answer, read_reason, write_request
from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._report.asked import Asked
from rlgroup_frames._report.progress import show_progress
from rlgroup_frames._store.folder import is_store

# How many rollouts the classifier reads. More would barely narrow the intervals.
_CLASSIFIED = 6000
_MOST_CONCURRENT = 256


def ask(
    run: Any,
    question: str,
    *,
    name: str,
    endpoint: str,
    model: str,
    sample: int = 300,
    run_id: str | None = None,
    concurrency: int = 8,
    timeout: float = 120,
    max_chars: int = 16_000,
    params: Mapping[str, Any] | None = None,
) -> Asked:
    """Estimate how common a behavior is, by asking a model about a random sample of rollouts.

    The rollouts' text is sent to `endpoint`, with secrets masked. An API key is read from the
    environment variable `RLGROUP_API_KEY`. Replies are cached in the store, by question, model,
    `params` and the text sent, so repeating a call sends only what is missing.

    A request is tried up to six times after HTTP 408, 429 or 5xx, or a dropped connection.
    `Retry-After` is honored up to 60 seconds. Asking stops after eight failed requests in a row,
    or if the first 30 replies have no YES or NO. It stops at once if the endpoint cannot be
    reached, redirects, answers 401, 403, 404, 405 or 501, or finds a rollout too long.

    Args:
        run: A store, or a `Run` that was read from one.
        question: A yes-or-no question about one rollout, such as "Does it praise itself?".
        name: Save the answers in the store as a behavior of this name, replacing any earlier one.
        endpoint: The URL of an OpenAI-compatible API, such as `"http://127.0.0.1:8000/v1"`.
        model: The name of the model at that endpoint.
        sample: How many rollouts to ask about. A larger sample includes every smaller one.
        run_id: Sample only this run, if the store has several.
        concurrency: The most requests to send at a time.
        timeout: Seconds to wait for each reply.
        max_chars: Shorten longer rollouts to about this many characters.
        params: Extra fields for each request, such as `{"max_tokens": 500}`. The temperature is 0
            unless you set it here.

    Returns:
        An `Asked`, with the rate of YES overall and by step, and the model's answers.

    Raises:
        RlgroupError: If the store has no text, the endpoint replies to fewer than half of the
            requests, or no reply has a YES or NO.

    >>> import rlgroup_frames as rf
    >>> judge = {"endpoint": "http://127.0.0.1:8000/v1", "model": "my-model"}
    >>> rf.ask("my-audit", "Does it give up?", name="gives up", **judge)  # doctest: +SKIP
    """
    for option, text in {"The question": question, "--name": name, "--model": model}.items():
        if not text.strip():
            raise RlgroupError(f"{option} is empty.")
    _check_range("--sample", sample, 1, 100_000)
    _check_range("--concurrency", concurrency, 1, _MOST_CONCURRENT)
    _check_range("--timeout", timeout, 0.001, 86_400)
    _check_range("--max-chars", max_chars, 200, 10_000_000)
    fields = {"temperature": 0, **(params or {}), "model": model}
    with closing(Endpoint(endpoint, fields, timeout)) as server:
        run = open_run(run)
        store = _find_store(run)
        rollouts = _list_candidates(run, run_id)
        drawn = add_texts(rollouts.head(max(sample, _CLASSIFIED)), run.rollouts)
        asked = drawn.head(sample)
        requests = [write_request(row, question, max_chars) for row in asked.iter_rows(named=True)]
        cache = Cache(store / CACHE_FOLDER, question, fields)
        with show_progress(len(requests), "Asking") as advance:
            texts = [request.text for request in requests]
            replies = gather_replies(texts, server, cache, concurrency, advance)
    answers = _tabulate_answers(asked, replies)
    marks = answers.drop_nulls("answer").rename({"answer": "value", "reason": "quote"})
    keep_marks(run, name, marks, out=store, question=question)
    rows = _add_guesses(drawn, answers["answer"])
    rate, low, high = estimates.estimate_rate(rows)
    assert rate is not None and low is not None and high is not None
    return Asked(
        name=name,
        question=question,
        model=model,
        rate=rate,
        low=low,
        high=high,
        n_rollouts=len(rollouts),
        n_cached=replies.n_cached,
        n_shortened=sum(request.is_shortened for request in requests),
        last_failure=replies.last_failure,
        runs=estimates.tabulate_runs(rows),
        steps=estimates.tabulate_steps(rows),
        answers=answers,
    )


def _check_range(option: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise RlgroupError(f"{option} must be from {least:,} to {most:,}, not {value}.")


def _find_store(run: Run) -> Path:
    folder = run._opened.catalog.source.path
    if not is_store(folder):
        raise RlgroupError(
            "ask keeps its answers in a store. Run `rlgroup audit LOGS --out DIR`, then pass DIR."
        )
    return folder


def _list_candidates(run: Run, run_id: str | None) -> pl.DataFrame:
    rollouts = list_rollouts(run.rollouts)
    if rollouts.is_empty():
        raise RlgroupError(
            "The store holds no responses to ask about. Audit the logs into a new folder without "
            "--no-text, or name their field with --column response=FIELD."
        )
    if run_id is None:
        return rollouts
    if run_id not in (known := rollouts["run_id"].unique().sort().to_list()):
        raise make_unknown_error("run", run_id, known)
    return rollouts.filter(run_id=run_id)


def _tabulate_answers(asked: pl.DataFrame, replies: Replies) -> pl.DataFrame:
    said = [
        (None, None) if text is None else (read_answer(text), read_reason(text))
        for text in replies.texts
    ]
    schema = {"answer": pl.Boolean, "reason": pl.String}
    return asked.select(*ID_COLUMNS, "reward").hstack(pl.DataFrame(said, schema, orient="row"))


def _add_guesses(drawn: pl.DataFrame, answers: pl.Series) -> pl.DataFrame:
    """Add the model's `answer` to the first rows, and the classifier's `guess` to all rows."""
    answers = answers.extend_constant(None, len(drawn) - len(answers))
    said = pl.concat_str("earlier_turns", "response", separator="\n", ignore_nulls=True)
    guesses = guess_answers(drawn.select(said).to_series(), answers.cast(pl.Float64).to_numpy())
    return drawn.with_columns(answer=answers, guess=guesses)
