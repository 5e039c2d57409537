// What the XLA handlers hand to the vectorised loops.
#pragma once

#include <cstdint>

namespace functional_optim {

// A complex array is seen as twice as many reals.
enum class Type { kF16, kBF16, kF32, kF64 };

constexpr int SizeOf(Type type) { return type == Type::kF64 ? 8 : type == Type::kF32 ? 4 : 2; }

struct Array {
  void* data = nullptr;
  Type type = Type::kF32;
};

// One row of the table that cpu.py builds. `scale` unscales, clips and negates the gradient.
struct Coefficients {
  double scale, l2, shrink, weight1, beta2, weight2, step_size, root_correction, eps;
};

// Either every array is float64 or none is. The gradient is float32 or of the parameter's type, the moments
// are float32 or bfloat16, and only a half-precision parameter has a master. The last two may be null.
struct Leaf {
  Array grad, param, exp_avg, exp_avg_sq, max_exp_avg_sq, master;
  Coefficients c;
  uint32_t seed;
};

struct Norm {
  double squares;
  bool finite;
};

constexpr int kWholeVectors = 32;

// The loops, compiled for one instruction set. Each covers the elements in [begin, end), whose number is a
// multiple of kWholeVectors.
struct Loops {
  const char* name;
  void (*adam)(const Leaf& leaf, int64_t begin, int64_t end);
  Norm (*norm)(Array grad, double factor, int64_t begin, int64_t end);
};

// The widest loops that this processor runs. FUNCTIONAL_OPTIM_ISA=avx2 or baseline sets a ceiling.
const Loops& BestLoops();

}  // namespace functional_optim
