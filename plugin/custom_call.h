#pragma once

namespace jax_npu {

// The XLA FFI handler by which the host program runs the region named by its `id` attribute.
void* RegionCallHandler();

}  // namespace jax_npu
