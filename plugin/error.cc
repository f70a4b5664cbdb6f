#include "error.h"

#include <exception>
#include <new>

#include "api.h"

namespace jax_npu {

PJRT_Error DescribeCurrentException() {
  try {
    throw;
  } catch (const Error& error) {
    return {error.code, error.what()};
  } catch (const std::bad_alloc&) {
    return {PJRT_Error_Code_RESOURCE_EXHAUSTED, "jax-npu: out of memory"};
  } catch (const std::exception& error) {
    return {PJRT_Error_Code_INTERNAL, error.what()};
  } catch (...) {
    return {PJRT_Error_Code_UNKNOWN, "jax-npu: unknown C++ exception"};
  }
}

void AddErrorEntries(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](auto* args) { delete args->error; };
  api.PJRT_Error_Message = [](auto* args) { Expose(args->error->message, args->message, args->message_size); };
  api.PJRT_Error_GetCode = ENTRY(args.code = args.error->code);
}

}  // namespace jax_npu
