// The functions that differ between Linux and Windows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace jax_npu {

// Load a library for good, and find a symbol in it. Both throw if what they look for is missing. Paths are UTF-8.
void* OpenLibrary(const std::string& path);
void* FindSymbol(void* library, const char* name);

// A file's bytes, which outlast the file. Where the system allows, they take memory only while they are read.
std::shared_ptr<std::byte> MapFile(const std::string& path, size_t& size);
// Lets the system take back the pages of such a file. They can still be read afterwards.
void ReleasePages(std::byte* mapped, size_t size);

// The size of the machine's RAM.
uint64_t PhysicalBytes();

// Gives freed heap memory back to the system, where the allocator would keep it.
void TrimHeap();

// The process will end with its usual status, but without running static destructors.
void SkipDestructorsAtExit();

}  // namespace jax_npu
