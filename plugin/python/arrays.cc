// Arrays as Python and XLA:CPU see them.
#include <nanobind/ndarray.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../buffer.h"
#include "../error.h"
#include "../shutdown.h"
#include "../tokens.h"
#include "bindings.h"

namespace jax_npu {
namespace {

// A NumPy array of bytes that keeps the memory alive.
nb::object ViewOf(Array& array) {
  auto data = std::make_unique<Bytes>(array.Data());
  const std::byte* pointer = data->get();
  nb::capsule owner(data.release(), [](void* held) noexcept { delete static_cast<Bytes*>(held); });
  return nb::ndarray<nb::numpy, const uint8_t>(pointer, {array.shape.Bytes()}, owner).cast();
}

struct XlaArray : HostArray {
  XlaArray(nb::object array, SharedObject locate) : array(Share(std::move(array))), locate(std::move(locate)) {}

  Bytes Read() const override {
    return WithGilToTheEnd([&] {
      const auto [address, owner] =
          nb::cast<std::pair<uintptr_t, nb::object>>(nb::handle(locate.get())(nb::handle(array.get())));
      return Bytes(Share(owner), reinterpret_cast<std::byte*>(address));
    });
  }

  SharedObject array, locate;
};

// XLA cannot stop a program. So it runs on another thread, which Ctrl-C leaves behind, as on JAX's CPU backend.
Arrays RunInterruptibly(std::shared_ptr<Run> run, const std::shared_ptr<Call>& call) {
  std::packaged_task<Arrays()> task([run, held = call]() mutable { return (*run)(std::shared_ptr(std::move(held))); });
  std::future<Arrays> results = task.get_future();
  RunDetached(std::move(task));
  while (results.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) CheckSignals();
  return results.get();
}

}  // namespace

std::shared_ptr<Array> ArrayHandle::Lock() const {
  if (auto array = weak.lock()) return array;
  throw Error(PJRT_Error_Code_INVALID_ARGUMENT, "Buffer has been deleted or donated.");
}

Run RunOnHost(nb::object executable, std::vector<size_t> kept, std::vector<Shape> results) {
  const bool takes_token = nb::cast<size_t>(executable.attr("argument_count")) > kept.size();
  const auto run = [takes_token, run = Share(executable.attr("run")), view = Share(executable.attr("view")),
                    locate = Share(executable.attr("locate")), kept = std::move(kept), results = std::move(results),
                    tokens = std::make_shared<Tokens>()](const std::shared_ptr<Call>& call) {
    const std::shared_ptr<Array> token = takes_token ? tokens->Lend(*call) : nullptr;
    return WithGil([&] {
      nb::list operands;
      for (size_t i = 0; i < kept.size() + bool(token); ++i) {
        Array& argument = i < kept.size() ? *call->arguments[kept[i]] : *token;
        if (!argument.host) {
          auto made = std::make_shared<XlaArray>(nb::handle(view.get())(i, ViewOf(argument)), locate);
          if (!argument.host) argument.host = std::move(made);  // Another thread may have set it meanwhile.
        }
        operands.append(nb::handle(static_cast<XlaArray&>(*argument.host).array.get()));
      }
      Arrays arrays;
      arrays.reserve(results.size());
      for (nb::handle result : nb::handle(run.get())(operands)) {
        arrays.push_back(
            std::make_shared<Array>(results.at(arrays.size()), std::make_shared<XlaArray>(nb::borrow(result), locate)));
      }
      return arrays;
    });
  };
  if (!nb::cast<bool>(executable.attr("may_run_long"))) return run;
  return [run = std::make_shared<Run>(run)](const std::shared_ptr<Call>& call) {
    return IsMainThread() ? RunInterruptibly(run, call) : (*run)(call);
  };
}

void BindArrays(nb::module_& module) {
  nb::class_<Shape>(module, "Shape").def("__init__", [](Shape* self, std::string_view type, std::vector<int64_t> dims) {
    new (self) Shape{TypeNamed(type), std::move(dims)};
  });

  nb::class_<ArrayHandle>(module, "Array")
      .def_prop_ro("serial", [](const ArrayHandle& self) { return self.Lock()->serial; })
      .def_prop_ro("transferred", [](const ArrayHandle& self) { return self.Lock()->transferred; })
      .def_prop_rw(
          "tag", [](const ArrayHandle& self) { return self.Lock()->tag.load(); },
          [](const ArrayHandle& self, int tag) { self.Lock()->tag = tag; })
      .def_prop_rw(
          "first_user", [](const ArrayHandle& self) { return self.Lock()->first_user.load(); },
          [](const ArrayHandle& self, int64_t user) { self.Lock()->first_user = user; })
      .def_prop_ro("is_in_file", [](const ArrayHandle& self) { return self.Lock()->IsInFile(); })
      .def("move_to_file",
           [](const ArrayHandle& self, const nb::bytes& folder) {
             const auto array = self.Lock();
             if (array->host) return;  // XLA holds its memory.
             const std::string path(folder.c_str(), folder.size());
             nb::gil_scoped_release release;
             array->MoveToFile(path);
           })
      .def("release_pages", [](const ArrayHandle& self) { self.Lock()->ReleasePages(); })
      .def("bytes", [](const ArrayHandle& self) { return ViewOf(*self.Lock()); });

  module.def("identify", [](nb::callable ask_for_pointer) {
    const auto array = IdentifyArray([&] { ask_for_pointer(); });
    return array ? nb::cast(ArrayHandle(array)) : nb::none();
  });
}

}  // namespace jax_npu
