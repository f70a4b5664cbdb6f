// Functions whose decisions are made in Python.
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../custom_call.h"
#include "bindings.h"

namespace jax_npu {
namespace {

// The place of one variant in its function. Python fills it for the call that needs the variant. A compile in the
// background fills it a second time, after that call has ended, so a slot keeps neither function nor arguments alive.
class Slot {
 public:
  Slot(const std::shared_ptr<Function>& function, const Arrays& of_the_call)
      : arguments(of_the_call.begin(), of_the_call.end()), function_(function) {
    for (const auto& argument : of_the_call) tags_.push_back(argument->tag);
    for (size_t i = 0; i < function->results.size(); ++i) {
      if (function->forwarded[i] < 0) computed.push_back(function->results[i]);
    }
  }

  // False once the function or one of the variant's constants is gone.
  bool IsWanted() const {
    const auto function = function_.lock();
    return function && (!variant || function->Has(variant));
  }

  void Fill(Terms terms, std::vector<std::shared_ptr<Region>> regions, Run run) {
    const auto function = function_.lock();
    if (!function) return;
    const std::shared_ptr<Variant> made(new Variant{std::move(terms), tags_, std::move(regions), std::move(run)});
    if (variant) {
      function->Replace(variant, made);
    } else {
      for (size_t i = 0; i < made->bound.size(); ++i) {
        if (made->bound[i]) arguments[i].Lock()->BindInto(function);
      }
      function->Add(made);
    }
    variant = made;
  }

  // Takes a variant that serves the arguments already, and says whether there is one.
  bool Reuse() {
    Arrays locked;
    for (const ArrayHandle& argument : arguments) locked.push_back(argument.Lock());
    const auto function = function_.lock();
    return function && (variant = function->Find(locked));
  }

  // Fills the slot with the regions of a variant that has the same digest, and says whether there is one.
  bool Share(Terms terms) {
    const auto function = function_.lock();
    const auto alike = function ? function->FindAlike(terms, tags_) : nullptr;
    if (alike) Fill(std::move(terms), alike->regions, alike->run);
    return bool(alike);
  }

  void Clear() const {
    if (const auto function = function_.lock()) function->Replace(variant, nullptr);
  }

  const std::vector<ArrayHandle> arguments;
  std::vector<Shape> computed;  // The results that are not just arguments.
  std::shared_ptr<Variant> variant;

 private:
  const std::weak_ptr<Function> function_;
  std::vector<int> tags_;
};

// The regions' own shared_ptrs. One made from a Python object would need the GIL to be dropped.
std::vector<std::shared_ptr<Region>> Owned(const std::vector<Region*>& regions) {
  std::vector<std::shared_ptr<Region>> owned;
  for (Region* region : regions) owned.push_back(region->shared_from_this());
  return owned;
}

// Counts the calls of a variant for profiles, which may outlast it.
struct Tally {
  // `flops` are those that the host spends in each call, unless its program counts them itself.
  explicit Tally(uint64_t flops) : host_flops(flops) {}

  const uint64_t host_flops;
  const std::shared_ptr<std::atomic<uint64_t>> calls = std::make_shared<std::atomic<uint64_t>>(0);
};

// `record` is a profiler.variants.Record, which then lives as long as the variant does.
Run Recorded(Run run, nb::object record) {
  return [run = std::move(run), tally = nb::cast<Tally>(record.attr("tally")),
          record = Share(record)](const std::shared_ptr<Call>& call) {
    ++*tally.calls;
    call->times.host_flops += tally.host_flops;
    return run(call);
  };
}

class PythonFunction : public Function {
 public:
  explicit PythonFunction(nb::object function) : function_(Share(function)) {
    name = nb::cast<std::string>(function.attr("name"));
    fingerprint = nb::cast<std::string>(function.attr("fingerprint"));
    results = nb::cast<std::vector<Shape>>(function.attr("results"));
    result_memories = nb::cast<std::vector<std::string>>(function.attr("result_memories"));
    donated = nb::cast<std::vector<bool>>(function.attr("donated"));
    written = nb::cast<std::vector<bool>>(function.attr("written"));
    forwarded = nb::cast<std::vector<int>>(function.attr("forwarded"));
    times = &TimesOf(name);
  }

  std::shared_ptr<Variant> Specialize(const Arrays& arguments) override {
    return WithGil([&] {
      const nb::object slot = nb::cast(Slot(shared_from_this(), arguments));
      Method("specialize")(slot);
      return nb::cast<Slot&>(slot).variant;
    });
  }

  std::pair<std::string, std::string> Optimized() override {
    return WithGil([&] {
      const auto [code, format] = nb::cast<std::pair<nb::bytes, std::string>>(Method("optimized")());
      return std::pair(std::string(code.c_str(), code.size()), format);
    });
  }

  std::map<std::string, float> Costs() override {
    return WithGil([&] { return nb::cast<std::map<std::string, float>>(Method("costs")()); });
  }

  std::map<std::string, int64_t> MemoryUse() override {
    return WithGil([&] { return nb::cast<std::map<std::string, int64_t>>(Method("memory_use")()); });
  }

 private:
  nb::object Method(const char* method) const { return nb::handle(function_.get()).attr(method); }

  SharedObject function_;
};

}  // namespace

std::shared_ptr<Function> WrapFunction(nb::object function) {
  return std::make_shared<PythonFunction>(std::move(function));
}

void BindFunctions(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Terms>(module, "Terms")
      .def(nb::init<std::vector<uint64_t>, Ranges, uint64_t, std::string, bool>(), "bound"_a, "ranges"_a = Ranges(),
           "lifetime"_a = 0, "digest"_a = "", "is_stopgap"_a = false);
  nb::class_<Tally>(module, "Tally").def(nb::init<uint64_t>()).def_prop_ro("calls", [](const Tally& self) {
    return self.calls->load();
  });
  module.def("host_flops_handler", [] { return nb::capsule(HostFlopsHandler()); });
  nb::class_<Slot>(module, "Slot")
      .def_prop_ro("arguments", [](const Slot& self) { return self.arguments; })
      .def_prop_ro("is_wanted", &Slot::IsWanted)
      .def_prop_ro("calls", [](const Slot& self) { return self.variant ? self.variant->calls.load() : 0; })
      .def("reuse", &Slot::Reuse)
      .def("share", &Slot::Share)
      .def("clear", &Slot::Clear)
      .def("fill_with_host_program",
           [](Slot& self, Terms terms, const std::vector<Region*>& regions, nb::object executable,
              std::vector<size_t> kept, nb::object record) {
             self.Fill(std::move(terms), Owned(regions),
                       Recorded(RunOnHost(executable, std::move(kept), self.computed), record));
           })
      .def("fill_with_region",
           [](Slot& self, Terms terms, Region* region, std::vector<size_t> operands, nb::object record) {
             self.Fill(std::move(terms), Owned({region}),
                       Recorded(RunRegionDirectly(std::move(operands), self.computed), record));
           });
}

}  // namespace jax_npu
