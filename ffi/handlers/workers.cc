#include "handlers/workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <iterator>
#include <thread>

#include "handlers/float_mode.h"

namespace jaxquant {
namespace {

// With less than this to do, a thread has hardly woken before the work is done.
constexpr int64_t kCostOfWorker = 1 << 17;
constexpr int64_t kMaxWorkers = 256;
constexpr int64_t kPiece = 1 << 15;

// A model's products follow each other more closely than a sleeping thread can be woken, so a
// thread spins between them. Not for longer, since XLA's own loops cannot use it meanwhile.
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

using Body = std::function<void(int64_t, int)>;
class TaskQueue;
struct Mailbox;

// One worker's tasks. They are neighbours, so that two workers seldom fault in the same page.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
  TaskQueue* queue;
  Mailbox* mailbox;  // Where it was posted, if anywhere.
  std::atomic<bool> is_done;
};

// A thread of the pool spins on its own mailbox between calls. So handing out work takes no lock,
// and no cache line is written by all threads.
struct alignas(64) Mailbox {
  // Any other state is the address of a share that waits for the thread.
  enum : uintptr_t { kNoThread, kIdle, kBusy };
  std::atomic<uintptr_t> state;

  bool change(uintptr_t from, uintptr_t to) {
    return state.load(std::memory_order_relaxed) == from && state.compare_exchange_strong(from, to);
  }
  void serve();
};

// Twice as many as one call can use, since XLA runs independent calls side by side.
Mailbox mailboxes[2 * kMaxWorkers];

class TaskQueue {
 public:
  TaskQueue(int64_t tasks, int workers, const Body& task) : workers_(workers), task_(task) {
    for (int i = 0; i < workers; ++i) {
      Share& share = shares_[i];
      share.next.store(tasks * i / workers, std::memory_order_relaxed);
      share.is_done.store(false, std::memory_order_relaxed);
      share.end = tasks * (i + 1) / workers, share.queue = this, share.mailbox = nullptr;
    }
  }

  // A share that no thread has taken up is withdrawn. To wait for a thread that is only scheduled
  // could starve the pool, since the caller may be one of the pool's own threads.
  ~TaskQueue() {
    for (int i = 1; i < workers_; ++i) {
      const Share& share = shares_[i];
      if (!share.mailbox || share.mailbox->change(uintptr_t(&share), Mailbox::kIdle)) continue;
      for (Backoff backoff; !share.is_done.load(std::memory_order_acquire);) backoff.pause();
    }
  }

  // Posts all shares but the caller's, and then works on that.
  void run(xla::ffi::ThreadPool& pool) {
    // Their misses overlap here, as those of atomic operations would not.
    for (int i = 1; i < workers_; ++i) __builtin_prefetch(&mailboxes[i - 1], 1);
    Share* share = shares_ + 1;
    for (Mailbox* box = mailboxes; box < std::end(mailboxes) && share < shares_ + workers_; ++box) {
      if (box->change(Mailbox::kIdle, uintptr_t(share))) {
        share++->mailbox = box;
      } else if (box->change(Mailbox::kNoThread, uintptr_t(share))) {
        share++->mailbox = box;
        pool.Schedule([box] { box->serve(); });
      }
    }
    work(shares_[0]);
  }

  // Does its own tasks, and then those that are left of the others'.
  void work(const Share& own) {
    const IeeeFloatMode mode;
    const int worker = int(&own - shares_);
    for (int i = 0; i < workers_; ++i) {
      Share& share = shares_[worker + i - (worker + i < workers_ ? 0 : workers_)];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) task_(index, worker);
      }
    }
  }

 private:
  int workers_;
  const Body& task_;
  Share shares_[kMaxWorkers];
};

void Mailbox::serve() {
  using Clock = std::chrono::steady_clock;
  auto deadline = Clock::now() + kSpinTime;
  for (Backoff backoff;; backoff.pause()) {
    if (const uintptr_t posted = state.load(); posted > kBusy && change(posted, kBusy)) {
      Share& share = *reinterpret_cast<Share*>(posted);
      share.queue->work(share);
      state = kIdle;  // Before the caller can return, or its next call would wake another thread.
      share.is_done.store(true, std::memory_order_release);
      deadline = Clock::now() + kSpinTime;
    } else if (Clock::now() > deadline && change(kIdle, kNoThread)) {
      return;
    }
  }
}

}  // namespace

Workers::Workers(xla::ffi::ThreadPool* pool, int64_t cost) : pool_(pool), count_(1) {
  if (pool && cost >= 2 * kCostOfWorker)
    count_ = int(
        std::clamp<int64_t>(pool->num_threads(), 1, std::min(cost / kCostOfWorker, kMaxWorkers)));
}

void Workers::run(int64_t tasks, const std::function<void(int64_t, int)>& task) const {
  const int workers = int(std::min<int64_t>(count_, tasks));
  if (workers <= 1) {
    const IeeeFloatMode mode;
    for (int64_t index = 0; index < tasks; ++index) task(index, 0);
    return;
  }
  TaskQueue(tasks, workers, task).run(*pool_);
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
