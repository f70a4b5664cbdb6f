// Programs whose decisions are made in Python.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"

namespace jax_npu {
namespace {

// What Python is given of a call that needs a variant. A traceback may keep it, so it is emptied when the call ends.
struct Invocation {
  std::shared_ptr<Program> program;
  Arrays arguments;
  std::shared_ptr<Variant> chosen;

  Program& LiveProgram() const {
    if (!program) throw std::runtime_error("the call has ended");
    return *program;
  }

  std::vector<Shape> ComputedResults() const {
    std::vector<Shape> shapes;
    for (size_t i = 0; i < LiveProgram().results.size(); ++i) {
      if (program->forwarded[i] < 0) shapes.push_back(program->results[i]);
    }
    return shapes;
  }

  void Add(Terms terms, const std::vector<Region*>& regions, Run run) {
    chosen = std::make_shared<Variant>(Variant{std::move(terms), {}, {}, std::move(run)});
    for (const auto& argument : arguments) chosen->tags.push_back(argument->tag);
    // This is the region's own shared_ptr. One made from its Python object would need the GIL to be dropped.
    for (Region* region : regions) chosen->regions.push_back(region->shared_from_this());
    LiveProgram().Add(chosen, arguments);
  }

  // Lets the regions of a variant with this digest serve these ranges too, and says whether there is one.
  bool Share(const std::vector<uint64_t>& bound, const std::string& digest, Ranges ranges) {
    chosen = LiveProgram().CopyOf(bound, digest, arguments);
    if (!chosen) return false;
    chosen->ranges = std::move(ranges);
    program->Add(chosen, arguments);
    return true;
  }
};

class PythonProgram : public Program {
 public:
  explicit PythonProgram(nb::object executable) : executable_(Share(executable)) {
    name = nb::cast<std::string>(executable.attr("name"));
    fingerprint = nb::cast<std::string>(executable.attr("fingerprint"));
    results = nb::cast<std::vector<Shape>>(executable.attr("results"));
    result_memories = nb::cast<std::vector<std::string>>(executable.attr("result_memories"));
    donated = nb::cast<std::vector<bool>>(executable.attr("donated"));
    written = nb::cast<std::vector<bool>>(executable.attr("written"));
    forwarded = nb::cast<std::vector<int>>(executable.attr("forwarded"));
    times = &TimesOf(name);
  }

  std::shared_ptr<Variant> Specialize(const Arrays& arguments) override {
    return WithGil([&] {
      const nb::object python_object = nb::cast(Invocation{shared_from_this(), arguments, nullptr});
      const auto empty = [](Invocation* invocation) { *invocation = {}; };
      const std::unique_ptr<Invocation, decltype(empty)> invocation(nb::cast<Invocation*>(python_object), empty);
      Method("specialize")(python_object);
      return invocation->chosen;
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
  nb::object Method(const char* method) const { return nb::handle(executable_.get()).attr(method); }

  SharedObject executable_;
};

}  // namespace

std::shared_ptr<Program> WrapExecutable(nb::object executable) {
  return std::make_shared<PythonProgram>(std::move(executable));
}

void BindPrograms(nb::module_& module) {
  nb::class_<Terms>(module, "Terms").def(nb::init<std::vector<uint64_t>, Ranges, uint64_t, std::string>());
  nb::class_<Invocation>(module, "Invocation")
      .def_prop_ro(
          "arguments",
          [](Invocation& self) { return std::vector<ArrayHandle>(self.arguments.begin(), self.arguments.end()); })
      .def("reuse_variant",
           [](Invocation& self) { return bool(self.chosen = self.LiveProgram().Find(self.arguments)); })
      .def("share_variant", &Invocation::Share)
      .def("add_host_variant",
           [](Invocation& self, Terms terms, const std::vector<Region*>& regions, nb::object executable,
              std::vector<size_t> kept) {
             self.Add(std::move(terms), regions, RunOnHost(executable, std::move(kept), self.ComputedResults()));
           })
      .def("add_direct_variant", [](Invocation& self, Terms terms, Region* region, std::vector<size_t> operands) {
        self.Add(std::move(terms), {region}, RunRegionDirectly(std::move(operands), self.ComputedResults()));
      });
}

}  // namespace jax_npu
