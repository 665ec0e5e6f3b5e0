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
constexpr std::chrono::microseconds kLinger(150);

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
class Board {
 public:
  Board(int64_t tasks, int workers, const std::function<void(int64_t, int)>& task)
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

// Threads of the pool that have finished a board stay a moment for the next one. No call counts on
// them: a board that they miss is done by its caller.
class Helpers {
 public:
  void call_to(const std::shared_ptr<Board>& board, int wanted, xla::ffi::ThreadPool& pool) {
    std::unique_lock lock(mutex_);
    latest_ = board;
    lock.unlock();
    const uint64_t post = ++posts_;
    for (int i = idle_.load(); i < wanted; ++i)
      pool.Schedule([this, board, post] { serve(board, post); });
  }

 private:
  void serve(std::shared_ptr<Board> board, uint64_t post) {
    for (;;) {
      const int64_t finished = board->work(board->join());
      ++idle_;  // Before the caller can return, or its next call would wake another thread.
      board->report(finished);
      const auto deadline = std::chrono::steady_clock::now() + kLinger;
      for (Backoff backoff; posts_ == post && std::chrono::steady_clock::now() < deadline;)
        backoff.pause();
      --idle_;
      if (posts_ == post) return;
      post = posts_;
      const std::lock_guard lock(mutex_);
      board = latest_;
    }
  }

  std::mutex mutex_;
  std::shared_ptr<Board> latest_;
  alignas(64) std::atomic<uint64_t> posts_ = 0;
  std::atomic<int> idle_ = 0;
};

// Never destroyed: a helper may still linger while the process exits.
Helpers& helpers() {
  static auto& all = *new Helpers;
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
  const auto board = std::make_shared<Board>(tasks, workers, task);
  helpers().call_to(board, workers - 1, *pool_);
  board->report(board->work(0));
  board->wait();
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
