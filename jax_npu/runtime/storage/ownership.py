"""Tells whether another user could have written a file or a folder."""

import ctypes
import os
import stat
import sys
from pathlib import Path

if sys.platform == "win32":
    _OWN_TOKEN = ctypes.c_void_p(-4)  # GetCurrentProcessToken()
    _TOKEN_USER, _TOKEN_OWNER = 1, 4  # The user, and who owns its new files: the administrators, if it is elevated.
    _SYSTEM, _ADMINISTRATORS = 22, 26  # Of WELL_KNOWN_SID_TYPE.
    _FILE_OBJECT = _OWNER_INFORMATION = 1
    _security, _kernel = ctypes.WinDLL("advapi32"), ctypes.WinDLL("kernel32")

    def is_trusted(path: Path, status: os.stat_result, or_administrators: bool = False) -> bool:
        """Whether it is this user's, and no link or junction. The access list is left to the owner."""
        owner, descriptor = ctypes.c_void_p(), ctypes.c_void_p()
        outputs = ctypes.byref(owner), None, None, None, ctypes.byref(descriptor)
        if status.st_reparse_tag in (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT):
            return False
        if _security.GetNamedSecurityInfoW(str(path), _FILE_OBJECT, _OWNER_INFORMATION, *outputs):
            return False
        accepted = (_SYSTEM, _ADMINISTRATORS) if or_administrators else ()
        trusted = bool(owner) and (_is_us(owner) or any(_security.IsWellKnownSid(owner, kind) for kind in accepted))
        _kernel.LocalFree(descriptor)
        return trusted

    def _is_us(owner: ctypes.c_void_p) -> bool:
        answer, length = (ctypes.c_void_p * 32)(), ctypes.c_ulong()  # An answer starts with the address of a SID.
        return any(
            _security.GetTokenInformation(_OWN_TOKEN, kind, answer, ctypes.sizeof(answer), ctypes.byref(length))
            and _security.EqualSid(owner, ctypes.c_void_p(answer[0]))
            for kind in (_TOKEN_USER, _TOKEN_OWNER)
        )

else:

    def is_trusted(path: Path, status: os.stat_result, or_administrators: bool = False) -> bool:
        """Whether it is this user's, and neither its group nor others may write it."""
        is_ours = status.st_uid == os.geteuid() or (or_administrators and status.st_uid == 0)
        return is_ours and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
