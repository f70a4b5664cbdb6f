#include "shutdown.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "os.h"

namespace jax_npu {
namespace {

// The wait at exit is bounded, because a program may loop for ever.
constexpr auto kLongestWait = std::chrono::seconds(30);

std::atomic<int> in_flight{0};
std::atomic<bool> stopping{false};
thread_local bool is_exiting_thread = false;
thread_local int depth = 0;  // Calls nest, since a callback may call another program.

[[noreturn]] void Park() {
  --in_flight;
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace

CallInFlight::CallInFlight() {
  if (depth++ > 0) return;
  ++in_flight;
  if (stopping && !is_exiting_thread) Park();
}

CallInFlight::~CallInFlight() {
  if (--depth > 0) return;
  if (stopping && !is_exiting_thread) Park();
  --in_flight;
}

void ParkUnlessExiting() {
  while (stopping && !is_exiting_thread) std::this_thread::sleep_for(std::chrono::hours(1));
}

void StopOtherThreads() {
  is_exiting_thread = true;
  stopping = true;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (in_flight > 0 && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  // Static destructors would destroy XLA and OpenVINO while these threads still use them.
  if (in_flight > 0 || detached_tasks > 0) SkipDestructorsAtExit();
}

}  // namespace jax_npu
