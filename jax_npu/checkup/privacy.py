"""Takes personal data out of text that is meant for a bug report."""

import getpass
import os
import platform
import re
from contextlib import suppress

# The folders of any absolute path, which may have spaces in their names, unless they are the system's.
_FOLDERS = re.compile(
    r"(?<![\w/\\.:])(?!/(?:dev|sys|lib|lib64|usr/lib|usr/lib64)/|[A-Z]:\\Windows\\)"
    r"(?:[A-Z]:|~)?[/\\]+(?:[^/\\\n:`]+[/\\]+)+",
    re.IGNORECASE,
)


def anonymous(text: str) -> str:
    if len(home := os.path.expanduser("~")) > 1:
        text = re.sub(re.escape(home) + r"(?![^\s/\\'\")])", "~", text, flags=re.IGNORECASE)
    text = _FOLDERS.sub(".../", text)
    names = {platform.node(), platform.node().partition(".")[0], os.path.basename(home)}
    with suppress(KeyError, OSError, ImportError):  # A user may have no name.
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text
