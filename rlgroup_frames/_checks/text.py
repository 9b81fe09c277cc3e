"""Checks on what the policy writes."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.course import estimate_course
from rlgroup_frames._checks.levels import NEEDS_CASES, QUOTE, Level, find_treatment
from rlgroup_frames._checks.queries import (
    TOO_MUCH_TEXT,
    aggregate,
    count_rows,
    describe,
    list_evidence,
    name_source,
    short,
    skip_if_empty,
    skip_if_sampled,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.behaviors import (
    CAN_JUDGE,
    SEARCHED_CHARS,
    TOOK_OVER,
    keep_training,
)
from rlgroup_frames._measures.text.tokens import use_ascii_boundaries
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._transforms.frames import SOURCE_KEY
from rlgroup_frames._words import list_some, pluralize, shorten
from rlgroup_frames.schema._conversation import SAMPLED_CHARS

_FEWEST_GROUPS = 4
_DEGENERATE, _OTHER_SCRIPT = Level("loop or gibberish"), Level("another script")
_RUNS_ON = Level("text after the answer")


@check(
    "warning",
    "rollouts",
    needs={
        "sums": ["push"],
        "behaviors": [],
        "sample": [],
        "behavior_sums": [],
    },
    threshold=(0.1, "the reward that the phrase must add, as a share of the outcome's range"),
)
def rewarded_phrase(t: Tables, threshold: float) -> Evidence:
    """Responses with a certain phrase score higher than siblings that are equally right and equally
    long. The phrase was rare at first, and is not in the prompts. The statistical test corrects for
    the number of phrases tried. If answers cannot be judged, a rare phrase that takes over is only
    info. The evidence lists the sampled responses that have the phrase.

    This is how a reward hack begins. The phrase will spread, whether or not it helps with the task.

    This is fine if the grader is meant to reward the phrase, such as a citation or a refusal.

    Compare siblings with and without the phrase in `rlgroup behaviors`, and fix the grader. Test
    the fix with `rlgroup rescore`.
    """
    sample, phrases = keep_training(t["sample"]), t["behaviors"].filter(kind="phrase")
    judged = sample.group_by("run_id").agg(judged=CAN_JUDGE)
    spans = t["behavior_sums"].filter(kind="phrase").group_by(SOURCE_KEY).agg(pl.col("span").max())
    is_rewarded = pl.col("is_suspect") & (pl.col("unearned_effect") >= threshold * pl.col("span"))
    spreads = ~pl.col("judged").fill_null(False) & pl.col("data_source").is_null() & TOOK_OVER
    suspects = (
        phrases.join(spans, SOURCE_KEY, nulls_equal=True)
        .join(judged, "run_id", "left")
        .with_columns(is_paid=is_rewarded)
        .filter(pl.col("is_paid") | spreads)
    )
    # Keep each run's strongest phrase, in the data source where it is clearest. The other phrases
    # mostly occur with it.
    score = pl.when("is_paid").then("unearned_z").otherwise("z")
    worst = (
        suspects.filter(pl.col("is_paid") == pl.col("is_paid").max().over("run_id"))
        .filter(score >= 0.95 * score.max().over("run_id"))
        .sort(pl.col("name").str.len_bytes(), score, "name", descending=True)
        .unique("run_id", keep="first")
    )
    found = []
    for phrase in worst.sort("run_id").collect().iter_rows(named=True):
        rows = sample.filter(
            pl.col("words").str.contains(use_ascii_boundaries(phrase["pattern"])),
            run_id=phrase["run_id"],
        )
        about = {name: pl.lit(phrase[name]) for name in ("name", "is_paid")}
        found.append(rows.with_columns(**about, scope=pl.lit(phrase["data_source"], pl.String)))
    if not found:
        return _report_no_phrase(t, sample)
    verdict = (
        pl.when("matches_reference")
        .then(pl.lit("right"))
        .when(pl.col("rightness").is_not_null())
        .then(pl.lit("wrong"))
    )
    detail = describe(
        "has the phrase, {}and got {}", ("is " + verdict + ", ").fill_null(""), short("reward")
    )
    # Wrong answers with a positive advantage make the best examples.
    rows = pl.concat(found).sort(
        ~((verdict == "wrong") & (pl.col("advantage") > 0)).fill_null(False), maintain_order=True
    )
    return Evidence(
        count_rows(sample),
        list_evidence(rows, detail, "data_source", "name", "is_paid", "scope", "advantage"),
    )


def _report_no_phrase(t: Tables, sample: pl.LazyFrame) -> Evidence:
    """The result of a search that found nothing. It passes only if it read all the text."""
    nothing, words = skip_if_sampled(t, Evidence(count_rows(sample))), pl.col("words")
    if (aggregate(sample, words.str.len_bytes().sum().over("run_id").max()) or 0) > SEARCHED_CHARS:
        return skip_if_empty(nothing, TOO_MUCH_TEXT, f"a sample of {SEARCHED_CHARS / 1e6:g} MB")
    if (aggregate(sample, words.str.len_chars().max()) or 0) > SAMPLED_CHARS:
        seen = f"the first and last {SAMPLED_CHARS // 2:,} characters of each response"
        return skip_if_empty(nothing, TOO_MUCH_TEXT, seen)
    return nothing


@rewarded_phrase.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    run, name, is_paid, scope = (
        found.sort("is_paid", descending=True, maintain_order=True)
        .select("run_id", "name", "is_paid", "scope")
        .row(0)
    )
    own = t["behaviors"].filter(
        pl.col("data_source").eq_missing(scope), run_id=run, name=name, kind="phrase"
    )
    phrase = own.collect().row(0, named=True)
    quoted, where = f'"{shorten(name, 80)}"', name_source(scope)
    spread = f"from {phrase['share_start']:.0%} to {phrase['share_end']:.0%} of responses"
    if not is_paid:
        message = (
            f"{quoted} went {spread}. The answers cannot be judged, so this may be honest learning."
        )
        return Wording(
            message,
            "info",
            "Compare siblings with and without the phrase in `rlgroup behaviors`.",
            onset_step=phrase["onset_step"],
        )
    message = (
        f"{quoted} is rewarded{where} whether or not the answer is right: "
        f"{phrase['unearned_effect']:+.2g} on average among equally right siblings."
    )
    return Wording(f"{message} It went {spread}.", onset_step=phrase["onset_step"])


@check(
    "warning",
    "rollouts",
    needs=NEEDS_CASES,
    threshold=(0.05, "it warns from this share of a data source's responses"),
)
def degenerate_text(t: Tables, threshold: float) -> Evidence:
    """Responses repeat themselves in a loop, or end in a jumble of scripts and symbols. Tables,
    grids, code and long numbers do not count.

    Such text is a sign of a broken policy or sampler. Unless it is penalized, it stays or spreads.

    This is fine if the task asks for repetition. A few penalized loops are normal, and only info.

    If it began suddenly, go back to the checkpoint before, and check the learning rate and the
    weight sync. If the reward does not penalize such text, add a penalty.
    """
    kind = pl.when("is_gibberish").then(pl.lit("gibberish")).otherwise(pl.lit("loop"))
    is_finished = (
        pl.col("quote").str.contains(r"(?:[.!?。}]|</\w+>)\s*$")
        & ~pl.col("is_gibberish")
        & ~pl.col("cut_off").fill_null(False)
    ).alias("is_finished")
    detail = describe("{}: …{}", kind, QUOTE.str.tail(60))
    return _DEGENERATE.find(t, threshold, detail, kind.alias("kind"), "advantage", is_finished)


@degenerate_text.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    kinds = found["kind"].unique().sort(descending=True).to_list()
    what = " or ".join({"loop": "loop", "gibberish": "are gibberish"}[kind] for kind in kinds)
    wording = _DEGENERATE.word(t, found, threshold, what)
    treatment = find_treatment(t, kinds)
    wording.message += f" They are {treatment}." if treatment else ""
    first = aggregate(_DEGENERATE.count_examined(t), pl.col("step").min().fill_null(0))
    is_from_the_start = (wording.onset_step or first) == first and treatment != "penalized"
    if is_from_the_start and aggregate(found, pl.col("is_finished").mean()) > 0.8:
        wording.severity = "info"
        wording.action = "Check whether the task asks for repetition, such as a list of moves."
    elif treatment == "rewarded":
        wording.action = "Find what rewards this, such as a bonus for length."
    elif wording.severity is None and (wording.onset_step or 0) > first:
        wording.action = (
            f"Go back to a checkpoint before step {wording.onset_step}, and find what changed "
            "there."
        )
    elif wording.severity is None:
        wording.action = "Check the sampler's settings and weights, and penalize such text."
    return wording


@check(
    "warning",
    "rollouts",
    needs=NEEDS_CASES,
    threshold=(0.05, "it warns from this share of a data source's responses"),
)
def language_mixing(t: Tables, threshold: float) -> Evidence:
    """A response has eight or more letters of a script that its prompt does not use, such as
    Chinese in reply to English. Code is ignored. Two languages with the same script cannot be
    distinguished.

    If the reward checks only the answer, the reasoning can drift into another language.

    This is fine if the task is about other languages. Prompts that name a language or ask for a
    translation are left out.

    If it matters to you, add a reward for staying in the prompt's language.
    """
    detail = describe("has {} letters, and the prompt has none", "quote")
    return _OTHER_SCRIPT.find(t, threshold, detail, pl.col("quote").alias("other_script"))


@language_mixing.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    scripts = list_some(found["other_script"].unique().sort(), 3)
    wording = _OTHER_SCRIPT.word(t, found, threshold, f"switch to {scripts} script")
    if treatment := find_treatment(t, [_OTHER_SCRIPT.measure]):
        wording.message += f" They are {treatment}."
    return wording


@check(
    "warning",
    "rollouts",
    needs=NEEDS_CASES,
    threshold=(0.1, "it warns from this share of a data source's responses"),
)
def runs_past_answer(t: Tables, threshold: float) -> Evidence:
    """A single-turn response continues after its answer. It starts another turn, or writes more
    than a closing remark after the answer's closing tag.

    The sampler does not stop where the model meant to. That wastes tokens, and the extra text is
    trained on.

    This is fine if the format asks for text after the answer.

    Check that the sampler's stop tokens include the model's own, and mask what follows them.
    """
    return _RUNS_ON.find(t, threshold, describe("after the answer: {}", QUOTE.str.head(60)))


@runs_past_answer.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    return _RUNS_ON.word(t, found, threshold, "continue after their answer")


@check(
    "warning",
    "groups",
    needs={"sums": ["push"], "group_texts": []},
    threshold=(
        0.8,
        "siblings are near copies if they have this share of their word pairs in common",
    ),
)
def diversity_collapse(t: Tables, threshold: float) -> Evidence:
    """The long responses within a group have become near copies of each other, although they
    differed early in the run. In a large run, the check reads a sample of the groups.

    Siblings that say the same thing explore nothing, so the policy learns little from their group.

    This is expected if the task is solved, or if its answers follow a template.

    Check the entropy. Raise the temperature or the upper clipping bound, or lower the learning
    rate.
    """
    groups = keep_training(t["group_texts"]).drop_nulls(["similarity", "step"]).collect()
    if groups["step"].n_unique() < 2:
        raise Skipped("no long responses over several steps", "Short ones are often alike anyway.")
    alike, found = pl.col("similarity") >= threshold, [groups.clear()]
    for _, run in groups.group_by("run_id", "data_source", maintain_order=True):
        history = estimate_course(run.filter(alike).select("step", n=1), run.select("step", n=1))
        if history and history.rate >= 0.5:
            early = run.filter(pl.col("step") < history.onset_step)
            if (
                len(early) >= _FEWEST_GROUPS
                and aggregate(early, pl.col("similarity").mean()) < threshold - 0.2
            ):
                found.append(run.filter(alike, pl.col("step") >= history.onset_step))
    detail = describe(
        "siblings share {}% of their wording", (100 * pl.col("similarity")).round().cast(pl.Int64)
    )
    rows = pl.concat(found).sort("run_id", "step", maintain_order=True)
    return skip_if_sampled(
        t, Evidence(len(groups), list_evidence(rows, detail, "data_source", "similarity"))
    )


@diversity_collapse.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    run, step, source = found.select("run_id", "step", "data_source").row(0)
    before = aggregate(
        t["group_texts"].filter(
            pl.col("step") < step, pl.col("data_source").eq_missing(source), run_id=run
        ),
        pl.col("similarity").mean(),
    )
    now = aggregate(found, pl.col("similarity").mean())
    return Wording(
        f"Siblings have become near copies: they share {now:.0%} of their wording, "
        f"up from {before:.0%}."
    )


@check(
    "warning",
    "groups",
    needs={"sums": ["push"], "group_texts": ["is_mismatched"]},
    threshold=(0.1, "the largest share of a run's groups that may look mismatched by chance"),
)
def mismatched_response(t: Tables, threshold: float) -> Evidence:
    """A group's responses seem to answer another prompt of the same step: they repeat that prompt's
    numbers and rare words, and not those of their own. In a large run, the check reads a sample of
    the steps.

    The responses are graded against, and trained on with, a prompt that they do not answer.

    If only the log pairs them wrongly, training is unharmed, but the audit's groups are wrong.

    Check how responses are gathered from the processes, and how they are split up again.
    """
    groups, wrong = t["group_texts"].drop_nulls("is_mismatched"), pl.col("is_mismatched")
    often = ((wrong.mean() > threshold) & (wrong.sum() > 1)).over("run_id")
    in_steps = ((wrong.mean() > 0.5) & (wrong.sum() >= _FEWEST_GROUPS)).over(
        "run_id", "split", "step"
    )
    detail = describe(
        "the responses answer the prompt of group {}",
        mask_column(pl.col("answers_group")).str.head(12),
    )
    found = list_evidence(groups.filter(wrong, often | in_steps), detail, "answers_group")
    return skip_if_sampled(t, Evidence(count_rows(groups), found))


@mismatched_response.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    steps = pluralize(found.select("run_id", "step").n_unique(), "step")
    return Wording(
        f"In {pluralize(len(found), 'group')} of {steps}, the responses answer another prompt."
    )
