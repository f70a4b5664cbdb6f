// OpenVINO devices, and the regions that run on them.
#include <nanobind/ndarray.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../chain.h"
#include "../custom_call.h"
#include "../staging.h"
#include "bindings.h"

namespace jax_npu {
namespace {

std::vector<uintptr_t> Addresses(const std::vector<void*>& pointers) {
  std::vector<uintptr_t> addresses;
  for (void* pointer : pointers) addresses.push_back(reinterpret_cast<uintptr_t>(pointer));
  return addresses;
}

constexpr float kHalfMax = 65504.0f;
constexpr float kHalfTiny = 0x1p-17f;

template <typename Field>
Field Get(nb::handle object, const char* name) {
  return nb::cast<Field>(object.attr(name));
}

Shape ShapeOf(nb::handle port) {
  return {TypeNamed(Get<std::string>(port, "dtype")), Get<std::vector<int64_t>>(port, "shape")};
}

std::vector<Shape> ShapesOf(nb::handle ports) {
  std::vector<Shape> shapes;
  for (nb::handle port : ports) shapes.push_back(ShapeOf(port));
  return shapes;
}

// `signature` is a runtime.bundle.Interface.
std::shared_ptr<Region> CreateRegion(const openvino::CompiledModel& model, nb::handle signature, bool is_half,
                                     float limit, bool verify, nb::callable arrange, nb::callable checker) {
  // A tiny tensor may not matter. A comparison would tell, and without one it has to count as unsafe.
  const float floor = !verify && limit <= kHalfMax ? kHalfTiny : 0;
  const auto scaled = [&](const char* name) {  // A device that computes in f32 needs no loss scale.
    const auto flags = Get<std::vector<bool>>(signature, name);
    return is_half ? flags : std::vector<bool>(flags.size());
  };
  Launcher::Ports ports{{},
                        {},
                        ShapesOf(signature.attr("results")),
                        scaled("seeds"),
                        scaled("gradients"),
                        Get<std::vector<float>>(signature, "units"),
                        model.chain != nullptr,
                        is_half ? PJRT_Buffer_Type_F16 : PJRT_Buffer_Type_F32,
                        floor,
                        limit};
  for (nb::handle port : signature.attr("inputs")) {
    Input& input = ports.inputs.emplace_back(Input{ShapeOf(port),
                                                   Get<int>(port, "argument"),
                                                   Get<bool>(port, "is_invariant"),
                                                   Get<int>(port, "state"),
                                                   Get<int>(port, "result"),
                                                   {},
                                                   Get<std::vector<size_t>>(port, "order"),
                                                   Get<int>(port, "restart")});
    for (const auto& [axis, rows, count] : Get<std::vector<std::array<size_t, 3>>>(port, "writes"))
      input.writes.push_back({axis, rows, count});
  }
  for (nb::handle port : signature.attr("weights")) {
    const Shape shape = ShapeOf(port);
    const auto reported = model.InputType(ports.inputs.size() + ports.weights.size());
    // Floats would overrun a copy of integers. If a driver reports such a port for them, the launch refuses it.
    const auto type = !IsReal(shape.type) ? shape.type : IsReal(reported) ? reported : ports.real;
    ports.weights.push_back({shape, Get<std::vector<size_t>>(port, "arguments"), Get<std::string>(port, "name"), type});
  }

  const auto arranged = [arrange = Share(arrange)](size_t weight, const Arrays& arrays) {
    return WithGil([&] {
      const std::vector<ArrayHandle> handles(arrays.begin(), arrays.end());
      const auto [address, owner] =
          nb::cast<std::pair<uintptr_t, nb::object>>(nb::handle(arrange.get())(weight, handles));
      return Bytes(Share(owner), reinterpret_cast<std::byte*>(address));
    });
  };
  const auto ask = [checker = Share(checker)](Region& region, const Call& call, const Buffers& buffers,
                                              const Region::Attempt& attempt) {
    return WithGil([&] {
      const std::vector<ArrayHandle> arguments(call.arguments.begin(), call.arguments.end());
      return nb::cast<bool>(nb::handle(checker.get())(region.shared_from_this(), Region::Attempt(attempt), arguments,
                                                      Addresses(buffers.operands), Addresses(buffers.results)));
    });
  };
  return Region::Create(std::make_shared<Launcher>(model, std::move(ports), arranged),
                        {ShapesOf(signature.attr("conditions")), Get<std::vector<bool>>(signature, "wide_margins"),
                         Get<std::vector<size_t>>(signature, "magnified"), verify},
                        Get<uint64_t>(signature, "flops"), ask);
}

// Each of the `masks` is a runtime.bundle.Mask.
void OfferUpgrades(Region& region, nb::handle masks, std::map<size_t, uint64_t> waits, nb::callable ask) {
  std::vector<Mask> read;
  for (nb::handle mask : masks) {
    read.push_back({Get<size_t>(mask, "operand"), Get<size_t>(mask, "queries"), Get<size_t>(mask, "keys"),
                    Get<size_t>(mask, "old_rows"), Get<float>(mask, "hidden")});
  }
  region.OfferUpgrades(std::move(read), std::move(waits), [ask = Share(ask)](Region& asking, size_t rows) {
    WithGil([&] { nb::handle(ask.get())(asking.shared_from_this(), rows); });
  });
}

// Runs a model once, outside any region. Each value is the bytes of a port.
std::vector<nb::bytes> RunOnce(const openvino::CompiledModel& model, const std::vector<nb::bytes>& inputs) {
  const openvino::Request request = model.NewRequest(std::vector<openvino::Port>(inputs.size()));
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (request.inputs[i].size != inputs[i].size()) throw openvino::WrongPorts();
    std::memcpy(request.inputs[i].data.get(), inputs[i].c_str(), inputs[i].size());
  }
  {
    nb::gil_scoped_release release;
    request.Infer();
  }
  std::vector<nb::bytes> outputs;
  for (const openvino::Port& port : request.outputs) outputs.emplace_back(port.data.get(), port.size);
  return outputs;
}

// `wiring` is a compiler.ir.wiring.Wiring, and `constants` has the bytes of each constant.
openvino::CompiledModel CreateChain(const std::vector<openvino::CompiledModel>& models, nb::handle wiring,
                                    const std::vector<nb::bytes>& constants) {
  openvino::Chain chain{
      {}, Get<std::vector<int64_t>>(wiring, "sizes"), {}, Get<std::vector<size_t>>(wiring, "outputs")};
  for (nb::handle launch : wiring.attr("launches")) {
    auto& piece = chain.pieces.emplace_back(openvino::Chain::Piece{models.at(Get<size_t>(launch, "model")), {}});
    for (const auto& [value, part, parts] : Get<std::vector<std::array<size_t, 3>>>(launch, "reads"))
      piece.reads.push_back({value, part, parts});
  }
  const openvino::CompiledModel& first = models.at(0);
  for (const nb::bytes& constant : constants) {
    const openvino::Port memory = first.NewMemory({PJRT_Buffer_Type_U8, {static_cast<int64_t>(constant.size())}});
    std::memcpy(chain.constants.emplace_back(memory).data.get(), constant.c_str(), constant.size());
  }
  return {first.functions, first.core, first.has_driver, {}, {}, std::make_shared<openvino::Chain>(std::move(chain))};
}

// For each weight, a view that keeps its device copy alive, or None if it has no device copy of integers.
nb::list HeldIntegers(Region& region, const std::vector<ArrayHandle>& arguments) {
  Arrays arrays;
  for (const ArrayHandle& argument : arguments) arrays.push_back(argument.Lock());
  nb::list views;
  for (const auto& copy : region.launcher().CopiesOfWeights(arrays)) {
    if (!copy || IsReal(copy->memory.type)) {
      views.append(nb::none());
      continue;
    }
    using Owner = std::shared_ptr<DeviceCopy>;
    const nb::capsule owner(new Owner(copy), [](void* held) noexcept { delete static_cast<Owner*>(held); });
    views.append(nb::ndarray<nb::numpy, uint8_t>(copy->memory.data.get(), {copy->memory.size}, owner).cast());
  }
  return views;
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

  nb::class_<CompiledModel>(module, "CompiledModel").def("run", &RunOnce);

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
      .value("DEVICE_ERROR", Region::CheckReason::kDeviceError)
      .value("OUT_OF_MEMORY", Region::CheckReason::kOutOfMemory)
      .value("FAILED_OFTEN", Region::CheckReason::kFailedOften)
      .value("SLOW", Region::CheckReason::kSlow);

  nb::class_<Region::Attempt>(module, "Attempt")
      .def_ro("reason", &Region::Attempt::reason)
      .def_ro("error", &Region::Attempt::error)
      .def_ro("loss_scale", &Region::Attempt::loss_scale)
      .def_ro("seconds", &Region::Attempt::seconds);

  nb::class_<Region>(module, "Region")
      .def_rw("name", &Region::name)
      .def_prop_ro("accepted_calls", [](const Region& self) { return self.accepted_calls.load(); })
      .def_prop_ro("function_calls", [](const Region& self) { return self.function_calls.load(); })
      .def_prop_ro("host_seconds", [](const Region& self) { return self.pace.host_seconds(); })
      .def("note_host", [](Region& self, double seconds, bool is_binding) { self.pace.NoteHost(seconds, is_binding); })
      .def("held_integers", &HeldIntegers)
      .def("note_comparison", &Region::NoteComparison)
      .def_prop_rw("passed", &Region::passed, &Region::Restore)
      .def_prop_rw("passed_models", &Region::passed_models, &Region::RestorePassedModels)
      .def("offer_upgrades", &OfferUpgrades)
      .def("add_model", [](Region& self, const CompiledModel& model, size_t rows,
                           std::vector<size_t> takes) { self.AddModel({model, rows, std::move(takes)}); })
      .def_prop_ro("retired", [](const Region& self) { return self.retired.load(); })
      .def("retire", [](Region& self) { self.retired = true; });

  module.def("create_region", &CreateRegion, "model"_a, "interface"_a, "is_half"_a, "limit"_a, "verify"_a, "arrange"_a,
             "checker"_a);
  module.def("create_chain", &CreateChain, "models"_a, "wiring"_a, "constants"_a);
  module.def("region_call_handler", [] { return nb::capsule(RegionCallHandler()); });
  open_span = OpenSpan;
  module.def("set_tracing", [](bool on) { tracing = on; });
  module.def("inject_device_error", &InjectDeviceError);
  module.def("counters", [] {
    return std::map<std::string, uint64_t>{
        {"region_calls", counters.region_calls}, {"host_fallbacks", counters.host_fallbacks},
        {"host_checks", counters.host_checks},   {"device_flops", counters.device_flops},
        {"bytes_copied", counters.bytes_copied}, {"device_bytes", counters.device_bytes}};
  });
  module.def("times", &AllTimes);
}

}  // namespace jax_npu
