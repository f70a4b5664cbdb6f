// Lets a custom call find the call that it is part of, although XLA may run it on any thread.
//
// A token is a small array that the host program takes as its last argument, and passes to each region. Tokens are
// lent again and again, since making an array known to XLA is slow.
#pragma once

#include <cstring>
#include <list>
#include <memory>
#include <mutex>

#include "array.h"
#include "call.h"

namespace jax_npu {

class Tokens {
 public:
  // The token stands for the call until the result is dropped, which must happen before this object is destroyed.
  std::shared_ptr<Array> Lend(Call& call) {
    std::lock_guard lock(mutex_);
    auto token = tokens_.begin();
    while (token != tokens_.end() && token->call) ++token;
    if (token == tokens_.end()) token = tokens_.emplace(token);
    token->call = &call;
    return {&token->array, [this, token](Array*) {
              std::lock_guard lock(mutex_);
              token->call = nullptr;
            }};
  }

  // `contents` are those of a token that is lent.
  static Call& CallOf(const void* contents) {
    const Token* token;
    std::memcpy(&token, contents, sizeof(token));
    return *token->call;
  }

 private:
  // Its array holds its own address.
  struct Token {
    Token() {
      const Token* const self = this;
      std::memcpy(array.Data().get(), &self, sizeof(self));
    }

    Array array{{PJRT_Buffer_Type_U8, {8}}};
    Call* call = nullptr;
  };

  std::mutex mutex_;
  std::list<Token> tokens_;
};

}  // namespace jax_npu
