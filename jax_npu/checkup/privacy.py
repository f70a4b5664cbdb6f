"""Takes personal data out of text that is meant for a bug report."""

import getpass
import os
import platform
import re
from contextlib import suppress

# A folder's name may have spaces, so a path ends only at a sign of prose: a file's suffix, a clause, or another path.
_PROSE = r"\.(?:bin|blob|dll|exe|jaxnpu|json|py|so[.\d]*|txt|xml)\W*\s|[,;] (?-i:[a-z])|\s['\"(]?[/\\]"
# This matches the folders of an absolute path, unless they are system folders.
_FOLDERS = re.compile(
    r"(?<![\w/\\.:])(?!/(?:dev|sys|lib|lib64|usr/lib|usr/lib64)/|[A-Z]:\\Windows\\)"
    rf"(?:[A-Z]:|~)?[/\\]+(?:(?:(?!{_PROSE})[^/\\\n:`])+[/\\]+)+",
    re.IGNORECASE,
)
# A user or host name that is one of these words is kept: it identifies nobody, and the report needs the word.
_OUR_WORDS = re.compile(
    "accel|compiler|cpu|dev|device|driver|emulator|host|intel|jax|lib|linux|npu|openvino|python|test|user|usr|vpu|zero",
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
        if not _OUR_WORDS.fullmatch(name):
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text
