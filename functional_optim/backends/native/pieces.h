// Cuts leaves into pieces, and shares the pieces among XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace functional_optim {

struct Piece {
  size_t leaf;
  int64_t begin, end;
};

class Pieces {
 public:
  // The cuts do not depend on the number of threads, so neither does a sum over the pieces. Elements that are
  // `scattered` in memory take longer, and so make shorter pieces.
  void Add(size_t leaf, int64_t size, bool scattered = false) {
    const int64_t cost = scattered ? 4 : 1, step = kSize / cost;
    for (int64_t at = 0; at < size; at += step) pieces_.push_back({leaf, at, std::min(at + step, size)});
    cost_ += size * cost;
  }

  size_t size() const { return pieces_.size(); }
  const Piece& operator[](size_t index) const { return pieces_[index]; }

  // Calls work(index) once for each piece. The caller works too, and waits only for pieces that another
  // thread has begun, so a busy pool cannot stall it. A helper that starts late touches only `progress`.
  template <typename Work>
  void Run(xla::ffi::ThreadPool& pool, const Work& work) const {
    struct Progress {
      std::atomic<size_t> next{0}, done{0};
    };
    auto progress = std::make_shared<Progress>();
    auto drain = [progress, count = size(), work = &work] {
      for (size_t index; (index = progress->next.fetch_add(1)) < count; progress->done.fetch_add(1)) (*work)(index);
    };
    const int64_t threads = std::min(pool.num_threads(), cost_ / kSize);
    for (int64_t helper = 1; helper < threads; ++helper) pool.Schedule(decltype(drain)(drain));
    drain();
    while (progress->done.load() < size()) std::this_thread::yield();
  }

 private:
  static constexpr int64_t kSize = 1 << 16;
  std::vector<Piece> pieces_;
  int64_t cost_ = 0;
};

}  // namespace functional_optim
