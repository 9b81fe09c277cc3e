"""Audit LOGS into STORE, and just before each change to the store, copy it into COPIES.

Each copy is what a kill at that moment would leave. With a fourth argument N, the process makes no
copies, and really kills itself at change N.
"""

import os
import shutil
import signal
import sys

import rlgroup_frames as rf

logs, store, copies, *fatal = sys.argv[1:]
changes, copying = 0, False


def before_change(event, arguments):
    global changes, copying
    if event in ("os.rename", "os.remove", "os.rmdir", "os.link", "os.mkdir") and not copying:
        changes += 1
        if fatal and changes == int(fatal[0]):
            os.kill(os.getpid(), signal.SIGKILL)
        visible = any(
            "/_store/tmp" not in str(path) for path in arguments[: 1 + (event == "os.rename")]
        )
        if not fatal and visible and event != "os.link" and os.path.exists(store):
            copying = True
            shutil.copytree(store, os.path.join(copies, str(changes)))
            copying = False


sys.addaudithook(before_change)
rf.audit(logs, out=store, report=False, config=True)
copying = True
