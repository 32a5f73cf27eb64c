// The part of device buffers that is the same for both vendors.
#pragma once

#include <unistd.h>

#include "platform/runtime.h"

namespace ep::platform {

class GpuBuffers : public DeviceBuffers {
 public:
  ~GpuBuffers() override {
    if (region_.dmabuf >= 0) close(region_.dmabuf);
  }

  char* data() const override { return region_.bytes.data(); }
  Region region() const override { return region_; }
  void copy(void* to, const void* from, size_t bytes) const override {
    copy_now(region_.device, to, from, bytes);
  }
  void select_device() const override {
    check(EP_GPU(SetDevice)(region_.device), "selecting the device");
  }

 protected:
  GpuBuffers(std::shared_ptr<void> owner, const Region& region)
      : owner_(std::move(owner)), region_(region) {}

 private:
  const std::shared_ptr<void> owner_;
  const Region region_;
};

}  // namespace ep::platform
