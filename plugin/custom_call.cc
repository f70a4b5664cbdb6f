#include "custom_call.h"

#include <cstddef>
#include <cstdint>

#include "error.h"
#include "region.h"
#include "tokens.h"
#include "xla/ffi/api/ffi.h"

namespace jax_npu {
namespace {

namespace ffi = xla::ffi;

// The last operand is the token of the call, and `number` is the region's place among those of that call.
ffi::Error CallRegion(ffi::RemainingArgs operands, ffi::RemainingRets results, int64_t number) {
  try {
    Buffers buffers;
    for (size_t i = 0; i < operands.size(); ++i)
      buffers.operands.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
    for (size_t i = 0; i < results.size(); ++i) {
      buffers.results.push_back(results.get<ffi::AnyBuffer>(i).value()->untyped_data());
    }
    Call& call = Tokens::CallOf(buffers.operands.back());
    buffers.operands.pop_back();
    call.regions.at(number)->Run(call, buffers);
    return ffi::Error::Success();
  } catch (...) {
    return ffi::Error::Internal(DescribeCurrentException().message);
  }
}

ffi::Error AddHostFlops(ffi::AnyBuffer flops, ffi::AnyBuffer token, ffi::RemainingRets) {
  Tokens::CallOf(token.untyped_data()).times.host_flops += *static_cast<const uint64_t*>(flops.untyped_data());
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kFlopsHandler, AddHostFlops,
                       ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kHandler, CallRegion, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<int64_t>("number"));

}  // namespace

void* RegionCallHandler() { return reinterpret_cast<void*>(kHandler); }

void* HostFlopsHandler() { return reinterpret_cast<void*>(kFlopsHandler); }

}  // namespace jax_npu
