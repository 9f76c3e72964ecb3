// Passing arguments through torch's stable ABI: strings, and calls to an operator's portable twin.
#pragma once

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "core/errors.h"

namespace g8::bindings {

// A string argument. Torch 2.11's own conversion to std::string leaks a copy on every call.
struct Name : std::string {
  using std::string::string;
};
using MaybeName = std::optional<Name>;

}  // namespace g8::bindings

template <>
struct torch::stable::detail::ToImpl<g8::bindings::Name> {
  static g8::bindings::Name call(StableIValue value, uint64_t, bool) {
    const auto handle = to<StringHandle>(value);
    size_t length;
    const char* text;
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &text));
    g8::bindings::Name name(text, length);
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return name;
  }
};

// A twin takes a name as the list of its bytes, because that conversion also leaks inside libtorch.
template <>
struct torch::stable::detail::FromImpl<g8::bindings::Name> {
  static StableIValue call(const g8::bindings::Name& name, uint64_t, bool) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(name.data());
    return from(std::vector<int64_t>(bytes, bytes + name.size()));
  }
};

namespace g8::bindings {

template <class... Results, size_t... kIndex>
std::tuple<Results...> unbox([[maybe_unused]] const StableIValue* stack, std::index_sequence<kIndex...>) {
  return {torch::stable::detail::to<Results>(stack[kIndex])...};
}

// Hands a checked call to the operator's portable twin, for a GPU that has no kernels here.
template <class... Results, class... Args>
std::tuple<Results...> call_portable(const std::string& name, const Args&... args) {
  std::array<StableIValue, std::max(sizeof...(Args), sizeof...(Results))> stack{
      torch::stable::detail::from(args)...};
  const std::string twin = "grouped_fp8::_portable_" + name;
  if (torch_call_dispatcher(twin.c_str(), "", stack.data(), TORCH_ABI_VERSION) != AOTI_TORCH_SUCCESS) {
    const std::string cause = take_portable_error();
    throw std::runtime_error(
        cause.empty() ? name + ": the portable backend failed; torch has logged the cause" : cause);
  }
  return unbox<Results...>(stack.data(), std::index_sequence_for<Results...>{});
}

}  // namespace g8::bindings
