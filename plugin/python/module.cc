#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "../api.h"
#include "../client.h"
#include "../os.h"
#include "bindings.h"

namespace jax_npu {
namespace {

void Configure(std::string version, std::string device_kind, std::array<int64_t, 3> stablehlo_version,
               nb::callable compile) {
  const auto call = [compile = Share(compile)](const std::string& code, const std::string& options) {
    return WithGil([&] {
      return WrapFunction(
          nb::handle(compile.get())(nb::bytes(code.data(), code.size()), nb::bytes(options.data(), options.size())));
    });
  };
  TheFrontend() = {std::move(version), std::move(device_kind), stablehlo_version, call};
}

}  // namespace
}  // namespace jax_npu

NB_MODULE(_plugin, module) {
  using namespace jax_npu;
  nb::set_leak_warnings(false);  // JAX keeps executables until after the interpreter has gone.
  FindMainThread();

  module.def("pjrt_api", [] { return nb::capsule(&Api(), "pjrt_c_api"); });
  module.def("configure", &Configure);
  module.def("stop_other_threads", &PrepareForExit, nb::call_guard<nb::gil_scoped_release>());
  module.def("trim_heap", &TrimHeap);
  module.def("release_queued_objects", &ReleaseQueuedObjects);
  module.def("live_objects", [] {
    return std::map<std::string, int64_t>{{"arrays", Census<Array>::alive},
                                          {"functions", Census<Function>::alive},
                                          {"regions", Census<Region>::alive},
                                          {"copies", Census<DeviceCopy>::alive}};
  });
  BindArrays(module);
  BindRegions(module);
  BindFunctions(module);
}
