#include "api.h"

#include <cstddef>
#include <cstring>

namespace jax_npu {
namespace {

PJRT_Error* Unimplemented(void*) {
  return new PJRT_Error{PJRT_Error_Code_UNIMPLEMENTED, "jax-npu does not implement this part of the PJRT C API"};
}

PJRT_Api MakeApi() {
  PJRT_Api api{};
  api.struct_size = PJRT_Api_STRUCT_SIZE;
  api.pjrt_api_version = {PJRT_Api_Version_STRUCT_SIZE, nullptr, PJRT_API_MAJOR, PJRT_API_MINOR};

  // XLA calls slots without testing them for null. All but two, which AddErrorEntries sets, take one pointer and
  // return an error, so one function can stand in for whatever the header declares and we do not implement.
  const auto stub = &Unimplemented;
  for (size_t slot = offsetof(PJRT_Api, PJRT_Error_Destroy); slot < sizeof(api); slot += sizeof(stub)) {
    std::memcpy(reinterpret_cast<char*>(&api) + slot, &stub, sizeof(stub));
  }

  AddErrorEntries(api);
  AddEventEntries(api);
  AddClientEntries(api);
  AddDeviceEntries(api);
  AddBufferEntries(api);
  AddExecutableEntries(api);
  return api;
}

}  // namespace

const PJRT_Api& Api() {
  static const PJRT_Api api = MakeApi();
  return api;
}

}  // namespace jax_npu
