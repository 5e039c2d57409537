// The arithmetic. Included once for each instruction set, after vectors.inc and its Sqrt.

// The same operations, in the same order, as Adam.update in rules/adam.py. The leaf comes by value, so
// that the compiler knows that no store changes it.
template <Type kGrad, Type kParam, Type kMoment, bool kMaster>
void Adam(const Leaf leaf, int64_t at, int64_t end) {
  const Coefficients& c = leaf.c;
  const bool from_moment = Decided(c.weight1 < 0.5), penalised = Decided(c.l2 != 0);
  const Real<kParam> scale = c.scale, l2 = c.l2, shrink = c.shrink, beta2 = c.beta2, weight2 = c.weight2,
                     pull = from_moment ? c.weight1 : c.weight1 - 1, step_size = c.step_size,
                     root_correction = c.root_correction, eps = c.eps;
  U32 index = Indices(leaf.seed + static_cast<uint32_t>(at));
#pragma GCC unroll 4
  for (; at < end; at += kLanes<kParam>, index += kLanes<kParam>) {
    Vector<kParam> g = Load<kGrad>(leaf.grad, at) * scale, p;
    if constexpr (kMaster) {
      p = Load<Type::kF32>(leaf.master, at);
      __builtin_prefetch(Address<kParam>(leaf.param, at) + kPrefetchBytes);
    } else {
      p = Load<kParam>(leaf.param, at);
    }
    Vector<kParam> m = Load<kMoment>(leaf.exp_avg, at), v = Load<kMoment>(leaf.exp_avg_sq, at);
    if (penalised) g += l2 * p;
    m = (from_moment ? m : g) + pull * (g - m);
    v = beta2 * v + weight2 * g * g;
    const U32 noise = Noise(index);
    StoreMoment<kMoment>(m, noise, leaf.exp_avg, at);
    StoreMoment<kMoment>(v, noise >> 16, leaf.exp_avg_sq, at);
    if (leaf.max_exp_avg_sq.data) {
      const Vector<kParam> top = Load<kMoment>(leaf.max_exp_avg_sq, at);
      v = v <= top ? top : v;
      v = top == top ? v : top;  // a NaN on either side stays
      StoreMoment<kMoment>(v, Noise(index + 0x9E3779B9u), leaf.max_exp_avg_sq, at);
    }
    p = p * shrink - step_size * m / (Sqrt(v) * root_correction + eps);
    Store<kParam>(p, leaf.param, at);
    if constexpr (kMaster) Store<Type::kF32>(p, leaf.master, at);
  }
}

template <Type kGrad, Type kParam, bool kMaster>
void AdamByMoments(const Leaf& leaf, int64_t begin, int64_t end) {
  if (leaf.exp_avg.type == Type::kBF16) return Adam<kGrad, kParam, Type::kBF16, kMaster>(leaf, begin, end);
  Adam<kGrad, kParam, Type::kF32, kMaster>(leaf, begin, end);
}

template <Type kHalf>
void AdamInHalf(const Leaf& leaf, int64_t begin, int64_t end) {
  const bool wide = leaf.grad.type == Type::kF32;
  if (leaf.master.data) {
    return (wide ? AdamByMoments<Type::kF32, kHalf, true> : AdamByMoments<kHalf, kHalf, true>)(leaf, begin, end);
  }
  (wide ? AdamByMoments<Type::kF32, kHalf, false> : AdamByMoments<kHalf, kHalf, false>)(leaf, begin, end);
}

void AdamLoop(const Leaf& leaf, int64_t begin, int64_t end) {
  switch (leaf.param.type) {
    case Type::kF16:
      return AdamInHalf<Type::kF16>(leaf, begin, end);
    case Type::kBF16:
      return AdamInHalf<Type::kBF16>(leaf, begin, end);
    case Type::kF32:
      return AdamByMoments<Type::kF32, Type::kF32, false>(leaf, begin, end);
    case Type::kF64:
      return Adam<Type::kF64, Type::kF64, Type::kF64, false>(leaf, begin, end);
  }
}

template <Type kGrad>
Norm NormIn(Array grad, Real<kGrad> factor, int64_t begin, int64_t end) {
  // Reading two halves side by side keeps more loads in flight.
  const int64_t half = (end - begin) / 2;
  Vector<kGrad> squares = {}, poison = {};
  for (int64_t at = begin; at < begin + half; at += kLanes<kGrad>) {
    const Vector<kGrad> low = Load<kGrad>(grad, at), high = Load<kGrad>(grad, at + half);
    poison += (low - low) + (high - high);  // NaN unless every element is finite
    squares += (low * factor) * (low * factor) + (high * factor) * (high * factor);
  }
  Norm norm = {0, true};
  for (int lane = 0; lane < kLanes<kGrad>; ++lane) {
    norm.squares += squares[lane];
    norm.finite &= poison[lane] == 0;
  }
  return norm;
}

Norm NormLoop(Array grad, double factor, int64_t begin, int64_t end) {
  switch (grad.type) {
    case Type::kF16:
      return NormIn<Type::kF16>(grad, factor, begin, end);
    case Type::kBF16:
      return NormIn<Type::kBF16>(grad, factor, begin, end);
    case Type::kF32:
      return NormIn<Type::kF32>(grad, factor, begin, end);
    default:
      return NormIn<Type::kF64>(grad, factor, begin, end);
  }
}
