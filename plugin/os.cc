#include "os.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

#ifdef _WIN32

#include <windows.h>

#include <filesystem>
#include <fstream>

#include "array.h"

void* jax_npu::OpenLibrary(const std::string& path) {
  HMODULE library = LoadLibraryExW(std::filesystem::u8path(path).c_str(), nullptr, LOAD_WITH_ALTERED_SEARCH_PATH);
  if (!library) throw std::runtime_error("cannot load " + path + ": error " + std::to_string(GetLastError()));
  return library;
}

void* jax_npu::FindSymbol(void* library, const char* name) {
  if (FARPROC symbol = GetProcAddress(static_cast<HMODULE>(library), name)) return reinterpret_cast<void*>(symbol);
  throw std::runtime_error(std::string("the library has no symbol ") + name);
}

// Windows cannot delete a file while it is mapped, so the file is read.
std::shared_ptr<std::byte> jax_npu::MapFile(const std::string& path, size_t& size) {
  size = std::filesystem::file_size(std::filesystem::u8path(path));
  Bytes pages = Allocate(size, kPageBytes);
  std::ifstream file(std::filesystem::u8path(path), std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(pages.get()), size)) throw std::runtime_error("cannot read " + path);
  return pages;
}

// Windows moves memory that is not read to its page file by itself.
std::shared_ptr<std::byte> jax_npu::CopyToFile(const std::string&, const std::byte*, size_t) { return nullptr; }

void jax_npu::ReleasePages(std::byte*, size_t) {}

uint64_t jax_npu::PhysicalBytes() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof(status);
  GlobalMemoryStatusEx(&status);
  return status.ullTotalPhys;
}

void jax_npu::TrimHeap() {}

void jax_npu::SkipDestructorsAtExit() {}  // Windows ends other threads before it runs destructors.

#else

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

void* jax_npu::OpenLibrary(const std::string& path) {
  if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  throw std::runtime_error(dlerror());
}

void* jax_npu::FindSymbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return symbol;
  throw std::runtime_error(dlerror());
}

std::shared_ptr<std::byte> jax_npu::MapFile(const std::string& path, size_t& size) {
  size = std::filesystem::file_size(path);
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  void* pages = file ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0) : MAP_FAILED;
  if (pages == MAP_FAILED) throw std::runtime_error("cannot map " + path);
  return {static_cast<std::byte*>(pages), [size](std::byte* mapped) { munmap(mapped, size); }};
}

std::shared_ptr<std::byte> jax_npu::CopyToFile(const std::string& folder, const std::byte* data, size_t size) {
  constexpr uint64_t kSpareBytes = uint64_t{8} << 30;
  const int descriptor = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor < 0) return nullptr;
  const std::unique_ptr<const int, void (*)(const int*)> closer(&descriptor, [](const int* open) { close(*open); });
  struct statfs disk = {};
  if (fstatfs(descriptor, &disk) != 0 || disk.f_type == TMPFS_MAGIC) return nullptr;
  if (disk.f_bavail * disk.f_bsize < size + kSpareBytes) return nullptr;
  // A full or failing disk gives an error here. A write through the mapping would give SIGBUS, or lose the bytes later.
  for (size_t done = 0; done < size;) {
    const auto written = write(descriptor, data + done, size - done);
    if (written <= 0) return nullptr;
    done += written;
  }
  void* pages = fdatasync(descriptor) == 0 ? mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0) : MAP_FAILED;
  if (pages == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(pages), [size](std::byte* mapped) { munmap(mapped, size); }};
}

void jax_npu::ReleasePages(std::byte* mapped, size_t size) { madvise(mapped, size, MADV_DONTNEED); }

uint64_t jax_npu::PhysicalBytes() { return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

void jax_npu::TrimHeap() { malloc_trim(0); }

void jax_npu::SkipDestructorsAtExit() {
  const auto leave = [](int status, void*) {
    std::fflush(nullptr);
    std::_Exit(status);
  };
  on_exit(leave, nullptr);  // The last handler to be registered runs first.
}

#endif
