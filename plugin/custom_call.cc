#include "custom_call.h"

#include <cstddef>
#include <cstdint>

#include "error.h"
#include "region.h"
#include "xla/ffi/api/ffi.h"

namespace jax_npu {
namespace {

namespace ffi = xla::ffi;

ffi::Error CallRegion(ffi::RemainingArgs operands, ffi::RemainingRets results, int64_t id) {
  try {
    Region::Call call;
    for (size_t i = 0; i < operands.size(); ++i)
      call.operands.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
    for (size_t i = 0; i < results.size(); ++i) {
      call.results.push_back(results.get<ffi::AnyBuffer>(i).value()->untyped_data());
    }
    Region::WithId(id)->Run(call);
    return ffi::Error::Success();
  } catch (...) {
    return ffi::Error::Internal(DescribeCurrentException().message);
  }
}

XLA_FFI_DEFINE_HANDLER(kHandler, CallRegion, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<int64_t>("id"));

}  // namespace

void* RegionCallHandler() { return reinterpret_cast<void*>(kHandler); }

}  // namespace jax_npu
