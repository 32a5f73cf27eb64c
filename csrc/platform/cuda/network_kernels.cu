#include "kernels/network/instances.h"
