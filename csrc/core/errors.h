// How a wrong argument is reported.
#pragma once

#include <sstream>
#include <stdexcept>

namespace g8 {

class ArgumentError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws "<function>: <parts>".
template <class... Parts>
[[noreturn]] void refuse(const char* function, const Parts&... parts) {
  std::ostringstream message;
  message << function << ": ";
  (message << ... << parts);
  throw ArgumentError(message.str());
}

}  // namespace g8
