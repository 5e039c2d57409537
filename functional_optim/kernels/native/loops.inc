// The arithmetic. Included once for each instruction set, after vectors.inc and a Sqrt for F32 and F64.
//
// Element types are tested inside the loops. The tests always come out the same way, and memory is the
// limit, so they cost nothing and one loop serves every mix of types.

constexpr int64_t kAhead = 512;  // elements between a prefetch and its use

template <typename Vector, typename Real>
struct Adam {
  Array grad, param, exp_avg, exp_avg_sq, max_exp_avg_sq, master;
  Real scale, l2, shrink, pull, beta2, weight2, step_size, root_correction, eps;
  bool from_moment;
  uint32_t seed;

  // The same operations, in the same order, as Adam.update in rules/adam.py.
  FO_INLINE void Update(int64_t at, int count) const {
    Vector g, p, m, v, top = {};
    Array source = master.data ? master : param;
    Prefetch(grad, at + kAhead);
    Prefetch(source, at + kAhead);
    Prefetch(exp_avg, at + kAhead);
    Prefetch(exp_avg_sq, at + kAhead);
    Load(g, grad, at, count);
    Load(p, source, at, count);
    Load(m, exp_avg, at, count);
    Load(v, exp_avg_sq, at, count);
    g *= scale;
    if (l2 != 0) g += l2 * p;
    m = (from_moment ? m : g) + pull * (g - m);
    v = beta2 * v + weight2 * g * g;
    if (max_exp_avg_sq.data) {
      Load(top, max_exp_avg_sq, at, count);
      top = (v > top) | (v != v) ? v : top;
    }
    p = p * shrink - step_size * m / (Sqrt(max_exp_avg_sq.data ? top : v) * root_correction + eps);
    Store(p, param, at, count);
    if (master.data) Store(p, master, at, count);
    if constexpr (sizeof(Real) == 4) {
      if (exp_avg.type == Type::kBF16) {
        uint32_t first = seed + static_cast<uint32_t>(at);
        U32 noise = Noise(first);
        StoreStochastically(m, noise, exp_avg, at, count);
        StoreStochastically(v, noise >> 16, exp_avg_sq, at, count);
        if (max_exp_avg_sq.data) StoreStochastically(top, Noise(first + 0x9E3779B9u), max_exp_avg_sq, at, count);
        return;
      }
    }
    Store(m, exp_avg, at, count);
    Store(v, exp_avg_sq, at, count);
    if (max_exp_avg_sq.data) Store(top, max_exp_avg_sq, at, count);
  }
};

template <typename Vector, typename Real>
void AdamIn(const Leaf& leaf, int64_t at, int64_t end) {
  constexpr int kLanes = sizeof(Vector) / sizeof(Real);
  const Coefficients& c = leaf.c;
  const bool from_moment = c.weight1 < 0.5;
  const Adam<Vector, Real> adam = {
      leaf.grad, leaf.param, leaf.exp_avg, leaf.exp_avg_sq, leaf.max_exp_avg_sq, leaf.master,
      Real(c.scale), Real(c.l2), Real(c.shrink), Real(from_moment ? c.weight1 : c.weight1 - 1),
      Real(c.beta2), Real(c.weight2), Real(c.step_size), Real(c.root_correction), Real(c.eps),
      from_moment, leaf.seed};
  for (; at + kLanes <= end; at += kLanes) adam.Update(at, kLanes);
  if (at < end) adam.Update(at, static_cast<int>(end - at));
}

template <typename Vector, typename Real>
struct Sums {
  Vector squares = {}, poison = {};

  FO_INLINE void Add(Array grad, Real factor, int64_t at, int count) {
    Vector g;
    Prefetch(grad, at + kAhead);
    Load(g, grad, at, count);
    poison += g * Real(0);  // NaN unless every element is finite
    g *= factor;
    squares += g * g;
  }
};

template <typename Vector, typename Real>
Norm NormIn(Array grad, Real factor, int64_t at, int64_t end) {
  constexpr int kLanes = sizeof(Vector) / sizeof(Real);
  // Reading two halves side by side keeps more of memory's latency in flight.
  const int64_t half = (end - at) / (2 * kLanes) * kLanes;
  Sums<Vector, Real> low, high;
  for (int64_t i = at; i < at + half; i += kLanes) {
    low.Add(grad, factor, i, kLanes);
    high.Add(grad, factor, i + half, kLanes);
  }
  for (at += 2 * half; at < end; at += kLanes) low.Add(grad, factor, at, end - at < kLanes ? end - at : kLanes);
  double squares = 0, poison = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    squares += double(low.squares[lane]) + high.squares[lane];
    poison += low.poison[lane] + high.poison[lane];
  }
  return {squares, poison == 0};
}

void AdamLoop(const Leaf& leaf, int64_t begin, int64_t end) {
  leaf.param.type == Type::kF64 ? AdamIn<F64, double>(leaf, begin, end) : AdamIn<F32, float>(leaf, begin, end);
}

Norm NormLoop(Array grad, double factor, int64_t begin, int64_t end) {
  return grad.type == Type::kF64 ? NormIn<F64, double>(grad, factor, begin, end)
                                 : NormIn<F32, float>(grad, static_cast<float>(factor), begin, end);
}
