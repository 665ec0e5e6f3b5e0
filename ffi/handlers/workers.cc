#include "handlers/workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "handlers/float_mode.h"

namespace jaxquant {
namespace {

// With less than this to do, a thread has hardly woken before the work is done.
constexpr int64_t kCostOfWorker = 1 << 17;
constexpr int64_t kPiece = 1 << 15;

// A model's products follow each other more closely than a sleeping thread can be woken.
constexpr std::chrono::microseconds kSpinTime(150);

// Spins, but now and then lets a thread run that may be waiting for this core.
class Backoff {
 public:
  void pause() {
    if (++turns_ % 128 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }

 private:
  unsigned turns_ = 0;
};

// Each worker has a share of neighbouring tasks, so that two seldom fault in the same page. When
// its own are done, it helps with the others'.
class TaskQueue {
 public:
  TaskQueue(int64_t tasks, int workers, const std::function<void(int64_t, int)>& task)
      : shares_(workers), unfinished_(tasks), task_(task) {
    for (int i = 0; i < workers; ++i) {
      shares_[i].next = tasks * i / workers;
      shares_[i].end = tasks * (i + 1) / workers;
    }
  }

  // The caller is worker 0. One that starts late finds no task, and so never touches `task_`, which
  // may be gone. Returns how many tasks it did.
  int64_t work(size_t worker) {
    const IeeeFloatMode mode;
    int64_t finished = 0;
    for (size_t i = 0; worker < shares_.size() && i < shares_.size(); ++i) {
      Share& share = shares_[(worker + i) % shares_.size()];
      for (int64_t index; (index = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;
           ++finished) {
        task_(index, int(worker));
      }
    }
    return finished;
  }

  size_t join() { return joined_.fetch_add(1, std::memory_order_relaxed); }
  void report(int64_t finished) { unfinished_.fetch_sub(finished, std::memory_order_release); }

  // After `work`, every task is done or running. So this never waits for a thread that is only
  // queued, which could starve the pool: the caller may be one of the pool's own threads.
  void wait() const {
    for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) backoff.pause();
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::vector<Share> shares_;
  std::atomic<size_t> joined_ = 1;
  std::atomic<int64_t> unfinished_;
  const std::function<void(int64_t, int)>& task_;
};

// Threads of the pool that have finished a queue stay a moment for the next one. No call counts on
// them: a queue that they miss is done by its caller.
class Spinners {
 public:
  void publish(const std::shared_ptr<TaskQueue>& queue, int wanted, xla::ffi::ThreadPool& pool) {
    std::unique_lock lock(mutex_);
    latest_ = queue;
    lock.unlock();
    const uint64_t post = ++posts_;
    for (int i = idle_.load(); i < wanted; ++i)
      pool.Schedule([this, queue, post] { serve(queue, post); });
  }

 private:
  void serve(std::shared_ptr<TaskQueue> queue, uint64_t post) {
    for (;;) {
      const int64_t finished = queue->work(queue->join());
      ++idle_;  // Before the caller can return, or its next call would wake another thread.
      queue->report(finished);
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (Backoff backoff; posts_ == post && std::chrono::steady_clock::now() < deadline;)
        backoff.pause();
      --idle_;
      if (posts_ == post) return;
      post = posts_;
      const std::lock_guard lock(mutex_);
      queue = latest_;
    }
  }

  std::mutex mutex_;
  std::shared_ptr<TaskQueue> latest_;
  alignas(64) std::atomic<uint64_t> posts_ = 0;
  std::atomic<int> idle_ = 0;
};

// Never destroyed: a thread may still spin while the process exits.
Spinners& spinners() {
  static auto& all = *new Spinners;
  return all;
}

}  // namespace

Workers::Workers(xla::ffi::ThreadPool* pool, int64_t cost) : pool_(pool), count_(1) {
  if (pool && cost >= 2 * kCostOfWorker)
    count_ = int(std::clamp<int64_t>(pool->num_threads(), 1, cost / kCostOfWorker));
}

void Workers::run(int64_t tasks, const std::function<void(int64_t, int)>& task) const {
  const int workers = int(std::min<int64_t>(count_, tasks));
  if (workers <= 1) {
    const IeeeFloatMode mode;
    for (int64_t index = 0; index < tasks; ++index) task(index, 0);
    return;
  }
  const auto queue = std::make_shared<TaskQueue>(tasks, workers, task);
  spinners().publish(queue, workers - 1, *pool_);
  queue->report(queue->work(0));
  queue->wait();
}

void Workers::run_over(const Stream& stream, const std::function<void(Range, int)>& task) const {
  // Large pieces stage their parameters less often, and small ones balance better.
  const int64_t share = stream.size / (count_ == 1 ? 1 : 16 * count_);
  const int64_t piece = (share / kPiece + 1) * kPiece;
  const auto boundary = [&](int64_t index) {
    const int64_t at = std::min(index * piece, stream.size);
    return stream.ragged_row ? at - at % stream.ragged_row % 8 : at;
  };
  run((stream.size + piece - 1) / piece,
      [&](int64_t index, int worker) { task({boundary(index), boundary(index + 1)}, worker); });
}

}  // namespace jaxquant
