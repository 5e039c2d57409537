// The loops over one run. Included once for each instruction set, after the other .inc files.

FO_INLINE void Advance(Run& run, int64_t count) {
  run.in_grad += count, run.in_leaf += count, run.block += count / kBlock, run.count -= count;
}

template <typename Arithmetic, typename Real>
FO_INLINE void ApplyToStored(const Leaf& leaf, const Run& run, const Operands<Real>& x, const double* c) {
  if constexpr (std::is_same_v<Real, float> && Arithmetic::kSlots > 0) {
    if (leaf.encoding == Encoding::kBfloat16) return Apply<Arithmetic, true>(x, c);
    if (leaf.encoding == Encoding::kEightBit) {
      void* scales[kMostSlots] = {static_cast<uint16_t*>(leaf.scales[0]) + run.block};
      for (int k = 1; k < Arithmetic::kSlots; ++k) scales[k] = static_cast<uint32_t*>(leaf.scales[k]) + run.block;
      const Array ahead[] = {{leaf.grad.At(run.in_grad + kChunk), leaf.grad.type},
                             {leaf.param.At(run.in_leaf + kChunk), leaf.param.type}};
      return ApplyInBlocks<Arithmetic>(x, c, scales, ahead);
    }
  }
  Apply<Arithmetic, false>(x, c);
}

template <typename Real>
FO_INLINE void ApplyRule(const Leaf& leaf, const Run& run, const Operands<Real>& x, const double* c) {
  switch (leaf.rule) {
    case Rule::kAdam:
      return x.slots[2] ? ApplyToStored<Adam<Real, 3>>(leaf, run, x, c)
                        : ApplyToStored<Adam<Real, 2>>(leaf, run, x, c);
    case Rule::kSGD:
      return x.slots[0] ? ApplyToStored<SGD<Real, 1>>(leaf, run, x, c)
                        : ApplyToStored<SGD<Real, 0>>(leaf, run, x, c);
    case Rule::kAdagrad:
      return ApplyToStored<Adagrad<Real>>(leaf, run, x, c);
  }
}

template <typename Real>
void Update(const Leaf& leaf, Run run, const double* c, uint32_t seed) {
  const bool compact = leaf.master_kind == Master::kCompact, full = leaf.master_kind == Master::kFull;
  const bool in_blocks = leaf.encoding == Encoding::kEightBit;
  const bool converts = SizeOf(leaf.grad.type) != sizeof(Real) || SizeOf(leaf.param.type) != sizeof(Real);
  // Short chunks keep the reads of all arrays in flight together.
  const int64_t longest = in_blocks ? kChunk : converts ? kChunk / 4 : run.count;
  // What follows a short row of a table is not wanted. Runs::Prefetch fetches the rows that are.
  const int64_t ahead = run.in_grad != run.in_leaf && run.count * sizeof(Real) <= kPrefetchBytes ? 0 : kPrefetchBytes;
  const Array& param = full ? leaf.master : leaf.param;
  Chunk<Real> grad, value, rounded;
  CompactChunk halves;
  Padding<sizeof(Real)> slots[kMostSlots];
  for (int64_t count; run.count > 0; Advance(run, count)) {
    count = std::min(run.count, longest);
    if (count > kChunk) count -= count % kWhole;
    Operands<Real> x = {grad.Load(leaf.grad, run.in_grad, count)};
    x.param = compact ? reinterpret_cast<Real*>(halves.Load(leaf, run.in_leaf, count))
                      : value.Load(param, run.in_leaf, count);
    if (full) rounded.Overrule(x.param, leaf.param, run.in_leaf, count);
    for (int k = 0; k < kMostSlots && leaf.slots[k].data; ++k) {
      x.slots[k] = slots[k].Readable(leaf.slots[k], run.in_leaf, count);
    }
    x.count = Padded(count), x.first_index = seed + run.in_leaf, x.ahead = ahead;

    ApplyRule(leaf, run, x, c);

    if (compact) halves.Store(leaf, run.in_leaf, count);
    if (!compact) value.Store(x.param, param, run.in_leaf, count);
    if (full) rounded.Store(x.param, leaf.param, run.in_leaf, count);
    for (int k = 0; k < kMostSlots && x.slots[k]; ++k) slots[k].Flush(leaf.slots[k], run.in_leaf, count);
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
