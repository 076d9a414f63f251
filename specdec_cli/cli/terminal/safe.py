"""Text from models and files, made unable to drive a terminal."""

_CONTROLS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}  # their pictures
_CONTROLS |= dict.fromkeys((*range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)), 0xFFFD)


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))
