"""Made-up words and messages that are given to a chat template to learn what it does with them.

No template has these words of its own, so where one shows in the result, it came from the probe.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from .messages import Message

QUESTION = "Qvxq"
THOUGHT = "Tvxt"
ANSWER = "Avxa"
OTHER = "Ovxo"  # stands for any other text, such as a tool's description
TOOL_NAME = "nvxn"
CALL_ID = "Ivxi01234"  # Mistral's templates take only ids of nine letters and digits.
INDEX = "Xvxx"  # stands for the number of a call
KEY = "kvxk"
OTHER_KEY = "kvxl"  # It comes after KEY even if the template sorts them.
VALUE = "Vvxv"
OTHER_VALUE = "Wvxw"
ARGUMENTS = {KEY: VALUE}

USER_MESSAGE: Message = {"role": "user", "content": QUESTION}
ASSISTANT_MESSAGE: Message = {"role": "assistant", "content": ANSWER}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": ""} for key in ARGUMENTS},
}
TOOL = {"type": "function", "function": {"name": TOOL_NAME, "description": OTHER, "parameters": _PARAMETERS}}


def message_with_calls(arguments: Sequence[Mapping[str, Any]]) -> Message:
    functions = [{"name": TOOL_NAME, "arguments": values} for values in arguments]
    calls = [{"id": CALL_ID, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}
