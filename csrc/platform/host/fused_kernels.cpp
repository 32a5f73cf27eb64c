#include "fused/instances.h"
