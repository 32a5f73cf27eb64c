#include "kernels/instances.h"
