// Shows the calls of regions in `jax.profiler` traces, through PJRT's profiler extension.
#pragma once

#include <cstdint>
#include <string>

#include "pjrt_c_api.h"

namespace jax_npu {

PJRT_Extension_Base* ProfilerExtension();

// Records its own lifetime while a trace is being taken, and costs one atomic load otherwise.
class TracedSpan {
 public:
  explicit TracedSpan(const std::string& name);
  TracedSpan(const TracedSpan&) = delete;
  ~TracedSpan();

 private:
  const std::string& name_;
  int64_t start_ns_;
};

}  // namespace jax_npu
