"""What a check finds."""

import attrs


@attrs.frozen
class Diagnostic:
    """A caveat on an answer. Users filter by ``code``, so a released one never changes."""

    code: str
    message: str
    is_quiet: bool = False  # stored with the result, but no warning
