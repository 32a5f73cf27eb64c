// The kernels for any shape, and those for a few listed ones. All would take minutes to compile.
#include "kernels/table.h"

#ifdef __gfx942__
#define ListedRanks Values<2>
#define ListedHidden Values<2560, 7168>
#else
// This one differs only in its FP8 format, which no listed shape and no network depends on.
#define ListedRanks Values<>
void ep::add_network_kernels(std::vector<KernelSet>&) {}
#endif

#include "kernels/instances.h"
