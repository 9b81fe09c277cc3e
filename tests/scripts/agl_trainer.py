"""Run Agent Lightning's own rollout manager with a hook, and play the agents.

Runs in Agent Lightning's environment. Prints what the trainer received, as JSON.
"""

import json
import sys
import threading
import time

import httpx
from agentlightning.hooks import load_hooks
from agentlightning.verl.agl_rollout_manager import AglAsyncRolloutManager, AglRolloutManager

url, key, path = sys.argv[1:]
client = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"})


def agents():
    count = 0
    while True:
        for rollout in client.get("/api/rollouts?state_in=queuing").json():
            count += 1
            base = f"/api/rollouts/{rollout['rollout_id']}"
            client.patch(base, json={"status": {"state": "running", "last_attempt_id": "0"}})
            for ids in ([1], [1], [1, 9, 2])[: 1 + count % 3]:
                data = {"response": {"prompt_token_ids": ids, "choices": [{"token_ids": [9]}]}}
                client.post(
                    f"{base}/attempt/0/events", json={"event_type": "model_request", "data": data}
                )
            client.post(
                f"{base}/attempt/0/events",
                json={"event_type": "reward", "data": {"value": count % 2}},
            )
            client.patch(base, json={"status": {"state": "succeeded" if count % 5 else "failed"}})
        time.sleep(0.02)


threading.Thread(target=agents, daemon=True).start()
hooks = load_hooks(path)
hooks.on_startup()
options = {"agl_base_url": url, "agl_key": key, "model": "mock-model", "hooks": hooks}
options |= {"train_rollout_n": 4, "poll_interval_seconds": 0.02}
batch = {"question": ["same", "same", "other"]}
done = AglRolloutManager(step=7, **options).enqueue_and_wait_until_completed(batch, is_train=True)
later = AglAsyncRolloutManager(step=8, **options).enqueue_and_wait_until_group_completed(
    batch, [], is_train=True, target_finished_group_num=3
)
received = [
    [r.rollout_id, r.step, r.data_id, r.final_reward, len(r.triplets)] for r in done + later[0]
]
print(json.dumps(received))
