#include "os.h"

#include <stdexcept>

#ifdef _WIN32

#include <windows.h>

#include <filesystem>

void* jax_npu::OpenLibrary(const std::string& path) {
  HMODULE library = LoadLibraryExW(std::filesystem::u8path(path).c_str(), nullptr, LOAD_WITH_ALTERED_SEARCH_PATH);
  if (!library) throw std::runtime_error("cannot load " + path + ": error " + std::to_string(GetLastError()));
  return library;
}

void* jax_npu::FindSymbol(void* library, const char* name) {
  if (FARPROC symbol = GetProcAddress(static_cast<HMODULE>(library), name)) return reinterpret_cast<void*>(symbol);
  throw std::runtime_error(std::string("the library has no symbol ") + name);
}

void jax_npu::TrimHeap() {}

void jax_npu::SkipDestructorsAtExit() {}  // Windows ends other threads before it runs them.

#else

#include <dlfcn.h>
#include <malloc.h>

#include <cstdio>
#include <cstdlib>

void* jax_npu::OpenLibrary(const std::string& path) {
  if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  throw std::runtime_error(dlerror());
}

void* jax_npu::FindSymbol(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return symbol;
  throw std::runtime_error(dlerror());
}

void jax_npu::TrimHeap() { malloc_trim(0); }

void jax_npu::SkipDestructorsAtExit() {
  const auto leave = [](int status, void*) {
    std::fflush(nullptr);
    std::_Exit(status);
  };
  on_exit(leave, nullptr);  // The last to be registered runs first.
}

#endif
