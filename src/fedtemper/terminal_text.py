"""Text from users' files, made safe to display."""

import re

# C0 and C1 controls except tab and line feed, and the controls that reorder bidirectional text.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    r"""Return `text` with each control character as a visible escape, such as `\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
