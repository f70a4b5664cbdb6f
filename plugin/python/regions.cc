// OpenVINO devices, and the regions that run on them.
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../custom_call.h"
#include "bindings.h"

namespace jax_npu {
namespace {

std::vector<uintptr_t> Addresses(const std::vector<void*>& pointers) {
  std::vector<uintptr_t> addresses;
  for (void* pointer : pointers) addresses.push_back(reinterpret_cast<uintptr_t>(pointer));
  return addresses;
}

std::shared_ptr<Region> CreateRegion(const openvino::CompiledModel& model, std::vector<Shape> inputs,
                                     std::vector<Shape> conditions, std::vector<Shape> results,
                                     std::vector<bool> wide_margins, uint64_t flops, float limit, bool verify,
                                     nb::callable checker) {
  const auto ask = [checker = Share(checker)](Region& region, const Region::Call& call, Region::CheckReason reason,
                                              const std::string& error) {
    return WithGil([&] {
      return nb::cast<bool>(nb::handle(checker.get())(region.shared_from_this(), reason, error,
                                                      Addresses(call.operands), Addresses(call.results)));
    });
  };
  return Region::Create(
      model,
      {std::move(inputs), std::move(conditions), std::move(results), std::move(wide_margins), flops, limit, verify},
      ask);
}

std::shared_ptr<void> OpenSpan(const std::string& name) {
  const SharedObject span =
      WithGil([&] { return Share(nb::module_::import_("jax.profiler").attr("TraceAnnotation")(name)); });
  return {span.get(), [span](void*) {
            WithGil([&] { nb::handle(span.get()).attr("__exit__")(nb::none(), nb::none(), nb::none()); });
          }};
}

}  // namespace

void BindRegions(nb::module_& module) {
  using namespace nb::literals;
  using openvino::CompiledModel;
  using openvino::Device;

  nb::class_<CompiledModel>(module, "CompiledModel");

  // The slow methods work on a copy of the device, since another thread may close it while they lack the GIL.
  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, std::string>())
      .def("get", &Device::Get)
      .def("set", &Device::Set)
      .def("close", [](Device& self) { Region::UnloadAll(self.Close()); })
      .def_prop_ro("is_closed", &Device::IsClosed)
      .def("compile",
           [](const Device self, const nb::bytes& files) {
             const std::string_view content(files.c_str(), files.size());
             nb::gil_scoped_release release;
             return self.Compile(content);
           })
      .def("load", [](const Device self, const std::string& path) {
        nb::gil_scoped_release release;
        return self.Import(path);
      });

  nb::enum_<Region::CheckReason>(module, "CheckReason")
      .value("UNCHECKED", Region::CheckReason::kUnchecked)
      .value("UNSAFE_INPUT", Region::CheckReason::kUnsafeInput)
      .value("UNSAFE_RESULT", Region::CheckReason::kUnsafeResult)
      .value("BROKEN_CONDITION", Region::CheckReason::kBrokenCondition)
      .value("DEVICE_ERROR", Region::CheckReason::kDeviceError);

  nb::class_<Region>(module, "Region")
      .def_ro("id", &Region::id)
      .def_rw("name", &Region::name)
      .def_prop_ro("accepted_calls", [](const Region& self) { return self.accepted_calls.load(); })
      .def_prop_ro("function_calls", [](const Region& self) { return self.function_calls.load(); })
      .def_prop_ro("retired", [](const Region& self) { return self.retired.load(); })
      .def("retire", [](Region& self) { self.retired = true; });

  module.def("create_region", &CreateRegion, "model"_a, "inputs"_a, "conditions"_a, "results"_a, "wide_margins"_a,
             "flops"_a, "limit"_a, "verify"_a, "checker"_a);
  module.def("region_call_handler", [] { return nb::capsule(RegionCallHandler()); });
  open_span = OpenSpan;
  module.def("set_tracing", [](bool on) { tracing = on; });
  module.def("inject_device_error", &InjectDeviceError);
  module.def("counters", [] {
    return std::map<std::string, uint64_t>{{"region_calls", counters.region_calls},
                                           {"host_fallbacks", counters.host_fallbacks},
                                           {"host_checks", counters.host_checks},
                                           {"device_flops", counters.device_flops}};
  });
}

}  // namespace jax_npu
