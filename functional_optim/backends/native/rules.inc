// Each rule's arithmetic: the operations of its `update` in rules/, in the same order. `c` holds the
// coefficients that KERNELS in native_library.py lists, after the factor that unscales, clips and negates the
// gradient. Included once for each instruction set.

// These come by value, so that the compiler knows that no store changes them.
template <typename Real>
struct Operands {
  const Real* grad;
  Real* param;
  Real* slots[kMostSlots];
};

template <typename Real>
void Adam(const Operands<Real> x, const double* c, int64_t count) {
  const bool from_moment = Decided(c[3] < 0.5), penalised = Decided(c[1] != 0);
  const Real scale = c[0], l2 = c[1], shrink = c[2], pull = from_moment ? c[3] : c[3] - 1, beta2 = c[4],
             weight2 = c[5], step_size = c[6], root_correction = c[7], eps = c[8];
  const auto [exp_avg, exp_avg_sq, max_exp_avg_sq] = x.slots;
#pragma GCC unroll 4
  for (int64_t at = 0; at < count; at += kLanes<Real>) {
    Vector<Real> g = Load(x.grad + at) * scale, p = Load(x.param + at);
    Vector<Real> m = Load(exp_avg + at), v = Load(exp_avg_sq + at);
    if (penalised) g += l2 * p;
    m = (from_moment ? m : g) + pull * (g - m);
    v = beta2 * v + weight2 * g * g;
    Write(exp_avg + at, m);
    Write(exp_avg_sq + at, v);
    if (max_exp_avg_sq) {
      const Vector<Real> top = Load(max_exp_avg_sq + at);
      v = v <= top ? top : v;
      v = top == top ? v : top;  // a NaN on either side stays
      Write(max_exp_avg_sq + at, v);
    }
    Write(x.param + at, p * shrink - step_size * m / (Sqrt(v) * root_correction + eps));
  }
}

template <typename Real>
void SGD(const Operands<Real> x, const double* c, int64_t count) {
  const bool penalised = Decided(c[1] != 0), nesterov = Decided(c[5] != 0);
  const Real scale = c[0], weight_decay = c[1], lr = c[2], momentum = c[3], intake = c[4];
  Real* const buffer = c[3] != 0 ? x.slots[0] : nullptr;
#pragma GCC unroll 4
  for (int64_t at = 0; at < count; at += kLanes<Real>) {
    Vector<Real> g = Load(x.grad + at) * scale, p = Load(x.param + at);
    if (penalised) g += weight_decay * p;
    if (buffer) {
      const Vector<Real> b = momentum * Load(buffer + at) + intake * g;
      Write(buffer + at, b);
      g = nesterov ? g + momentum * b : b;
    }
    Write(x.param + at, p - lr * g);
  }
}

template <typename Real>
void Adagrad(const Operands<Real> x, const double* c, int64_t count) {
  const bool penalised = Decided(c[1] != 0);
  const Real scale = c[0], weight_decay = c[1], step_size = c[2], eps = c[3];
#pragma GCC unroll 4
  for (int64_t at = 0; at < count; at += kLanes<Real>) {
    Vector<Real> g = Load(x.grad + at) * scale, p = Load(x.param + at);
    if (penalised) g += weight_decay * p;
    const Vector<Real> sum = Load(x.slots[0] + at) + g * g;
    Write(x.slots[0] + at, sum);
    Write(x.param + at, p - step_size * g / (Sqrt(sum) + eps));
  }
}

// `count` is a whole number of vectors.
template <typename Real>
void Apply(Rule rule, const Operands<Real>& x, const double* c, int64_t count) {
  switch (rule) {
    case Rule::kAdam:
      return Adam(x, c, count);
    case Rule::kSGD:
      return SGD(x, c, count);
    case Rule::kAdagrad:
      return Adagrad(x, c, count);
  }
}
