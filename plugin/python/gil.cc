#include "gil.h"

#include <mutex>
#include <string>
#include <vector>

#include "../error.h"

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

}  // namespace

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
  if (error.matches(PyExc_KeyboardInterrupt)) {
    PyErr_SetInterrupt();  // PJRT can only carry a message, so raise it again once the call has returned.
    throw Error(PJRT_Error_Code_CANCELLED, "interrupted");
  }
  // Ours and XLA's are RuntimeErrors, whose messages are meant for users. Anything else is a bug: keep the traceback.
  if (error.matches(PyExc_RuntimeError))
    throw Error(PJRT_Error_Code_FAILED_PRECONDITION, nb::str(error.value()).c_str());
  throw Error(PJRT_Error_Code_INTERNAL, error.what());
}

}  // namespace jax_npu
