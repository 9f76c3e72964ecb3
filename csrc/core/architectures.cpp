#include "core/architectures.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#ifndef G8_BUILT
#define G8_BUILT
#endif

namespace g8 {
namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

const std::string kPortable = setting("GROUPED_FP8_PORTABLE");
const bool kWantsSm100 = setting("GROUPED_FP8_SM100") == "1";

}  // namespace

bool is_portable_everywhere() { return kPortable == "1"; }

std::vector<int> built_architectures() { return {G8_BUILT}; }

Support support_for(int capability) {
  if (is_portable_everywhere()) return {};
  static const std::vector<int> built = built_architectures();
  // Machine code also runs on later minor versions, except the GEMMs', which use one version's own
  // instructions.
  const bool is_built = std::any_of(built.begin(), built.end(), [&](int each) {
    return each / 10 == capability / 10 && each <= capability;
  });
  const bool wants_gemm = kPortable != "gemm" && (capability == 90 || (capability == 100 && kWantsSm100));
  if (!wants_gemm || !is_built) return {is_built, Architecture::kPortable, wants_gemm};
  return {true, capability == 90 ? Architecture::kSm90 : Architecture::kSm100, false};
}

}  // namespace g8
