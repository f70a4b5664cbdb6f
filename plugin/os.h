// The operating system's differences.
#pragma once

#include <string>

namespace jax_npu {

// The library stays loaded for good. Both throw if what they look for is missing. Paths are UTF-8.
void* OpenLibrary(const std::string& path);
void* FindSymbol(void* library, const char* name);

// Gives freed heap memory back to the system, where the allocator would keep it.
void TrimHeap();

// The process will end with its usual status, but without running static destructors.
void SkipDestructorsAtExit();

}  // namespace jax_npu
