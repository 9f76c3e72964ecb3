// How a wrong argument is reported.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace g8 {

class ArgumentError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws "<function>: <parts>".
template <class... Parts>
[[noreturn]] void refuse(const char* function, const Parts&... parts) {
  std::ostringstream message(std::ios::out);  // the default constructor is newer than manylinux_2_28 allows
  message << function << ": ";
  (message << ... << parts);
  throw ArgumentError(message.str());
}

inline void check_range(const char* function, const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most)
    refuse(function, name, " must be from ", least, " to ", most, ", got ", value);
}

// Torch's stable ABI tells a caller only that an operator failed. So a portable kernel leaves its message
// here, for the CUDA kernel that called it on the same thread.
void note_portable_error(std::string message);
std::string take_portable_error();

}  // namespace g8
