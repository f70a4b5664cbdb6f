"""Reads the errors of OpenVINO, of the NPU's driver and of its compiler, which reach us only as text."""

import re

LOST_MESSAGE = "the NPU's device was lost"
DEVICE_LOST_CODE = "ZE_RESULT_ERROR_DEVICE_LOST"
JOB_LIMIT_SECONDS = 2.0  # The default of `intel_vpu.tdr_timeout_ms`, in Linux's drivers/accel/ivpu.

_SHORTAGE = re.compile(r"OUT_OF_(HOST|DEVICE)_MEMORY|ERROR_NOT_AVAILABLE|zeCommandQueueCreate|bad.alloc|MemoryError")
_FAILED_JOB = re.compile(r"zeCommandQueueExecuteCommandLists|HostSynchronize")
_PLACE = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")  # OpenVINO's own source lines.
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_COMPLAINT = re.compile(r"error|fail|unsupported|not supported|cannot|can't|invalid|illegal|mismatch|exceed", re.I)
_LONGEST_LINE, _LONGEST_REASON = 300, 1200


def is_temporary(error: str) -> bool:
    """Whether the cause lies in the machine's state, and not in the model."""
    return bool(_SHORTAGE.search(error)) or DEVICE_LOST_CODE in error


def spoils_the_context(error: str) -> bool:
    """Whether the NPU must be opened again. After a job has failed, the kernel takes no more from its context."""
    return DEVICE_LOST_CODE in error or bool(_FAILED_JOB.search(error) and not _SHORTAGE.search(error))


def ran_out_of_time(error: str, seconds: float) -> bool:
    """Whether the kernel ended a job for its length. Only its time can tell: any aborted job gives DEVICE_LOST."""
    return seconds >= JOB_LIMIT_SECONDS and spoils_the_context(error)


def reason_in(text: str) -> str:
    """Shortens a log to one printable line. It keeps the lines that complain, then those nearest to either end."""
    lines = (line.strip()[:_LONGEST_LINE] for line in _PLACE.sub("", _COLOUR.sub("", text)).splitlines())
    unique = list({re.sub(r"\d+", "", line): line for line in lines if line}.values())  # Numbers are ignored.
    by_worth = sorted(range(len(unique)), key=lambda i: (not _COMPLAINT.search(unique[i]), min(i, len(unique) - 1 - i)))
    kept, length = [], 0
    for i in by_worth:
        if (length := length + len(unique[i])) > _LONGEST_REASON:
            break
        kept.append(i)
    # What a crash prints may not be text at all.
    return "".join(c if c.isascii() and c.isprintable() else "?" for c in " | ".join(unique[i] for i in sorted(kept)))
