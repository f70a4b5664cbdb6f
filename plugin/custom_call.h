#pragma once

namespace jax_npu {

// The XLA FFI handler by which the host program runs a region, which the call's `number` attribute picks.
void* RegionCallHandler();

}  // namespace jax_npu
