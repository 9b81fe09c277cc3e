"""An Agent Lightning hook that appends each finished rollout to an archive for `rlgroup audit`.

Start the trainer with `agentlightning.hooks=THIS_FILE`. It needs nothing installed, changes no
rollout and never raises. If you have hooks already, put your code into the class below: the trainer
accepts one class per file.

The step and the group come from the trainer's rollout manager. If other code calls the hook, it
archives no step or group, and fetches the events of failed rollouts from the server at
AGL_BASE_URL, with the key AGL_KEY.
"""

import inspect
import json
import os
import sys
from typing import Any
from urllib.parse import quote

from agentlightning.client import AgentLightningSyncClient
from agentlightning.hooks import RolloutHooks

# Ray may not pass the variable on to the trainer. If so, write the path here.
ARCHIVE = os.path.abspath(os.environ.get("RLGROUP_ARCHIVE", "rollouts.jsonl"))


class Archive(RolloutHooks):  # type: ignore[misc]
    failures = 0

    def on_startup(self, store: Any = None) -> None:
        _say(f"archiving rollouts to {ARCHIVE}")

    def on_succeeded(self, rollout: Any, events: dict[str, list[Any]], store: Any) -> None:
        self._save(rollout, events)

    def on_failed(self, rollout: Any, store: Any) -> None:
        self._save(rollout, None)

    def _save(self, rollout: Any, attempts: dict[str, list[Any]] | None) -> None:
        try:
            manager, enqueued = _find_caller(rollout.rollout_id)
            record = rollout.model_dump(mode="json")
            if enqueued is not None:
                # A group that is carried over trains in the step of the last manager to see it.
                step = getattr(manager, "_step", enqueued.step)
                known = {"step": step, "group_id": enqueued.data_id}
                record["metadata"] = known | (record.get("metadata") or {})
            if attempts is None:
                events = self._fetch(rollout.rollout_id, manager)
            else:
                events = [event.model_dump() for listed in attempts.values() for event in listed]
            _append(json.dumps({"rollout": record, "events": events}, default=str).encode())
        except Exception as error:
            self._complain(f"a rollout was not archived: {error!r}")

    def _fetch(self, rollout_id: str, manager: Any) -> Any:
        """The trainer passes no events for a failed rollout, though it trains on them."""
        path = f"/api/rollouts/{quote(rollout_id, safe='')}/events?include_routed_experts=false"
        try:
            if manager is not None:
                return manager.client.get(path).raise_for_status().json()
            url, key = os.environ["AGL_BASE_URL"], os.environ.get("AGL_KEY")
            with AgentLightningSyncClient(
                base_url=url, key=key, max_retries=1, timeout=5
            ) as client:
                return client.get(path).raise_for_status().json()
        except Exception as error:
            self._complain(f"a failed rollout is archived without its events: {error!r}")
            return []

    def _complain(self, text: str) -> None:
        self.failures += 1
        if self.failures.bit_count() == 1:  # the 1st, 2nd, 4th, 8th and so on
            _say(f"{text} (problem {self.failures})")


def _find_caller(rollout_id: str) -> tuple[Any, Any]:
    """The trainer's rollout manager and its entry for the rollout, or two Nones.

    Only that entry knows the step and the group. No hook receives it, so it is read off the stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if "enqueued_rollout" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            entry, manager = frame.f_locals.get("enqueued_rollout"), frame.f_locals.get("self")
            complete = all(hasattr(entry, name) for name in ("rollout_id", "step", "data_id"))
            if complete and entry.rollout_id == rollout_id and hasattr(manager, "client"):  # type: ignore[union-attr]
                return manager, entry
        frame = frame.f_back
    return None, None


def _append(line: bytes) -> None:
    os.makedirs(os.path.dirname(ARCHIVE), exist_ok=True)
    with open(ARCHIVE, "ab+") as file:
        # If a crash left an incomplete line, start a new one.
        file.seek(max(0, file.tell() - 1))
        opening = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(opening + line + b"\n")


def _say(text: str) -> None:
    try:
        print(f"rlgroup hook: {text}", file=sys.stderr)
    except (OSError, ValueError):
        return
