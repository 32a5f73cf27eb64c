// Kernels with one fault each, to show that the emulation objects to them.
#include <map>
#include <stdexcept>
#include <string>

#include "platform/gpu/rows.h"

namespace {

using ep::platform::Team;

constexpr size_t kAskedFor = 1024;
alignas(16) char shared[emulation::kSharedBytes];

const std::map<std::string, std::function<void()>> kKernels = {
    {"none", [] { Team{}.sync_grid(); }},
    {"half a ballot", [] { Team{}.lane() < 32 ? void(Team{}.ballot(true)) : Team{}.sync_block(); }},
    {"half a grid", [] { Team{}.block() == 0 ? Team{}.sync_grid() : void(); }},
    {"two barriers",
     [] { Team{}.warp_in_block() == 0 ? Team{}.sync_grid() : Team{}.sync_block(); }},
    {"misaligned", [] { ep::platform::load_vector(shared + 8); }},
    {"overrun", [] { shared[kAskedFor] = 0; }},
};

}  // namespace

// Gives the objection, or an empty text.
extern "C" EP_EXPORT const char* launch_wrong_kernel(const char* name, bool cooperative) {
  static std::string objection;
  objection.clear();
  try {
    emulation::run_grid({2, 128, cooperative, shared, kAskedFor}, kKernels.at(name));
  } catch (const std::runtime_error& error) {
    objection = error.what();
  }
  return objection.c_str();
}
