"""Tokenising in sections, since llama.cpp's time grows with the square of a text's special tokens."""

from ..llama.binding.tokenizer import Tokenizer
from .messages import TAG

_SECTION = 4096  # characters
_WINDOW = 512  # longer than any special token


def tokens_of(tokenizer: Tokenizer, text: str, control: bool) -> list[int]:
    """Return the same tokens as `tokenizer.encode`.

    Each section ends with a special token, since llama.cpp tokenises the text after one separately anyway.
    """
    tokens: list[int] = []
    start = 0
    for position in range(_SECTION, len(text), _SECTION):
        window = text[position : position + _WINDOW]
        for spelling, token in tokenizer.specials(window).items():
            is_matched = control or not tokenizer.is_control(token)
            end = position + window.index(spelling) + len(spelling)
            swallows = tokenizer.swallows_space_after(token)
            if is_matched and TAG.fullmatch(spelling):
                while swallows and end < len(text) and text[end] in " \t\n\v\f\r":
                    end += 1
                tokens += tokenizer.encode(text[start:end], control)
                start = end
                break
    return tokens + tokenizer.encode(text[start:], control)


def specials_in(tokenizer: Tokenizer, text: str) -> dict[str, int]:
    """Return the special tokens that this text spells, by their spellings."""
    specials: dict[str, int] = {}
    for start in range(0, len(text), _SECTION):
        specials.update(tokenizer.specials(text[start : start + _SECTION + _WINDOW]))
    return specials
