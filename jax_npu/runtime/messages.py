"""Reads the errors of OpenVINO, of the NPU's driver and of its compiler, which reach us only as text."""

import re

LOST = "the NPU's device was lost"
DEVICE_LOST = "ZE_RESULT_ERROR_DEVICE_LOST"

_OUT_OF_MEMORY = re.compile(r"OUT_OF_(HOST|DEVICE)_MEMORY|bad.alloc|MemoryError")
_PLACE = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")  # OpenVINO's own source lines.
_COMPLAINT = re.compile(r"error|fail|unsupported|not supported|cannot|can't|invalid|illegal|mismatch|exceed", re.I)
_LONGEST_LINE, _LONGEST_REASON = 300, 1200


def is_temporary(error: str) -> bool:
    """Whether the cause lies in the machine's state, and not in the model."""
    return bool(_OUT_OF_MEMORY.search(error)) or DEVICE_LOST in error or "ZE_RESULT_ERROR_NOT_AVAILABLE" in error


def spoils_the_context(error: str) -> bool:
    """Of a call that failed. After a job has faulted or hung, the kernel takes no more from its context."""
    return "ZE_RESULT_ERROR" in error and not _OUT_OF_MEMORY.search(error)


def reason_in(text: str) -> str:
    """One printable line. Of a long log it keeps the lines that complain, and then those nearest to either end."""
    lines = (line.strip()[:_LONGEST_LINE] for line in _PLACE.sub("", text).splitlines())
    unique = list(dict.fromkeys(filter(None, lines)))
    by_worth = sorted(range(len(unique)), key=lambda i: (not _COMPLAINT.search(unique[i]), min(i, len(unique) - 1 - i)))
    kept, length = [], 0
    for i in by_worth:
        if (length := length + len(unique[i])) > _LONGEST_REASON:
            break
        kept.append(i)
    # What a crash prints may not be text at all.
    return "".join(c if c.isascii() and c.isprintable() else "?" for c in " | ".join(unique[i] for i in sorted(kept)))
