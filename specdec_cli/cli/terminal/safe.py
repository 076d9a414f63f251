"""Text from models and files, made unable to drive a terminal."""

_FIRST_PICTURE = 0x2400  # Unicode has a picture for each ASCII control character, such as ␛.
_REPLACEMENT = 0xFFFD
_OTHER_CONTROLS = range(0x7F, 0xA0)
_DIRECTION_CONTROLS = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_CONTROLS = {code: _FIRST_PICTURE + code for code in range(32) if chr(code) not in "\n\t"}
_CONTROLS |= dict.fromkeys([*_OTHER_CONTROLS, *_DIRECTION_CONTROLS], _REPLACEMENT)


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))
