"""The table of what the reward pays for."""

from rlgroup_frames.schema._columns import BOOL, FLOAT, INT, STEP, TEXT, Table

# The `target` of the rows about the total reward.
TOTAL = "reward"
LENGTH, RIGHT_ANSWER = "length", "right answer"
# Siblings must differ in this many groups for an interval to hold.
FEWEST_GROUPS = 10

REWARD_FACTORS = Table(
    "What one factor is worth among siblings, with the others held fixed",
    {
        "run_id": STEP["run_id"],
        "data_source": (TEXT, "The dataset or environment. Null for all of them together."),
        "name": (
            TEXT,
            "`length` is what length does to the total reward, and `length on style` what it does "
            "to the component `style`. It is unique within a run and data source.",
        ),
        "effect": (FLOAT, "How much the target changes. Null if it cannot be told; see `note`."),
        "low": (FLOAT, "The lower end of its 95% interval, widened for the number of factors."),
        "high": (FLOAT, "Its upper end."),
        "per": (TEXT, "What the effect is for: `doubling`, `having it` or `+1`."),
        "factor": (TEXT, "The factor alone, such as `length`, `bold` or `self-praise`."),
        "kind": (TEXT, "`length`, `format`, `behavior`, `answer` or `component`."),
        "target": (TEXT, "`reward` for the total, or else a component, such as a criterion."),
        "is_trade": (BOOL, "Whether it lowers this criterion while it raises the total."),
        "note": (TEXT, "Why there is no effect, or what to know about it."),
        "n_groups": (INT, "The groups whose siblings differ in the factor."),
        "n_rollouts": (
            INT,
            "The scored training rollouts with siblings. `note` says if fewer were fitted.",
        ),
        "is_sampled": (BOOL, "Whether they come from a sample of the run's groups."),
        "spread": (FLOAT, "The target's standard deviation among siblings."),
        "surface_share": (
            FLOAT,
            "The share of the target's advantage that length and format alone predict in "
            "held-out groups.",
        ),
        "target_start": (FLOAT, "The target's mean in the first quarter of the steps."),
        "target_end": (FLOAT, "Its mean in the last quarter."),
        "target_falls": (BOOL, "Whether the target is a criterion that falls as the total rises."),
    },
)
