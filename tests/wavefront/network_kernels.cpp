// The kernels for any number of nodes, and those for two.
#include "kernels/table.h"

#define ListedNodes Values<2>

#include "kernels/network/instances.h"
