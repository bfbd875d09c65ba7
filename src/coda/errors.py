"""The one exception that is shown without a traceback."""


class UserError(Exception):
    """A fault the user can mend. The message names the cause and the next step."""
