#include "platform/host/queue.h"

#include <algorithm>

namespace ep::platform {

bool Team::pause(uint32_t polls) const {
  // Ranks may outnumber cores, so give the core away early.
  constexpr uint32_t kSpins = 256;
  constexpr uint32_t kYields = kSpins + 256;
  if (polls < kSpins) return false;
  if (polls < kYields) {
    std::this_thread::yield();
    return false;
  }
  // Each sleep is a small part of the time waited so far, and so is the delay that it adds.
  const uint32_t sleeps = polls - kYields;
  std::this_thread::sleep_for(std::chrono::microseconds(std::min(20 + sleeps, 1000u)));
  return sleeps % 64 == 63;
}

Queue::Queue(int, int blocks, int) {
  memory_.assign(blocks, std::vector<char>(kBlockBytes));
  for (int index = 1; index < blocks; ++index) {
    helpers_.emplace_back([this, index](std::stop_token stop) { serve(stop, index); });
  }
}

void Queue::run(int threads, const Job& job) {
  if (threads == 1) return job(0);
  {
    const std::lock_guard lock(mutex_);
    job_ = &job;
    job_threads_ = threads;
    busy_helpers_ = threads - 1;
    ++job_number_;
  }
  changed_.notify_all();
  job(0);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return busy_helpers_ == 0; });
}

void Queue::serve(std::stop_token stop, int index) {
  uint64_t served = 0;
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return job_number_ != served; })) {
    served = job_number_;
    if (index >= job_threads_) continue;
    lock.unlock();
    (*job_)(index);
    lock.lock();
    if (--busy_helpers_ == 0) changed_.notify_all();
  }
}

}  // namespace ep::platform
