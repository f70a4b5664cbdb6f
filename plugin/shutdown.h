// Lets the interpreter exit while daemon threads are calling us.
//
// Python ends a thread that asks for the GIL during finalisation by unwinding its stack, which aborts the process if
// C++ frames are on it. So at exit we wait for calls in flight, and their threads never return.
#pragma once

namespace jax_npu {

class CallInFlight {
 public:
  CallInFlight();
  ~CallInFlight();
  CallInFlight(const CallInFlight&) = delete;
};

// Call without the GIL. The calling thread may go on using the plugin.
void StopOtherThreads();

}  // namespace jax_npu
