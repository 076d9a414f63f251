"""The parts of `specdec batch`, in the order in which a prompt meets them.

source.py         reads the input, as often as a file allows or once from a pipe
asking.py         turns each entry into a prompt, through openai_lines.py if it is a line for OpenAI
records.py        turns each outcome into a record
output.py         writes the records, and finds where an earlier run stopped
layouts.py        spells a record as a line of JSON, and table_layout.py as a row
ledger.py         remembers an output's input, and the options that fingerprint.py describes
progress.py       says how far the batch has got
"""
