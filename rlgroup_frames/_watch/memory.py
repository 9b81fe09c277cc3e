"""What a watch remembers across restarts: the incidents, and the alerts still to be delivered."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._settings import Severity
from rlgroup_frames._store.folder import Store


class Alert(msgspec.Struct):
    check: str
    severity: Severity
    run_id: str | None
    step: int | None
    message: str
    # `new`, `worse` or `returned`.
    reason: str
    # The other checks that are symptoms of this lead.
    also: list[str]

    def __post_init__(self) -> None:
        self.run_id = self.run_id and mask_secrets(self.run_id)
        self.message = mask_secrets(self.message)


class Incident(msgspec.Struct):
    """One lead or symptom in one run, as of its last alert."""

    check: str
    run_id: str | None
    # For a sudden change, its cause.
    kind: str
    severity: Severity
    onset_step: int | None
    rate: float
    # The run's latest step at that time, and the latest step in the evidence.
    alerted_at: int | None
    last_case: int | None
    is_over: bool = False
    # Digests of the words in its measure's name, which may be a phrase from the log.
    measure: tuple[str, ...] = ()


class Unsent(msgspec.Struct):
    """An alert that has not yet reached all its targets."""

    alert: Alert
    # Its message without anything quoted from the logs.
    summary: str
    # The URLs still to notify. They are stored as digests, since a URL may hold a secret.
    targets: list[str]
    # The URLs that were notified, also as digests.
    reached: list[str] = []
    # What follows the message in a notification.
    closing: str = ""


class Memory(msgspec.Struct):
    incidents: list[Incident] = []
    unsent: list[Unsent] = []

    def save(self, store: Store) -> None:
        scratch = store.inner / "alerts.new"
        with scratch.open("wb") as file:
            file.write(msgspec.json.encode(self))
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(store.inner / "alerts.json")


@contextmanager
def open_memory(store: Store) -> Iterator[Memory]:
    """The store's memory, under a lock, so that two watches do not both send an alert."""
    from filelock import FileLock

    path = store.inner / "alerts.json"
    with FileLock(store.inner / "alerts.lock"):
        try:
            memory = (
                msgspec.json.decode(path.read_bytes(), type=Memory) if path.exists() else Memory()
            )
        except msgspec.DecodeError:
            raise RlgroupError(
                f"{path} is damaged. Delete it. Earlier alerts may then be sent again."
            ) from None
        yield memory


def forget_quotes(store: Store) -> None:
    """Take the logs' text out of the alerts that are still to be delivered."""
    if (store.inner / "alerts.json").exists():
        with open_memory(store) as memory:
            for unsent in memory.unsent:
                unsent.alert.message = unsent.summary
            memory.save(store)
