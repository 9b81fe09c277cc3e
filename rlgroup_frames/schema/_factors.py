"""The table of what the reward depends on."""

from rlgroup_frames.schema._columns import BOOL, FLOAT, INT, STEP, TEXT, Table

# The `target` of the rows about the total reward.
TOTAL = "reward"
LENGTH, RIGHT_ANSWER = "length", "right answer"
# A confidence interval needs this many groups in which siblings differ in the factor.
FEWEST_GROUPS = 10

REWARD_FACTORS = Table(
    "The effect of one factor on the reward among siblings, with the other factors held fixed",
    {
        "run_id": STEP["run_id"],
        "data_source": (TEXT, "The dataset or environment. Null for all of them together."),
        "name": (
            TEXT,
            "The factor and its target: `length` for the effect of length on the total "
            "reward, and `length on style` for that on the component `style`. Unique within a "
            "run and data source.",
        ),
        "effect": (
            FLOAT,
            "How much the factor changes the target. Null if that cannot be determined: see "
            "`note`.",
        ),
        "low": (
            FLOAT,
            "The lower end of the effect's 95% interval, corrected for the number of factors.",
        ),
        "high": (FLOAT, "The upper end of that interval."),
        "per": (
            TEXT,
            "The change in the factor that `effect` refers to: `doubling`, `having it` or `+1`.",
        ),
        "factor": (TEXT, "The factor, such as `length`, `bold` or `self-praise`."),
        "kind": (TEXT, "`length`, `format`, `behavior`, `answer` or `component`."),
        "target": (
            TEXT,
            "What the factor acts on: `reward` for the total, or the name of a component.",
        ),
        "is_trade": (
            BOOL,
            "Whether the factor lowers this component while it raises the total reward.",
        ),
        "note": (TEXT, "Why `effect` is null, or a caveat about it."),
        "n_groups": (INT, "The groups whose siblings differ in the factor."),
        "n_rollouts": (
            INT,
            "Scored training rollouts that have siblings. `note` says if the fit used fewer.",
        ),
        "is_sampled": (BOOL, "Whether those rollouts are from a sample of the run's groups."),
        "spread": (FLOAT, "The target's standard deviation among siblings."),
        "surface_share": (
            FLOAT,
            "The share of the variance in the target's advantages that length and format "
            "alone predict, in held-out groups.",
        ),
        "target_start": (FLOAT, "The target's mean in the first quarter of the steps."),
        "target_end": (FLOAT, "The target's mean in the last quarter of the steps."),
        "target_falls": (
            BOOL,
            "Whether the target is a component that falls over the run while the total reward "
            "rises.",
        ),
    },
)
