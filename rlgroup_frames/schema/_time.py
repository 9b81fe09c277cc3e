"""The tables about a run over time."""

from rlgroup_frames.schema._columns import BOOL, FLOAT, INT, STEP, TEXT, Table

_SOURCE = {"data_source": (TEXT, "The dataset or environment. Null for all of them together.")}
_METRIC = {
    "metric": (TEXT, "What is measured, such as `reward`. The manual on changes lists them.")
}
_SIZES = {
    "n": (INT, "The rollouts, or for a figure about groups the groups, that have a value."),
    "n_groups": (INT, "Their groups. Null for a behavior."),
}
CURVE = {
    "run_id": (TEXT, "The run. Null if the file lies equally near to several."),
    "step": STEP["step"],
    "name": (TEXT, "The scalar's name, as logged."),
    "value": (FLOAT, "Its value. NaN stays NaN."),
}

OVER_TIME = {
    "series": Table(
        "One figure in one step",
        {
            **STEP,
            **_SOURCE,
            **_METRIC,
            "value": (FLOAT, "Its mean."),
            "std": (FLOAT, "The sample standard deviation of its groups' means."),
            **_SIZES,
        },
    ),
    "metrics": Table(
        "One scalar that the trainer logged",
        {
            **CURVE,
            "role": (TEXT, "`entropy`, `kl`, `clip_share` or `grad_norm`, if it is one of these."),
            "source_file": (TEXT, "The file."),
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
            "before": (FLOAT, "The mean over up to ten steps before it."),
            "after": (
                FLOAT,
                "The mean over up to ten steps from it on, or from where it has broken out.",
            ),
            "low": (FLOAT, "The lower end of the 95% interval of after − before."),
            "high": (FLOAT, "The upper end."),
            "z": (FLOAT, "How surely the shift beats the trend. 0 if it is too small to matter."),
            "cause": (TEXT, "`mix`, `grader`, `policy`, `environment` or `unknown`."),
            "is_harmful": (BOOL, "Whether this shift is for the worse, and not from the mix."),
            "evidence": (TEXT, "Why that is the cause."),
            "mix_part": (FLOAT, "The part of the reward's difference that comes from the mix."),
            "within_part": (FLOAT, "The rest: the difference within like sources or prompts."),
            "first_step_before": (INT, "The first step of the earlier side."),
            "last_step_after": (INT, "The last step of the later side."),
            "example_before": (TEXT, "A typical response before a change of policy."),
            "example_after": (TEXT, "One after it."),
        },
    ),
}
