"""Limits on one row of a file. They are far above real use, and keep a refusal quick."""

MAX_ROW_BYTES = 2**28
"""The longest line, CSV record or JSON array element: about 40 million tokens written as JSON."""

MAX_NESTING = 64
"""The deepest nesting of lists and objects. A conversation with tool calls needs about ten."""

MAX_OBJECTS = 2**20
"""The most strings, lists and objects in one record of JSON. Python needs many times their text for them."""

TOO_LONG = f"it is longer than the limit of {MAX_ROW_BYTES >> 20} MiB"
TOO_DEEP = f"it nests deeper than the limit of {MAX_NESTING} levels"
TOO_MANY = f"it has more than the limit of {MAX_OBJECTS:,} strings, lists and objects"
