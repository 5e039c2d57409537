// Runs the loops over any number of elements, by padding the last few to whole vectors.
#pragma once

#include <cstring>

#include "leaf.h"

namespace functional_optim {

// A copy of an array's elements in [begin, end), followed by zeros.
class Padded {
 public:
  Padded(Array array, int64_t begin, int64_t end)
      : type_(array.type),
        origin_(array.data ? static_cast<char*>(array.data) + begin * SizeOf(type_) : nullptr),
        bytes_((end - begin) * SizeOf(type_)) {
    if (origin_) std::memcpy(copy_, origin_, bytes_);
  }

  Array array() { return {origin_ ? copy_ : nullptr, type_}; }

  void WriteBack() const {
    if (origin_) std::memcpy(origin_, copy_, bytes_);
  }

 private:
  Type type_;
  char* origin_;
  size_t bytes_;
  double copy_[kWholeVectors] = {};
};

inline void AdamOver(const Leaf& leaf, int64_t begin, int64_t end) {
  const int64_t cut = end - (end - begin) % kWholeVectors;
  BestLoops().adam(leaf, begin, cut);
  if (cut == end) return;
  Padded grad(leaf.grad, cut, end);
  Padded rest[] = {{leaf.param, cut, end},
                   {leaf.exp_avg, cut, end},
                   {leaf.exp_avg_sq, cut, end},
                   {leaf.max_exp_avg_sq, cut, end},
                   {leaf.master, cut, end}};
  BestLoops().adam({grad.array(), rest[0].array(), rest[1].array(), rest[2].array(), rest[3].array(),
                    rest[4].array(), leaf.c, leaf.seed + static_cast<uint32_t>(cut)},
                   0, kWholeVectors);
  for (const Padded& written : rest) written.WriteBack();
}

inline Norm NormOver(Array grad, double factor, int64_t begin, int64_t end) {
  const int64_t cut = end - (end - begin) % kWholeVectors;
  const Norm body = BestLoops().norm(grad, factor, begin, cut);
  if (cut == end) return body;
  const Norm tail = BestLoops().norm(Padded(grad, cut, end).array(), factor, 0, kWholeVectors);
  return {body.squares + tail.squares, body.finite && tail.finite};
}

}  // namespace functional_optim
