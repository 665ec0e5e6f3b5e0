#include "handlers/workers.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "handlers/float_mode.h"

namespace jaxquant {
namespace {

// With less than this to do, a thread has hardly woken before the work is done.
constexpr int64_t kCostOfWorker = 1 << 17;
constexpr int64_t kPiece = 1 << 15;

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

  // A worker that starts late finds no task, and so never touches `task_`, which may be gone.
  void work(int worker) {
    const IeeeFloatMode mode;
    int64_t finished = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(worker + i) % shares_.size()];
      for (int64_t index; (index = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;
           ++finished) {
        task_(index, worker);
      }
    }
    unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  // After `work`, every task is done or running. So this never waits for a thread that is only
  // queued, which could starve the pool: the caller may be one of the pool's own threads.
  void wait() const {
    while (unfinished_.load(std::memory_order_acquire) > 0) std::this_thread::yield();
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::vector<Share> shares_;
  std::atomic<int64_t> unfinished_;
  const std::function<void(int64_t, int)>& task_;
};

}  // namespace

Workers::Workers(xla::ffi::ThreadPool& pool, int64_t cost) : pool_(pool), count_(1) {
  if (cost >= 2 * kCostOfWorker)
    count_ = int(std::clamp<int64_t>(pool.num_threads(), 1, cost / kCostOfWorker));
}

void Workers::run(int64_t tasks, const std::function<void(int64_t, int)>& task) const {
  const int workers = int(std::min<int64_t>(count_, tasks));
  if (workers <= 1) {
    const IeeeFloatMode mode;
    for (int64_t index = 0; index < tasks; ++index) task(index, 0);
    return;
  }
  const auto board = std::make_shared<Board>(tasks, workers, task);
  for (int worker = 1; worker < workers; ++worker)
    pool_.Schedule([board, worker] { board->work(worker); });
  board->work(0);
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
