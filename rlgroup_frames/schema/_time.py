"""The tables about a run over time."""

from rlgroup_frames.schema._columns import BOOL, FLOAT, INT, STEP, TEXT, Table

_SOURCE = {"data_source": (TEXT, "The dataset or environment. Null for all of them together.")}
_METRIC = {
    "metric": (TEXT, "What is measured, such as `reward`. [Leads](leads.md) lists the metrics.")
}
_SIZES = {
    "n": (INT, "Rollouts that have a value. For a metric about groups, groups that have one."),
    "n_groups": (INT, "The number of groups that these belong to. Null for a behavior."),
}
CURVE = {
    "run_id": (TEXT, "The run. Null if the file is equally close to the folders of several runs."),
    "step": STEP["step"],
    "name": (TEXT, "The scalar's name, as logged."),
    "value": (FLOAT, "Its value. NaN stays NaN."),
}

OVER_TIME = {
    "series": Table(
        "One metric in one step",
        {
            **STEP,
            **_SOURCE,
            **_METRIC,
            "value": (FLOAT, "The metric's mean in this step."),
            "std": (FLOAT, "The sample standard deviation of the groups' means."),
            **_SIZES,
        },
    ),
    "metrics": Table(
        "One scalar that the trainer logged",
        {
            **CURVE,
            "role": (TEXT, "`entropy`, `kl`, `clip_share` or `grad_norm`, if it is one of these."),
            "source_file": (TEXT, "The file that it was read from."),
        },
    ),
    "changes": Table(
        "One abrupt shift in one metric. Rows with the same run, split and step are one event",
        {
            "run_id": STEP["run_id"],
            "split": STEP["split"],
            **_SOURCE,
            **_METRIC,
            "step": (INT, "The first changed step."),
            "before": (FLOAT, "The mean over up to ten steps before the shift."),
            "after": (
                FLOAT,
                "The mean over up to ten steps after the shift. For a shift that takes several "
                "steps, they start at its end.",
            ),
            "low": (FLOAT, "The lower end of the 95% interval of after − before."),
            "high": (FLOAT, "The upper end of that interval."),
            "z": (
                FLOAT,
                "A z-score for the shift, against a smooth trend. 0 if the shift is too small to "
                "matter.",
            ),
            "cause": (
                TEXT,
                "`mix` (different prompts or data sources), `grader`, `policy`, `environment` or "
                "`unknown`.",
            ),
            "is_harmful": (BOOL, "Whether the metric got worse, for another cause than `mix`."),
            "evidence": (TEXT, "Why that is the cause."),
            "mix_part": (
                FLOAT,
                "The part of the change in reward that comes from different prompts or data "
                "sources.",
            ),
            "within_part": (
                FLOAT,
                "The rest of that change: what happened within the same sources or prompts.",
            ),
            "first_step_before": (INT, "The first step that `before` covers."),
            "last_step_after": (INT, "The last step that `after` covers."),
            "example_before": (
                TEXT,
                "A typical response before the shift, if the cause is `policy`.",
            ),
            "example_after": (
                TEXT,
                "A typical response after the shift, if the cause is `policy`.",
            ),
        },
    ),
}
