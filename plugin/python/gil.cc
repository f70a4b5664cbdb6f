#include "gil.h"

#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "../error.h"
#include "../shutdown.h"

namespace jax_npu {
namespace {

struct Queue {
  std::mutex mutex;
  std::vector<PyObject*> objects;
  bool scheduled = false;
};
Queue& queue = *new Queue();  // Never destroyed: buffers may outlive static destructors.

int ReleaseAsScheduled(void*) {
  {
    std::lock_guard lock(queue.mutex);
    queue.scheduled = false;
  }
  ReleaseQueuedObjects();
  return 0;
}

void QueueRelease(PyObject* object) {
  std::lock_guard lock(queue.mutex);
  queue.objects.push_back(object);
  if (!queue.scheduled && Py_IsInitialized()) queue.scheduled = Py_AddPendingCall(ReleaseAsScheduled, nullptr) == 0;
}

int RaiseAsScheduled(void* error) {
  std::unique_ptr<nb::python_error>(static_cast<nb::python_error*>(error))->restore();
  return -1;
}

[[noreturn]] void Interrupt(nb::python_error error) {
  RaiseLater(std::move(error));
  throw Interrupted();
}

unsigned long main_thread = 0;

}  // namespace

UnwindingBarrier::~UnwindingBarrier() {
  if (!Py_IsInitialized()) ParkUnlessExiting();
}

void PrepareForExit() {
  StopOtherThreads();
  // Between our calls a thread may be in jaxlib's frames, where being unwound ends in std::terminate.
  static const std::terminate_handler previous = std::set_terminate([] {
    UnwindingBarrier{};
    previous();
  });
}

void FindMainThread() {
  main_thread = nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
}

bool IsMainThread() { return PyThread_get_thread_ident() == main_thread; }

bool IsInterrupt(const nb::python_error& error) { return IsMainThread() && !error.matches(PyExc_Exception); }

void RaiseLater(nb::python_error error) {
  auto held = std::make_unique<nb::python_error>(std::move(error));
  if (Py_AddPendingCall(RaiseAsScheduled, held.get()) == 0) held.release();
}

void CheckSignals() {
  nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) Interrupt(nb::python_error());
}

SharedObject Share(nb::object object) { return {object.release().ptr(), QueueRelease}; }

void ReleaseQueuedObjects() {
  std::vector<PyObject*> objects;
  {
    std::lock_guard lock(queue.mutex);
    objects.swap(queue.objects);
  }
  for (PyObject* object : objects) Py_DECREF(object);
}

void ThrowAsError(nb::python_error& error) {
  if (IsInterrupt(error)) Interrupt(std::move(error));
  // An interrupt in a region's checker comes back through XLA as a plain error, and is pending by now.
  if (Py_MakePendingCalls() != 0) Interrupt(nb::python_error());
  // Our errors and XLA's are RuntimeErrors, with messages for users. Any other is a bug, so it keeps its traceback.
  if (error.matches(PyExc_RuntimeError))
    throw Error(PJRT_Error_Code_FAILED_PRECONDITION, nb::str(error.value()).c_str());
  if (error.matches(PyExc_MemoryError)) throw Error(PJRT_Error_Code_RESOURCE_EXHAUSTED, "out of memory");
  throw Error(PJRT_Error_Code_INTERNAL, error.what());
}

}  // namespace jax_npu
