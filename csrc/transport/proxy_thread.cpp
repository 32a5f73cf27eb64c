#include "transport/proxy_thread.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "transport/addresses.h"
#include "transport/channel.h"
#include "transport/sleeper.h"

namespace ep {
namespace {

// How long `close` waits for a provider that does not return, before it leaves it behind.
constexpr std::chrono::seconds kCloseLimit{5};

// What the thread shares with its callers.
struct Shared {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<int, std::string> problems;
  std::vector<int> to_forget;
  uint64_t settles_asked = 0;
  uint64_t settles_done = 0;
  bool stopping = false;
  bool stopped = false;
};

// All that the thread uses.
class Worker {
 public:
  Worker(Port port, std::unique_ptr<Transport> transport, Clock::duration patience,
         std::shared_ptr<Shared> shared)
      : port_(std::move(port)),
        transport_(std::move(transport)),
        shared_(std::move(shared)),
        sleeper_(port_.doorbell),
        channel_(port_, *transport_, patience,
                 [this](int rank, const std::string& cause) { report(rank, cause); }) {}

  const Port& port() const { return port_; }
  Transport& transport() { return *transport_; }
  void wake() const { sleeper_.wake(); }

  void run() {
    pthread_setname_np(pthread_self(), "ep-proxy");
    try {
      if (port_.device_buffers) port_.device_buffers->select_device();
      carry();
    } catch (const std::exception& error) {
      channel_.fail_all(std::string("this rank's network failed: ") + error.what());
    }
    transport_.reset();
    const std::lock_guard lock(shared_->mutex);
    shared_->stopped = true;
    shared_->changed.notify_all();
  }

 private:
  void carry() {
    Clock::time_point last_traffic;
    for (;;) {
      std::unique_lock lock(shared_->mutex);
      if (shared_->stopping) return;
      for (const int rank : std::exchange(shared_->to_forget, {})) channel_.forget(rank);
      // Read before the step, which then sees every posting made before the question.
      const uint64_t asked = shared_->settles_asked;
      const bool settling = asked > shared_->settles_done;
      lock.unlock();

      const bool busy = channel_.step(Clock::now());
      if (settling && channel_.is_settled()) {
        lock.lock();
        shared_->settles_done = asked;
        shared_->changed.notify_all();
        lock.unlock();
      }
      const Clock::time_point now = Clock::now();
      if (busy) {
        last_traffic = now;
      } else {
        sleeper_.rest(*transport_, now - last_traffic, channel_.next_deadline() - now,
                      channel_.has_backlog());
      }
    }
  }

  // The cause is there before any kernel gives up.
  void report(int rank, const std::string& cause) {
    {
      const std::lock_guard lock(shared_->mutex);
      shared_->problems.emplace(rank, cause);
    }
    port_.mark_gone(rank);
  }

  const Port port_;
  std::unique_ptr<Transport> transport_;
  const std::shared_ptr<Shared> shared_;
  const Sleeper sleeper_;
  Channel channel_;
};

// Signals are for the program's own threads, and a broken socket must not raise SIGPIPE.
std::unique_ptr<std::thread> start_without_signals(Worker* worker) {
  struct Mask {
    sigset_t before;
    Mask() {
      sigset_t all;
      sigfillset(&all);
      for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
      pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    ~Mask() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } const mask;
  return std::make_unique<std::thread>(&Worker::run, worker);
}

class ThreadProxy final : public Proxy {
 public:
  ThreadProxy(Port port, std::unique_ptr<Transport> transport, Clock::duration patience)
      : address_(address_of(port, *transport)),
        worker_(new Worker(std::move(port), std::move(transport), patience, shared_)) {
    const std::lock_guard lock(living().mutex);
    living().proxies.insert(this);
  }

  ~ThreadProxy() override {
    if (is_forked()) {
      // The thread is not here, and closing the copies of its sockets would shut the parent's.
      (void)thread_.release();
      (void)worker_.release();
      return;
    }
    close();
    const std::lock_guard lock(living().mutex);
    living().proxies.erase(this);
  }

  ProxyAddress address() const override { return address_; }

  void connect(const std::vector<ProxyAddress>& by_rank) override {
    if (is_forked()) return;
    const std::lock_guard lock(shared_->mutex);
    if (thread_ || shared_->stopping) throw std::runtime_error("a proxy connects only once");
    add_peers(worker_->port(), worker_->transport(), by_rank);
    thread_ = start_without_signals(worker_.get());
  }

  std::optional<std::string> problem(int rank) const override {
    if (is_forked()) return std::nullopt;
    const std::lock_guard lock(shared_->mutex);
    const auto found = shared_->problems.find(rank);
    return found == shared_->problems.end() ? std::nullopt : std::optional(found->second);
  }

  void forget(int rank) override {
    if (is_forked()) return;
    const std::lock_guard lock(shared_->mutex);
    if (shared_->stopping) return;
    shared_->to_forget.push_back(rank);
    worker_->wake();
  }

  bool settle(double seconds) override {
    if (is_forked()) return true;
    std::unique_lock lock(shared_->mutex);
    if (!thread_ || shared_->stopping) return true;
    const uint64_t asked = ++shared_->settles_asked;
    worker_->wake();
    return shared_->changed.wait_for(lock, std::chrono::duration<double>(seconds), [&] {
      return shared_->settles_done >= asked || shared_->stopped;
    });
  }

  // Releasing the port may call the GPU's runtime, so it happens here and not in the thread.
  void close() override {
    if (is_forked()) return;
    const std::unique_ptr<Worker> finished = stop();
  }

 private:
  struct Living {
    const pid_t process = getpid();
    std::mutex mutex;
    std::set<ThreadProxy*> proxies;
  };

  // libfabric takes its providers apart at exit, so no thread may be inside them by then.
  static Living& living() {
    static std::atomic<Living*> current;
    static const int registered [[maybe_unused]] = std::atexit([] {
      const std::lock_guard lock(living().mutex);
      for (ThreadProxy* proxy : living().proxies) (void)proxy->stop().release();
    });
    // A forked child starts a list of its own.
    Living* found = current;
    if (found == nullptr || found->process != getpid()) {
      auto fresh = std::make_unique<Living>();
      if (current.compare_exchange_strong(found, fresh.get())) found = fresh.release();
    }
    return *found;
  }

  bool is_forked() const { return getpid() != process_; }

  // Gives the worker, unless its thread is stuck and may still use it.
  std::unique_ptr<Worker> stop() {
    std::unique_lock lock(shared_->mutex);
    if (std::exchange(shared_->stopping, true)) return nullptr;
    if (!thread_) return std::move(worker_);
    worker_->wake();
    if (shared_->changed.wait_for(lock, kCloseLimit, [&] { return shared_->stopped; })) {
      thread_->join();
    } else {
      thread_->detach();
      (void)worker_.release();
    }
    return std::move(worker_);
  }

  const pid_t process_ = getpid();
  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  const ProxyAddress address_;
  std::unique_ptr<Worker> worker_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace

std::unique_ptr<Proxy> make_proxy(Port port, std::unique_ptr<Transport> transport,
                                  std::chrono::milliseconds patience) {
  return std::make_unique<ThreadProxy>(std::move(port), std::move(transport), patience);
}

}  // namespace ep
