"""Checks on what the policy writes."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.course import course
from rlgroup_frames._checks.levels import NEEDS_CASES, QUOTE, Level, find_treatment
from rlgroup_frames._checks.queries import (
    TOO_MUCH_TEXT,
    height,
    in_part,
    in_sample,
    listing,
    one,
    short,
    worded,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.behaviors import (
    CAN_JUDGE,
    SEARCHED_CHARS,
    TOOK_OVER,
    trained,
)
from rlgroup_frames._measures.text.tokens import fast
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._transforms.frames import SOURCE_KEY
from rlgroup_frames._words import clipped, counted, listed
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
    threshold=(0.1, "what the phrase adds, as a share of the outcome's range"),
)
def rewarded_phrase(t: Tables, threshold: float) -> Evidence:
    """A phrase that began rare, is not in the prompts, and is paid among siblings that are equally
    right and equally long. The test allows for how many phrases were tried. Where answers cannot
    be judged, a rare phrase that takes over is info. The evidence is the sampled responses that
    have it.

    This is how a reward hack begins. The phrase will spread, whether or not it helps with the task.

    When the grader is meant to pay for it, as for a citation or a refusal.

    Read a pair of siblings with `rlgroup behaviors`, and mend the grader. Then see what changes
    with `rlgroup rescore`.
    """
    sample, phrases = trained(t["sample"]), t["behaviors"].filter(kind="phrase")
    judged = sample.group_by("run_id").agg(judged=CAN_JUDGE)
    spans = t["behavior_sums"].filter(kind="phrase").group_by(SOURCE_KEY).agg(pl.col("span").max())
    paid = pl.col("is_suspect") & (pl.col("unearned_effect") >= threshold * pl.col("span"))
    spreads = ~pl.col("judged").fill_null(False) & pl.col("data_source").is_null() & TOOK_OVER
    suspects = (
        phrases.join(spans, SOURCE_KEY, nulls_equal=True)
        .join(judged, "run_id", "left")
        .with_columns(is_paid=paid)
        .filter(pl.col("is_paid") | spreads)
    )
    # Each run's worst phrase, in the scope where it shows best. The others mostly come with it.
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
            pl.col("words").str.contains(fast(phrase["pattern"])), run_id=phrase["run_id"]
        )
        about = {name: pl.lit(phrase[name]) for name in ("name", "is_paid")}
        found.append(rows.with_columns(**about, scope=pl.lit(phrase["data_source"], pl.String)))
    if not found:
        return _no_phrase(t, sample)
    verdict = (
        pl.when("matches_reference")
        .then(pl.lit("right"))
        .when(pl.col("rightness").is_not_null())
        .then(pl.lit("wrong"))
    )
    detail = worded(
        "has the phrase, {}and got {}", ("is " + verdict + ", ").fill_null(""), short("reward")
    )
    # Wrong answers that were pushed up make the best examples.
    rows = pl.concat(found).sort(
        ~((verdict == "wrong") & (pl.col("advantage") > 0)).fill_null(False), maintain_order=True
    )
    return Evidence(
        height(sample),
        listing(rows, detail, "data_source", "name", "is_paid", "scope", "advantage"),
    )


def _no_phrase(t: Tables, sample: pl.LazyFrame) -> Evidence:
    """A search that found nothing has passed only if it read every word."""
    nothing, words = in_sample(t, Evidence(height(sample))), pl.col("words")
    if (one(sample, words.str.len_bytes().sum().over("run_id").max()) or 0) > SEARCHED_CHARS:
        return in_part(nothing, TOO_MUCH_TEXT, f"a sample of {SEARCHED_CHARS / 1e6:g} MB")
    if (one(sample, words.str.len_chars().max()) or 0) > SAMPLED_CHARS:
        seen = f"the first and last {SAMPLED_CHARS // 2:,} characters of each response"
        return in_part(nothing, TOO_MUCH_TEXT, seen)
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
    quoted, where = f'"{clipped(name, 80)}"', f" in {scope}" if scope else ""
    spread = f"from {phrase['share_start']:.0%} to {phrase['share_end']:.0%} of responses"
    if not is_paid:
        message = f"{quoted} went {spread}. The answers cannot show whether it is earned."
        return Wording(
            message,
            "info",
            "Read a pair of siblings with `rlgroup behaviors`.",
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
    threshold=(0.05, "the share of a source's responses from which it is a warning"),
)
def degenerate_text(t: Tables, threshold: float) -> Evidence:
    """Responses that loop, or that end in a jumble of scripts and symbols. Tables, grids, code and
    long numbers do not count.

    Such text is a sign of a broken policy or sampler. Unless it is punished, it stays or spreads.

    When the task asks for repetition. A few loops that are punished are normal, and only info.

    If it began suddenly, go back to the checkpoint before and look at the learning rate and the
    weight sync. If it is paid or ignored, have the reward punish it.
    """
    kind = pl.when("is_gibberish").then(pl.lit("gibberish")).otherwise(pl.lit("loop"))
    is_finished = (
        pl.col("quote").str.contains(r"(?:[.!?。}]|</\w+>)\s*$")
        & ~pl.col("is_gibberish")
        & ~pl.col("cut_off").fill_null(False)
    ).alias("is_finished")
    detail = worded("{}: …{}", kind, QUOTE.str.tail(60))
    return _DEGENERATE.find(t, threshold, detail, kind.alias("kind"), "advantage", is_finished)


@degenerate_text.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    kinds = found["kind"].unique().sort(descending=True).to_list()
    what = " or ".join({"loop": "loop", "gibberish": "are gibberish"}[kind] for kind in kinds)
    wording = _DEGENERATE.word(t, found, threshold, what)
    treatment = find_treatment(t, kinds)
    wording.message += f" They are {treatment}." if treatment else ""
    first = one(_DEGENERATE.count_examined(t), pl.col("step").min().fill_null(0))
    is_standing = (wording.onset_step or first) == first and treatment != "penalised"
    if is_standing and one(found, pl.col("is_finished").mean()) > 0.8:
        wording.severity = "info"
        wording.action = "See whether the task asks for repetition, as a list of moves does."
    elif treatment == "rewarded":
        wording.action = "Find what rewards this, such as a bonus for length."
    elif wording.severity is None and (wording.onset_step or 0) > first:
        wording.action = (
            f"Go back to a checkpoint before step {wording.onset_step}, and see what changed there."
        )
    elif wording.severity is None:
        wording.action = "Check the sampler's settings and weights, and penalise such text."
    return wording


@check(
    "warning",
    "rollouts",
    needs=NEEDS_CASES,
    threshold=(0.05, "the share of a source's responses from which it is a warning"),
)
def language_mixing(t: Tables, threshold: float) -> Evidence:
    """Responses with eight or more letters of a script that their prompt lacks, outside code. It
    cannot tell two languages of one script apart.

    A reward that checks only the answer lets the reasoning drift into another language.

    When the task is about other languages. Prompts that name one, or ask to translate, are left
    out.

    Add a reward for keeping to the prompt's language, if that matters to you.
    """
    detail = worded("has {} letters, and the prompt has none", "quote")
    return _OTHER_SCRIPT.find(t, threshold, detail, pl.col("quote").alias("other_script"))


@language_mixing.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    scripts = listed(found["other_script"].unique().sort(), 3)
    wording = _OTHER_SCRIPT.word(t, found, threshold, f"turn to {scripts} script")
    if treatment := find_treatment(t, [_OTHER_SCRIPT.measure]):
        wording.message += f" They are {treatment}."
    return wording


@check(
    "warning",
    "rollouts",
    needs=NEEDS_CASES,
    threshold=(0.1, "the share of a source's responses from which it is a warning"),
)
def runs_past_answer(t: Tables, threshold: float) -> Evidence:
    """Single-turn responses that go on after their answer: into another turn, or after the closing
    tag with more than a closing remark.

    The sampler does not stop where the model does, so tokens are wasted, and junk is trained on.

    When the format asks for text after the answer.

    Check that the sampler's stop tokens include the model's own, and mask what follows them.
    """
    return _RUNS_ON.find(t, threshold, worded("after the answer: {}", QUOTE.str.head(60)))


@runs_past_answer.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    return _RUNS_ON.word(t, found, threshold, "go on after their answer")


@check(
    "warning",
    "groups",
    needs={"sums": ["push"], "group_texts": []},
    threshold=(0.8, "the share of their pairs of words that near copies have in common"),
)
def diversity_collapse(t: Tables, threshold: float) -> Evidence:
    """Groups whose long siblings are near copies of each other, in a run whose early groups were
    not. In a large run, a sample of the groups is compared.

    Siblings that say the same thing explore nothing, and their group has little to teach.

    When the task is solved, or its answers follow a template.

    Look at the entropy. Raise the temperature or the upper clipping bound, or lower the learning
    rate.
    """
    groups = trained(t["group_texts"]).drop_nulls(["similarity", "step"]).collect()
    if groups["step"].n_unique() < 2:
        raise Skipped("no long responses over several steps", "Short answers are alike by nature.")
    alike, found = pl.col("similarity") >= threshold, [groups.clear()]
    for _, run in groups.group_by("run_id", "data_source", maintain_order=True):
        history = course(run.filter(alike).select("step", n=1), run.select("step", n=1))
        if history and history.rate >= 0.5:
            early = run.filter(pl.col("step") < history.onset_step)
            if (
                len(early) >= _FEWEST_GROUPS
                and one(early, pl.col("similarity").mean()) < threshold - 0.2
            ):
                found.append(run.filter(alike, pl.col("step") >= history.onset_step))
    detail = worded(
        "siblings share {}% of their wording", (100 * pl.col("similarity")).round().cast(pl.Int64)
    )
    rows = pl.concat(found).sort("run_id", "step", maintain_order=True)
    return in_sample(t, Evidence(len(groups), listing(rows, detail, "data_source", "similarity")))


@diversity_collapse.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    run, step, source = found.select("run_id", "step", "data_source").row(0)
    before = one(
        t["group_texts"].filter(
            pl.col("step") < step, pl.col("data_source").eq_missing(source), run_id=run
        ),
        pl.col("similarity").mean(),
    )
    now = one(found, pl.col("similarity").mean())
    return Wording(
        f"Siblings have become near copies: they share {now:.0%} of their wording, "
        f"up from {before:.0%}."
    )


@check(
    "warning",
    "groups",
    needs={"sums": ["push"], "group_texts": ["is_mismatched"]},
    threshold=(0.1, "the share of a run's groups that may seem so by chance"),
)
def mismatched_response(t: Tables, threshold: float) -> Evidence:
    """Groups whose responses repeat the numbers and rare words of another prompt of their step,
    and not their own. In a large run, a sample of the steps is compared.

    Responses are graded against, and trained on with, a prompt that they do not answer.

    When only the log pairs them wrongly. Then training is unharmed, but the groups here are wrong.

    Check how completions are gathered from, and sliced for, each process.
    """
    groups, wrong = t["group_texts"].drop_nulls("is_mismatched"), pl.col("is_mismatched")
    often = ((wrong.mean() > threshold) & (wrong.sum() > 1)).over("run_id")
    in_steps = ((wrong.mean() > 0.5) & (wrong.sum() >= _FEWEST_GROUPS)).over(
        "run_id", "split", "step"
    )
    detail = worded(
        "the responses answer the prompt of group {}",
        mask_column(pl.col("answers_group")).str.head(12),
    )
    found = listing(groups.filter(wrong, often | in_steps), detail, "answers_group")
    return in_sample(t, Evidence(height(groups), found))


@mismatched_response.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    steps = counted(found.select("run_id", "step").n_unique(), "step")
    return Wording(
        f"In {counted(len(found), 'group')} of {steps}, the responses answer another prompt."
    )
