// The 8-bit moments of engine/eight_bit.py, which explains them. Slot 0 is a first moment, and any others are
// second moments. Included once for each instruction set, after storage.inc.

constexpr int kBlocks = kChunk / kBlock, kWidth = kLanes<float>;
constexpr uint32_t kTooLarge = 0x7E800000u, kInfinity = 0x7F800000u, kLeastScale = 0x0D80u, kLevel = 260;

FO_INLINE U32 Size(F32 value) { return (U32)value & 0x7FFFFFFFu; }
FO_INLINE U32 Larger(U32 a, U32 b) { return a > b ? a : b; }
FO_INLINE F32 RoughRoot(U32 size) { return (F32)((size >> 1) + 0x1FC00000u); }
FO_INLINE F32 ToFloat(U32 value) { return __builtin_convertvector((I32)value, F32); }
FO_INLINE I32 Rounded(F32 position, U32 noise) { return (__builtin_convertvector(position, I32) + (I32)noise) >> 16; }

// The larger of each two neighbours in `a` and then `b`.
template <size_t... kLane>
FO_INLINE U32 PairwiseLarger(U32 a, U32 b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return Larger(__builtin_shufflevector(a, b, (2 * kLane)...), __builtin_shufflevector(a, b, (2 * kLane + 1)...));
#else
  return Larger(__builtin_shuffle(a, b, U32{(2 * kLane)...}), __builtin_shuffle(a, b, U32{(2 * kLane + 1)...}));
#endif
}

// Takes a vector for each block, and leaves the largest lane of each in the first kBlocks lanes. Reducing all
// blocks together takes a fraction of the shuffles that reducing each would.
FO_INLINE void LargestOfEach(U32* blocks) {
#pragma GCC unroll 4
  for (int count = kBlocks; count > kBlocks / kWidth; count /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < count / 2; ++i) {
      blocks[i] = PairwiseLarger(blocks[2 * i], blocks[2 * i + 1], std::make_index_sequence<kWidth>());
    }
  }
}

// A block's scale, unpacked: for a first moment the value of one level, and for a second the bits of its levels.
struct Grid {
  float unit;
  uint32_t start, step;
};

FO_INLINE Grid GridOf(const void* scales, int slot, int block) {
  if (slot == 0) {
    const uint32_t top = uint32_t{static_cast<const uint16_t*>(scales)[block]} << 16;
    return {Read<float>(&top) * static_cast<float>(1.0 / 127)};
  }
  const uint32_t scale = static_cast<const uint32_t*>(scales)[block], step = (scale >> 16) * kLevel;
  return {0, (scale << 16) - step, step};
}

FO_INLINE F32 DecodeSecond(U32 code, Grid grid) {
  const U32 bits = code == 255 ? U32{} + kInfinity : grid.start + code * grid.step;
  return (F32)(code == 0 ? U32{} : bits);
}

FO_INLINE F32 DecodeFirst(U32 code, Grid grid) {
  const F32 value = ToFloat((U32)((I32)(code << 24) >> 24)) * grid.unit;
  return code == 128 ? (F32)(U32{} + 0x7FC00000u) : value;
}

// Applies a rule to up to kChunk elements that start with a block. The first pass does all that needs no new
// scale, so that its integer work runs while the rule waits for its root and its quotient. `ahead` holds the
// addresses of the next chunk's gradient and parameter, which the second pass fetches.
template <typename Arithmetic>
void ApplyInBlocks(const Operands<float> x, const double* c, void* const* scales, const Array* ahead) {
  constexpr int kSlots = Arithmetic::kSlots;
  const Arithmetic rule(c);
  const int blocks = x.count / kBlock;
  alignas(64) float values[kMostSlots][kChunk];
  alignas(64) uint32_t noise[kChunk];
  U32 tops[kMostSlots][kBlocks], bottoms[kMostSlots][kBlocks];  // bottoms are negated, which leaves zeros out
  U32 index = Indices(x.first_index);
  for (int block = 0; block < kBlocks; ++block) {
    U32 top[kMostSlots] = {}, bottom[kMostSlots] = {};
    Grid grids[kMostSlots];
    for (int k = 0; k < kSlots && block < blocks; ++k) {
      grids[k] = GridOf(scales[k], k, block);
      PrefetchPast(x.slots[k] + block * kBlock);
    }
#pragma GCC unroll 2
    for (int within = 0; within < kBlock && block < blocks; within += kWidth, index += kWidth) {
      const int at = block * kBlock + within;
      F32 slots[kMostSlots];
      for (int k = 1; k < kSlots; ++k) slots[k] = DecodeSecond(Widen(Read<U8>(x.slots[k] + at)), grids[k]);
      slots[0] = DecodeFirst(Widen(Read<U8>(x.slots[0] + at)), grids[0]);
      if (kSlots > 1) slots[0] *= RoughRoot((U32)slots[1]);
      Write(x.param + at, rule.Step(Read<F32>(x.grad + at), Read<F32>(x.param + at), slots));
      if (kSlots > 1) slots[0] /= Size(slots[1]) < kTooLarge ? RoughRoot(Size(slots[1])) : (F32)(U32{} + kInfinity);
      for (int k = 0; k < kSlots; ++k) {
        const U32 size = Size(slots[k]);
        top[k] = size < kTooLarge ? Larger(top[k], size) : top[k];
        bottom[k] = Larger(bottom[k], -size);
        Write(values[k] + at, k ? (F32)size : slots[k]);
      }
      Write(noise + at, Noise(index));
    }
    for (int k = 0; k < kSlots; ++k) tops[k][block] = top[k];
    for (int k = 1; k < kSlots; ++k) bottoms[k][block] = bottom[k];
  }

  alignas(64) uint32_t packed[kMostSlots][kBlocks];
  alignas(64) float rates[kMostSlots][kBlocks];
  for (int k = 0; k < kSlots; ++k) {
    LargestOfEach(tops[k]);
    if (k > 0) LargestOfEach(bottoms[k]);
    for (int i = 0; i < kBlocks / kWidth; ++i) {
      const U32 top = tops[k][i] >> 16;
      if (k == 0) {
        const U32 scale = Larger(top + 1, U32{} + kLeastScale);
        Write(packed[k] + i * kWidth, scale);
        Write(rates[k] + i * kWidth, 127.0f * 65536 / (F32)(scale << 16));
      } else {
        const U32 least = -bottoms[k][i] >> 16, floor = least < top ? least : top, span = top + 1 - floor;
        Write(packed[k] + i * kWidth, floor | span << 16);
        Write(rates[k] + i * kWidth, static_cast<float>(65536.0 / kLevel) / ToFloat(span));
      }
    }
  }
  std::copy_n(packed[0], blocks, static_cast<uint16_t*>(scales[0]));
  for (int k = 1; k < kSlots; ++k) std::copy_n(packed[k], blocks, static_cast<uint32_t*>(scales[k]));

  const char *next_grad = ahead[0].At(0), *next_param = ahead[1].At(0);
  const int grad_size = SizeOf(ahead[0].type), param_size = SizeOf(ahead[1].type);
  for (int block = 0; block < blocks; ++block) {
#pragma GCC unroll 2
    for (int within = 0; within < kBlock; within += kWidth) {
      const int at = block * kBlock + within;
      __builtin_prefetch(next_grad + at * grad_size), __builtin_prefetch(next_param + at * param_size);
      const U32 bits = Read<U32>(noise + at);
      const F32 first = Read<F32>(values[0] + at);
      const U32 level = (U32)Rounded(first * rates[0][block], bits & 0xFFFFu);
      Write(x.slots[0] + at, LowBytes(Size(first) < kTooLarge ? level : U32{} + 128));
      for (int k = 1; k < kSlots; ++k) {
        const U32 size = Read<U32>(values[k] + at), own = k == 1 ? bits >> 16 : NoiseOfSlot(Indices(x.first_index + at), k);
        const I32 above = Rounded(ToFloat(size - (packed[k][block] << 16)) * rates[k][block], own);
        Write(x.slots[k] + at, LowBytes(size == 0 ? size : size < kTooLarge ? (U32)above + 1 : U32{} + 255));
      }
    }
  }
}
