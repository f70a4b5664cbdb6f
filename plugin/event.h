#pragma once

#include "pjrt_c_api.h"

// Every call finishes its work, or fails, before it returns. So an event is always ready and holds nothing.
struct PJRT_Event {};

namespace jax_npu {

PJRT_Event* ReadyEvent();

}  // namespace jax_npu
