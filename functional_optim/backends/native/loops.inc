// The loops over one run. Included once for each instruction set, after rules.inc and storage.inc.

FO_INLINE void Advance(Run& run, int64_t count) {
  run.in_grad += count, run.in_leaf += count, run.block += count / kBlock, run.count -= count;
}

template <typename Real>
void Update(const Leaf& leaf, Run run, const double* c, uint32_t seed) {
  const bool compact = leaf.master.type == Type::kRemainder, in_blocks = leaf.scales[0] != nullptr;
  const Array& param = leaf.master.data ? leaf.master : leaf.param;
  const bool plain = SizeOf(leaf.grad.type) == sizeof(Real) && SizeOf(leaf.param.type) == sizeof(Real) &&
                     (!leaf.slots[0].data || SizeOf(leaf.slots[0].type) == sizeof(Real));
  Chunk<Real> grad, value, rounded, slots[kMostSlots];
  CompactChunk halves;
  CodeChunk codes;
  alignas(64) uint32_t noise[kChunk];
  for (int64_t count; run.count > 0; Advance(run, count)) {
    count = plain && run.count >= kWhole ? run.count / kWhole * kWhole : std::min(run.count, kChunk);
    Operands<Real> x = {grad.Load(leaf.grad, run.in_grad, count)};
    x.param = compact ? reinterpret_cast<Real*>(halves.Load(leaf, run.in_leaf, count))
                      : value.Load(param, run.in_leaf, count);
    if (in_blocks) codes.Load(leaf, run, count, reinterpret_cast<float**>(x.slots));
    for (int k = 0; k < kMostSlots && !in_blocks; ++k) x.slots[k] = slots[k].Load(leaf.slots[k], run.in_leaf, count);

    Apply(leaf.rule, x, c, Padded(count));

    if (compact) halves.Store(leaf, run.in_leaf, count);
    if (!compact) value.Store(x.param, param, run.in_leaf, count);
    if (!compact && leaf.master.data) rounded.Store(x.param, leaf.param, run.in_leaf, count);
    if (in_blocks) codes.Store(leaf, run, count, seed);
    for (int k = 0; k < kMostSlots && !in_blocks && x.slots[k]; ++k) {
      if (k % 2 == 0 && leaf.slots[k].type == Type::kBF16) FillNoise(noise, seed + run.in_leaf, k, count);
      slots[k].Store(x.slots[k], leaf.slots[k], run.in_leaf, count, noise, k % 2 * 16);
    }
  }
}

void UpdateLoop(const Leaf& leaf, Run run, const double* coefficients, uint32_t seed) {
  (leaf.param.type == Type::kF64 ? Update<double> : Update<float>)(leaf, run, coefficients, seed);
}

template <typename Real>
Norm NormIn(Array grad, Run run, Real factor) {
  Chunk<Real> chunk;
  Vector<Real> squares = {}, poison = {};
  for (int64_t count; run.count > 0; Advance(run, count)) {
    const bool plain = SizeOf(grad.type) == sizeof(Real) && run.count >= kWhole;
    count = plain ? run.count / kWhole * kWhole : std::min(run.count, kChunk);
    const Real* values = chunk.Load(grad, run.in_grad, count);
    const int64_t half = Padded(count) / 2;  // reading two halves side by side keeps more loads in flight
    for (int64_t at = 0; at < half; at += kLanes<Real>) {
      const Vector<Real> low = Load(values + at), high = Load(values + at + half);
      poison += (low - low) + (high - high);  // NaN unless every element is finite
      squares += (low * factor) * (low * factor) + (high * factor) * (high * factor);
    }
  }
  Norm norm;
  for (int lane = 0; lane < kLanes<Real>; ++lane) norm += {squares[lane], poison[lane] == 0};
  return norm;
}

Norm NormLoop(Array grad, Run run, double factor) {
  return grad.type == Type::kF64 ? NormIn<double>(grad, run, factor) : NormIn<float>(grad, run, factor);
}
