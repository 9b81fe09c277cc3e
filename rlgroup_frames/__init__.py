"""Dataframes and audits for the rollout logs of GRPO-style training runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._version import __version__

if TYPE_CHECKING:
    from rlgroup_frames import expr
    from rlgroup_frames._api.ask import ask
    from rlgroup_frames._api.audit import Audit, audit
    from rlgroup_frames._api.compare import compare
    from rlgroup_frames._api.pull import pull
    from rlgroup_frames._api.rescore import rescore
    from rlgroup_frames._api.rollout import Message, Rollout, ToolCall
    from rlgroup_frames._api.run import Run, read
    from rlgroup_frames._api.score import score
    from rlgroup_frames._api.tokens import inspect_tokens
    from rlgroup_frames._api.views import Comparison, Group, Score
    from rlgroup_frames._api.watch import watch
    from rlgroup_frames._report.asked import Asked
    from rlgroup_frames._report.tokens import Mismatch
    from rlgroup_frames._transforms.advantages import advantages
    from rlgroup_frames._transforms.answers import answers
    from rlgroup_frames._transforms.boundary import initial_prompts
    from rlgroup_frames._transforms.filters import filter_groups, shape_overlong
    from rlgroup_frames._transforms.groups import group_stats, step_stats
    from rlgroup_frames._transforms.mismatch import mismatch
    from rlgroup_frames._transforms.push import push
    from rlgroup_frames._transforms.success import pass_at_k, prompt_stats
    from rlgroup_frames._transforms.triplets import triplets
    from rlgroup_frames._viewer.server import Viewer
    from rlgroup_frames.hooks.trl import attach

__all__ = [
    "Asked",
    "Audit",
    "Comparison",
    "Group",
    "Message",
    "Mismatch",
    "RlgroupError",
    "Rollout",
    "Run",
    "Score",
    "ToolCall",
    "Viewer",
    "__version__",
    "advantages",
    "answers",
    "ask",
    "attach",
    "audit",
    "compare",
    "expr",
    "filter_groups",
    "group_stats",
    "initial_prompts",
    "inspect_tokens",
    "mismatch",
    "pass_at_k",
    "prompt_stats",
    "pull",
    "push",
    "read",
    "rescore",
    "score",
    "shape_overlong",
    "step_stats",
    "triplets",
    "watch",
]

# Names load on first use, so that `rlgroup --help` does not wait for Polars.
_MODULES = {
    "_api.ask": ("ask",),
    "_report.asked": ("Asked",),
    "_api.audit": ("Audit", "audit"),
    "_api.compare": ("compare",),
    "_api.rescore": ("rescore",),
    "_api.rollout": ("Message", "Rollout", "ToolCall"),
    "_api.run": ("Run", "read"),
    "_api.score": ("score",),
    "_api.views": ("Comparison", "Group", "Score"),
    "_api.watch": ("watch",),
    "_api.tokens": ("inspect_tokens",),
    "_report.tokens": ("Mismatch",),
    "_api.pull": ("pull",),
    "_transforms.advantages": ("advantages",),
    "_transforms.answers": ("answers",),
    "_transforms.boundary": ("initial_prompts",),
    "_transforms.filters": ("filter_groups", "shape_overlong"),
    "_transforms.groups": ("group_stats", "step_stats"),
    "_transforms.mismatch": ("mismatch",),
    "_transforms.push": ("push",),
    "_transforms.success": ("pass_at_k", "prompt_stats"),
    "_transforms.triplets": ("triplets",),
    "_viewer.server": ("Viewer",),
    "hooks.trl": ("attach",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "expr":
            return import_module(f"{__name__}.expr")
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
