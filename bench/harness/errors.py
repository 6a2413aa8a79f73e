"""The exceptions that stop a command or a single case."""


class UserError(Exception):
    """An invalid argument or input file. The command prints it without a traceback."""


class CaseSkipped(Exception):
    """The case cannot run on this machine. The message becomes the row's "skipped" field."""


class CaseFailed(Exception):
    """elukit computed an incorrect result. The message becomes the row's "failed" field."""


def format_error(error: Exception) -> str:
    """Return the exception's type and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:200]
