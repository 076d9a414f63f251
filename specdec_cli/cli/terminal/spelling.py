"""How an option that a message mentions is typed on the command line."""

from ...base.wording import Option


def flag_words(option: Option) -> list[str]:
    """The option's flag, followed by its value if it takes one."""
    name = option.name.replace("_", "-")
    if option.value is False:
        return [f"--no-{name}"]
    if option.value is None or option.value is True:
        return [f"--{name}"]
    return [f"--{name}", str(option.value)]


def as_typed(option: Option) -> str:
    """The option as a message shows it."""
    if option.name == "remeasure":  # Only one command has it, and every command may mention it.
        return "`specdec inspect --remeasure`"
    return " ".join(flag_words(option))
