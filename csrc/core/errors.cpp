#include "core/errors.h"

#include <utility>

namespace g8 {
namespace {

thread_local std::string portable_error;

}  // namespace

void note_portable_error(std::string message) { portable_error = std::move(message); }

std::string take_portable_error() { return std::exchange(portable_error, {}); }

}  // namespace g8
