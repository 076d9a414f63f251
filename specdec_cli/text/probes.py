"""Made-up words and messages that are given to a chat template to learn what it does with them.

No template has these words of its own, so where one shows in the result, it came from the probe.
"""

from .messages import Message

QUESTION = "Qvxq"
THOUGHT = "Tvxt"
ANSWER = "Avxa"
OTHER = "Ovxo"  # stands for any other text, such as a tool's description
TOOL_NAME = "nvxn"
CALL_ID = "Ivxi01234"  # Mistral's templates take only ids of nine letters and digits.
ARGUMENTS = {"kvxk": "Vvxv"}

USER_MESSAGE: Message = {"role": "user", "content": QUESTION}
ASSISTANT_MESSAGE: Message = {"role": "assistant", "content": ANSWER}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": ""} for key in ARGUMENTS},
}
TOOL = {"type": "function", "function": {"name": TOOL_NAME, "description": OTHER, "parameters": _PARAMETERS}}


def message_with_calls(count: int) -> Message:
    call = {"id": CALL_ID, "type": "function", "function": {"name": TOOL_NAME, "arguments": ARGUMENTS}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}
