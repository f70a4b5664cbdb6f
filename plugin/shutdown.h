// Lets the interpreter exit while daemon threads are calling us.
//
// Python ends a thread that asks for the GIL during finalisation by unwinding its stack, which aborts the process if
// C++ frames are on it. So at exit we wait for calls in flight, and their threads never return.
#pragma once

#include <atomic>
#include <thread>
#include <utility>

namespace jax_npu {

class CallInFlight {
 public:
  CallInFlight();
  ~CallInFlight();
  CallInFlight(const CallInFlight&) = delete;
};

inline std::atomic<int> detached_tasks{0};

// Runs a task on a thread that exit does not wait for.
template <typename Task>
void RunDetached(Task task) {
  ++detached_tasks;
  std::thread([task = std::move(task)]() mutable {
    Task(std::move(task))();  // This destroys the task's captures before the count drops.
    --detached_tasks;
  }).detach();
}

// Waits for calls in flight and parks their threads. Call it without the GIL. The caller may go on using the plugin.
void StopOtherThreads();

// After StopOtherThreads, this returns only on the thread that called it.
void ParkUnlessExiting();

}  // namespace jax_npu
