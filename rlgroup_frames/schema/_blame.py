"""Guess from an error's words whether the policy or its environment is at fault."""

# An error that matches this is the environment's fault.
SERVICE_ERROR = (
    r"(?i)time(?:d )?out|connect|service|server|sandbox|unreachable|rate.?limit|quota"
    r"|\b(?:50[0-4]|429) [a-z]|(?:http|status|code)\W*(?:50[0-4]|429)\b"
    r"|\b(?:api|judge|grader|verifier|worker|docker|container|cuda|nccl|oom)\b|no space left"
)
# One that matches only this is the fault of the policy's call.
CALL_ERROR = (
    r"(?i)invalid|not found|no such|unknown|syntax|argument|parameter|missing|must|already"
    r"|^(?:type|value|key|index|name|attribute|assertion|zerodivision|indentation)error"
)
