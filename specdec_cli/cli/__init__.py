"""The command line. All printing happens here. Imports point down this list:

app.py          the entry point
status.py       turns the way a command ended into an exit status and one line
program.py      gathers the commands
invocation.py   fills in the user's settings before a command runs
commands/       one file a command: its options and its help
actions/        one file a command: its work
batching/       the parts of `batch`, as chatting/ has those of `chat`
terminal/       how things are shown
arguments/      the options that commands share, and how they are parsed
"""
