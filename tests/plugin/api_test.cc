// Checks the PJRT table as XLA meets it: XLA trusts its version, and calls any slot without testing it for null.
#include "plugin/api.h"

#include <cstddef>
#include <cstring>
#include <iostream>
#include <string>

namespace {

int failures = 0;

void Expect(bool holds, const std::string& claim) {
  if (holds) return;
  std::cerr << "FAILED: " << claim << "\n";
  ++failures;
}

void TestVersionIsTheHeaders(const PJRT_Api& api) {
  Expect(api.struct_size == PJRT_Api_STRUCT_SIZE, "the table has the header's size");
  Expect(api.pjrt_api_version.struct_size == PJRT_Api_Version_STRUCT_SIZE, "the version has the header's size");
  Expect(api.pjrt_api_version.major_version == PJRT_API_MAJOR, "the major version is the header's");
  Expect(api.pjrt_api_version.minor_version == PJRT_API_MINOR, "the minor version is the header's");
}

void TestNoSlotIsEmpty(const PJRT_Api& api) {
  void (*slot)() = nullptr;
  for (size_t offset = offsetof(PJRT_Api, PJRT_Error_Destroy); offset < PJRT_Api_STRUCT_SIZE; offset += sizeof(slot)) {
    std::memcpy(&slot, reinterpret_cast<const char*>(&api) + offset, sizeof(slot));
    Expect(slot != nullptr, "the slot at byte " + std::to_string(offset) + " is filled");
  }
}

// Consumes the error.
void ExpectError(const PJRT_Api& api, PJRT_Error* error, PJRT_Error_Code expected, const std::string& claim) {
  if (error == nullptr) return Expect(false, claim);

  PJRT_Error_GetCode_Args code{};
  code.error = error;
  Expect(api.PJRT_Error_GetCode(&code) == nullptr && code.code == expected, claim);

  PJRT_Error_Message_Args message{};
  message.error = error;
  api.PJRT_Error_Message(&message);
  Expect(message.message_size > 0, claim + ", with a message");

  PJRT_Error_Destroy_Args destroy{};
  destroy.error = error;
  api.PJRT_Error_Destroy(&destroy);
}

void TestFailuresBecomeErrors(const PJRT_Api& api) {
  PJRT_Client_DmaMap_Args map{};
  ExpectError(api, api.PJRT_Client_DmaMap(&map), PJRT_Error_Code_UNIMPLEMENTED, "a missing entry is UNIMPLEMENTED");

  PJRT_Client_DefaultDeviceAssignment_Args assignment{};
  assignment.num_replicas = 2;
  assignment.num_partitions = 1;
  ExpectError(api, api.PJRT_Client_DefaultDeviceAssignment(&assignment), PJRT_Error_Code_INVALID_ARGUMENT,
              "asking for two devices is an INVALID_ARGUMENT");
}

}  // namespace

int main() {
  const PJRT_Api& api = jax_npu::Api();
  TestVersionIsTheHeaders(api);
  TestNoSlotIsEmpty(api);
  TestFailuresBecomeErrors(api);
  return failures == 0 ? 0 : 1;
}
