#include "event.h"

#include "api.h"

namespace jax_npu {

PJRT_Event* ReadyEvent() {
  static PJRT_Event ready;
  return &ready;
}

void AddEventEntries(PJRT_Api& api) {
  api.PJRT_Event_Destroy = ENTRY();
  api.PJRT_Event_IsReady = ENTRY(args.is_ready = true);
  api.PJRT_Event_Error = ENTRY();
  api.PJRT_Event_Await = ENTRY();
  api.PJRT_Event_OnReady = ENTRY(args.callback(nullptr, args.user_arg));
}

}  // namespace jax_npu
