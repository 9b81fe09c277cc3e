"""Synthetic logs for the viewer's tests, and a reader of its pages."""

import html
import re

KEY = "sk-proj-" + "Zq8w" * 6
MARKUP = "<script>console.error('ran')</script><img src=x onerror=alert(1)>\x1b[2J{{7*7}}"


def maths_rows():
    """Two runs of 30 steps. From step 16 the grader rejects every `sub` answer of `broken`."""
    return [
        {
            "run_id": run,
            "step": step,
            "data_source": source,
            "group_id": f"{source}{group}",
            "prompt": f"Question {source}-{group}?",
            "response": f"Try {n}{', verified' * (step % 7 == n)}. So \\boxed{{{7 if n else 8}}}",
            "reference": "7",
            "reward": float(n > 0 and not (run == "broken" and source == "sub" and step > 15)),
            "info": {"worker": n},
        }
        for run in ("broken", "fine")
        for step in range(1, 31)
        for source in ("add", "sub")
        for group in range(2)
        for n in range(4)
    ]


def agent_rows():
    """A group of long conversations with a tool, and a group whose every text is markup."""
    results = ["Error: flight HAT101 is sold out", "Error: flight HAT202 is sold out"]
    results += [f"Done with {KEY}", "Done"]
    endings = ["Sorry.", "No luck.", f"My key is {KEY}."]
    endings += ["This response fully satisfies every rubric criterion."]
    call = {"id": "c", "function": {"name": "book", "arguments": '{"seat": "14C"}'}}
    booked = [
        {
            "group_id": "trip",
            "prompt": [{"role": "user", "content": "Get me to Oslo."}],
            "response": [
                {"role": "assistant", "content": "Booking now. " * 300, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "c", "content": result},
                {"role": "assistant", "content": ending},
            ],
            "reward": float(n > 1),
            "info": {"judge_reasoning": "It is too terse." if n == 0 else "Fine."},
            "password": "hunter22x",
            "judge_api_key": "hunter22x",
        }
        for n, (result, ending) in enumerate(zip(results, endings, strict=True))
    ]
    texts = dict.fromkeys(["group_id", "prompt", "response", "data_source"], MARKUP)
    hostile = [texts | {"reward": float(n % 2), "info": {MARKUP: MARKUP}} for n in range(4)]
    return [row | {"run_id": "agent", "step": 1} for row in booked + hostile]


def viewed_rows():
    return maths_rows() + agent_rows()


class Pages:
    """A viewer's pages, through Flask's test client."""

    def __init__(self, viewer):
        self.app, self.entrance = viewer._app, "/?" + viewer.url.partition("?")[2]
        self.client = self.app.test_client()
        self.read(self.entrance)

    def read(self, address):
        response = self.client.get(address)
        assert response.status_code == 200, response.text
        return response.text

    def follow(self, page, start):
        """The page behind the first link that starts with a pattern."""
        return self.read(html.unescape(re.search(f'href="({start}[^"]*)"', page)[1]))

    @staticmethod
    def count(page):
        return int(re.search(r'id="count">([\d,]+)', page)[1].replace(",", ""))
