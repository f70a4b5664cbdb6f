"""A stand-in for the NPU's driver: a `libze_loader.so.1` that computes on OpenVINO's CPU device, in f32.

`make stand-in` builds it. Put its folder on LD_LIBRARY_PATH, and OpenVINO's NPU plugin takes it for an NPU.
It reads these environment variables, the first three when it starts and the others on every use:

STAND_IN_PLATFORM      3720, 4000 (the default), 5010, 5020 or 6010
STAND_IN_TILES         how many tiles the chip has, by default as many as its platform can have
STAND_IN_EXTENSIONS    0 turns off the optional ones: queue options, mutable command lists and importing memory
STAND_IN_QUEUES        how many command queues may exist, by default 127
STAND_IN_BLOB_VERSION  one character; a blob that was compiled under another is refused
STAND_IN_REPORT        if set, the launches are printed at exit
STAND_IN_FAULT         "no compiler", "refusal", "compiler hangs", "compiler out of memory", "out of memory", "lost",
                       "job hangs" or "narrow ports"
STAND_IN_WRONG_OP      a type of OpenVINO's ops, such as "Tanh": in a model loaded now, each gives y + |y| for y.
                       "Multiply after Tanh" is a wrong fusion: it needs an operand of that type with no other reader
STAND_IN_WRONG_FROM    only as much of |y| as is beyond this is added, by default 0
STAND_IN_COMPILE_MS    each compile of a model with a matmul takes this much longer
STAND_IN_LAUNCH_MS     each launch takes this much longer. From 2000, it is ended after 2 s, as the kernel would end it
STAND_IN_WAKE_MS       a launch after 10 ms without one takes this much longer
"""

import ctypes

LIBRARY = "libze_loader.so.1"


def is_in_use():
    try:
        return hasattr(ctypes.CDLL(LIBRARY), "stand_in_count")
    except OSError:
        return False


def count(name):
    """Alive now: "allocations", "bytes", "graphs" and "queues".

    So far: "contexts", "imports", "launches", "loads" and "timeouts".
    """
    function = ctypes.CDLL(LIBRARY).stand_in_count
    function.restype = ctypes.c_long
    return function(name.encode())
