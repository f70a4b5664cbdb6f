#include "profiler.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace jax_npu {
namespace {

struct Span {
  int64_t start_ns, end_ns;
};

struct Trace {
  std::atomic<bool> running{false};
  std::mutex mutex;
  std::map<std::string, std::vector<Span>> spans;
  int64_t start_ns = 0;
  std::string serialized;
};
Trace& trace = *new Trace();  // Never destroyed: threads may outlive static destructors.

int64_t NowNs() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(now).count();
}

// As much of the protobuf wire format as an XSpace needs.
std::string Varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}
std::string Field(int number, uint64_t value) { return Varint(number << 3) + Varint(value); }
std::string Field(int number, const std::string& bytes) {
  return Varint(number << 3 | 2) + Varint(bytes.size()) + bytes;
}

// A tensorflow.profiler.XSpace of one plane, with a line for each region.
std::string SerializeTrace() {
  std::string plane = Field(2, "/device:CUSTOM:jax-npu");
  uint64_t id = 0;
  for (const auto& [name, spans] : trace.spans) {
    const std::string id_and_name = Field(1, ++id) + Field(2, name);
    std::string line = id_and_name + Field(3, trace.start_ns);
    for (const auto& [start, end] : spans) {  // In picoseconds.
      line += Field(4, Field(1, id) + Field(2, (start - trace.start_ns) * 1000) + Field(3, (end - start) * 1000));
    }
    plane += Field(3, line) + Field(4, Field(1, id) + Field(2, id_and_name));
  }
  return trace.spans.empty() ? "" : Field(1, plane);
}

// The layouts of XLA's profiler_c_api.h, version 1, which no wheel ships. An entry returns null or an error.
struct CreateArgs {
  size_t struct_size;
  const char* options;
  size_t options_size;
  void* profiler;
};
struct CollectArgs {
  size_t struct_size;
  void* profiler;
  char* buffer;
  size_t buffer_size;
};

void* Create(CreateArgs* args) {
  args->profiler = &trace;
  return nullptr;
}

void* Start(void*) {
  std::lock_guard lock(trace.mutex);
  trace.spans.clear();
  trace.start_ns = NowNs();
  trace.running = true;
  return nullptr;
}

void* Stop(void*) {
  trace.running = false;
  return nullptr;
}

void* Collect(CollectArgs* args) noexcept {
  std::lock_guard lock(trace.mutex);
  if (args->buffer) {
    std::memmove(args->buffer, trace.serialized.data(), trace.serialized.size());
  } else {
    trace.serialized = SerializeTrace();
    trace.spans.clear();
    args->buffer = trace.serialized.data();
  }
  args->buffer_size = trace.serialized.size();
  return nullptr;
}

void* DoNothing(void*) { return nullptr; }

struct ProfilerApi {
  size_t struct_size = sizeof(ProfilerApi);
  void* reserved = nullptr;
  void* (*error_entries[3])(void*) = {DoNothing, DoNothing, DoNothing};
  void* (*create)(CreateArgs*) = Create;
  void* (*destroy)(void*) = DoNothing;
  void* (*start)(void*) = Start;
  void* (*stop)(void*) = Stop;
  void* (*collect)(CollectArgs*) = Collect;
  void* streaming_entries[3] = {};
};

struct Extension {
  PJRT_Extension_Base base;
  const ProfilerApi* api;
  int64_t context_id;
};

}  // namespace

PJRT_Extension_Base* ProfilerExtension() {
  static const ProfilerApi api;
  static Extension extension{{sizeof(Extension), PJRT_Extension_Type_Profiler, nullptr}, &api, 0};
  return &extension.base;
}

TracedSpan::TracedSpan(const std::string& name) : name_(name), start_ns_(trace.running ? NowNs() : 0) {}

TracedSpan::~TracedSpan() {
  if (start_ns_ == 0) return;
  std::lock_guard lock(trace.mutex);
  if (trace.running && start_ns_ >= trace.start_ns) trace.spans[name_].push_back({start_ns_, NowNs()});
}

}  // namespace jax_npu
