"""Recent responses and their items, which a later request may name in place of sending them again.

They are kept in memory only, and those that were used longest ago go first.
"""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from ...body import MOST_BODY_BYTES
from ...errors import ApiError
from ..endpoint import Json

MOST_BYTES = 64 << 20
_ENTRY_BYTES = 256  # about what Python needs to keep an entry, besides its JSON

type Keeper = Callable[[Json], None]  # takes a finished response


class Memory:
    """Any thread may use it."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._free_bytes = most_bytes
        self._entries: OrderedDict[str, bytes] = OrderedDict()  # a list of items as JSON, for each id
        self._lock = threading.Lock()

    def resolved(self, values: Json) -> Json:
        """Return the body with `input` as a list, and with the items that it refers to written out."""
        given = values.get("input")
        if isinstance(given, str):
            given = [{"role": "user", "content": given}]
        if not isinstance(given, list):
            return values
        # Each source is an item of the request, or the JSON of remembered ones.
        sources = [self._recall(item["id"], "input") if _is_reference(item) else item for item in given]
        previous = values.get("previous_response_id")
        if isinstance(previous, str):
            sources.insert(0, self._recall(previous, "previous_response_id"))
        if sum(len(source) for source in sources if isinstance(source, bytes)) > MOST_BODY_BYTES:
            message = (
                f"the items that this request refers to are over the limit of {MOST_BODY_BYTES >> 20} MiB"
            )
            raise ApiError(400, message, "input", "context_length_exceeded")
        items: list[Any] = []
        for source in sources:
            items += json.loads(source) if isinstance(source, bytes) else [source]
        return values | {"input": items}

    def keeper(self, items: list[Json]) -> Keeper:
        """Return the function that remembers the response to these items."""

        def keep(response: Json) -> None:
            for item in response["output"]:
                self._add(item["id"], [item])
            self._add(response["id"], [*items, *response["output"]])

        return keep

    def _add(self, key: str, items: list[Json]) -> None:
        entry = json.dumps(items, ensure_ascii=False).encode(errors="surrogatepass")
        with self._lock:
            self._entries[key] = entry
            self._free_bytes -= len(entry) + _ENTRY_BYTES
            while self._free_bytes < 0:
                _, oldest = self._entries.popitem(last=False)
                self._free_bytes += len(oldest) + _ENTRY_BYTES

    def _recall(self, key: str, parameter: str) -> bytes:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        message = f"{parameter} refers to {key!r:.80}, which this server does not remember; send it in full"
        code = "previous_response_not_found" if parameter == "previous_response_id" else "item_not_found"
        raise ApiError(400, message, parameter, code)


def _is_reference(item: Any) -> bool:
    if not (isinstance(item, dict) and isinstance(item.get("id"), str)):
        return False
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item)
