#include "core/architectures.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#ifndef G8_BUILT
#define G8_BUILT
#endif
#ifndef G8_SM100_FAMILY
#define G8_SM100_FAMILY 0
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
  // Machine code also runs on later minor versions. The Blackwell GEMMs' does only if built for the family.
  const bool is_built = std::any_of(built.begin(), built.end(), [&](int each) {
    return each / 10 == capability / 10 && each <= capability;
  });
  const bool is_declined = kPortable == "gemm" || kPortable == "triton";
  const bool is_sm100 = capability == 100 || (capability == 103 && G8_SM100_FAMILY);
  const bool wants_gemm = !is_declined && (capability == 90 || (is_sm100 && kWantsSm100));
  if (!wants_gemm || !is_built) return {is_built, Architecture::kPortable, wants_gemm};
  return {true, capability == 90 ? Architecture::kSm90 : Architecture::kSm100, false};
}

}  // namespace g8
