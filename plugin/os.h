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
// A read-only copy of the bytes, mapped from a file in `folder` that has no name and goes with the mapping.
// It is null unless the file lies whole on a disk that has room to spare.
std::shared_ptr<std::byte> CopyToFile(const std::string& folder, const std::byte* data, size_t size);
// Lets the system take back the pages of either kind of file. They can still be read afterwards.
void ReleasePages(std::byte* mapped, size_t size);

// The size of the machine's RAM.
uint64_t PhysicalBytes();

// Gives freed heap memory back to the system, where the allocator would keep it.
void TrimHeap();

// The process will end with its usual status, but without running static destructors.
void SkipDestructorsAtExit();

}  // namespace jax_npu
