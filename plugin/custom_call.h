#pragma once

namespace jax_npu {

// The XLA FFI handler by which the host program runs a region, which the call's `number` attribute picks.
void* RegionCallHandler();
// The handler by which the host program tells, once in a call, the FLOPs of the dots that it has run itself.
void* HostFlopsHandler();

}  // namespace jax_npu
