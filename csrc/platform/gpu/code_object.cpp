#include <mutex>
#include <utility>
#include <vector>

#include "platform/runtime.h"

#ifdef EP_PLATFORM_CUDA
#include "platform/cuda/modules.h"
#else
#include "platform/hip/modules.h"
#endif

namespace ep::platform {
namespace {

class GpuCodeObject final : public CodeObject, public std::enable_shared_from_this<GpuCodeObject> {
 public:
  GpuCodeObject(int device, std::string_view image)
      : device_(device), image_(image.begin(), image.end()) {
    const DeviceGuard guard(device_);
    module_ = load_module(image_.data());
  }

  ~GpuCodeObject() override { unload(); }

  LoadedKernel kernel(const std::string& name) override {
    const std::lock_guard lock(mutex_);
    require_open();
    const DeviceGuard guard(device_);
    return find_kernel(device_, module_, name.c_str());
  }

  void launch(const LoadedKernel& kernel, const LaunchShape& shape, std::string_view arguments,
              Stream stream) override {
    const std::lock_guard lock(mutex_);
    require_open();
    const DeviceGuard guard(device_);
    const auto native = reinterpret_cast<EP_GPU(Stream_t)>(stream);
    auto capture = EP_GPU(StreamCaptureStatusNone);
    check(EP_GPU(StreamIsCapturing)(native, &capture), "asking about graph capture");
    launch_packed(kernel.handle, shape, const_cast<char*>(arguments.data()), arguments.size(),
                  native);
    if (capture != EP_GPU(StreamCaptureStatusNone)) kept_for_graphs_ = shared_from_this();
  }

  void unload() override {
    const std::lock_guard lock(mutex_);
    const Module module = std::exchange(module_, nullptr);
    if (module == nullptr || kept_for_graphs_) return;
    const DeviceGuard guard(device_);
    ignore(EP_GPU(DeviceSynchronize)());
    unload_module(module);
    image_ = std::vector<char>();
  }

 private:
  void require_open() const {
    if (module_ == nullptr) throw std::runtime_error("the code object is closed");
  }

  int device_;
  std::vector<char> image_;  // a driver that loads lazily may read it later
  std::mutex mutex_;
  Module module_ = nullptr;
  std::shared_ptr<GpuCodeObject> kept_for_graphs_;
};

}  // namespace

std::shared_ptr<CodeObject> load_code_object(int device, std::string_view image) {
  return std::make_shared<GpuCodeObject>(device, image);
}

}  // namespace ep::platform
