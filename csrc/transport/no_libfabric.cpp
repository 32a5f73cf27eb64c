// Takes libfabric's place in a build that lacks its headers.
#include <stdexcept>

#include "transport/libfabric_transport.h"

namespace ep {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "this build of ep lacks libfabric. Install its headers (libfabric-dev on Debian and Ubuntu, "
      "libfabric-devel on Fedora and RHEL), and install ep again with EP_FABRIC=ON and pip's "
      "--force-reinstall --no-deps --no-cache-dir");
}

}  // namespace

std::string libfabric_version() { refuse(); }
std::vector<std::string> list_providers() { refuse(); }
std::vector<Offer> list_offers() { refuse(); }
std::unique_ptr<Transport> open_libfabric_transport(const Offer&, const Region&) { refuse(); }

}  // namespace ep
