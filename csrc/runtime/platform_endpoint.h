// The endpoint of the platform that this library is built for.
#pragma once

#include "runtime/endpoint.h"

namespace ep {

std::unique_ptr<Endpoint> make_platform_endpoint(const EndpointConfig&);
size_t platform_endpoint_bytes(const EndpointConfig&);

}  // namespace ep
