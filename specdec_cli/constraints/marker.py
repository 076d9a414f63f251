"""Watching free text for a marker, such as `</think>`, after which a constraint begins."""

from ..llama.binding.tokenizer import Tokenizer


class Marker:
    """A marker counts however the model splits it into tokens, as it does in the text stream."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self.text = text.encode()
        self.tokenizer = tokenizer
        self._overruns: dict[bytes, list[int]] = {}

    def begun_at_end(self, text: bytes) -> bytes:
        """Return the longest start of the marker that the text ends with."""
        for start in range(len(text)):
            if self.text.startswith(text[start:]):
                return text[start:]
        return b""

    def overruns(self, begun: bytes) -> list[int]:
        """Return the tokens that, after this start of the marker, would complete it and run on.

        They must be ruled out, since no constraint would have checked the part after the marker.
        """
        if begun not in self._overruns:
            pieces = enumerate(self.tokenizer.pieces)
            self._overruns[begun] = [token for token, piece in pieces if self.text in (begun + piece)[:-1]]
        return self._overruns[begun]
