// A user's cubin or hsaco, loaded on one device.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "types.h"

namespace ep {

struct LoadedKernel {
  void* handle = nullptr;
  int max_threads = 0;
  int max_shared_bytes = 0;              // dynamic, beside what the kernel declares
  std::optional<size_t> argument_bytes;  // where the driver can tell
};

struct LaunchShape {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
};

// Safe to use from several threads. The destructor unloads.
class CodeObject {
 public:
  virtual ~CodeObject() = default;

  virtual LoadedKernel kernel(const std::string& name) = 0;
  virtual void launch(const LoadedKernel&, const LaunchShape&, std::string_view arguments,
                      Stream) = 0;
  // Waits for the device first. Code that a graph has captured stays, since it may be replayed.
  virtual void unload() = 0;
};

}  // namespace ep
