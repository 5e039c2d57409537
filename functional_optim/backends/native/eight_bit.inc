// Decodes and encodes the 8-bit moments of engine/eight_bit.py, which explains them. Slot 0 is a first moment,
// and any others are second moments. Included once for each instruction set, after storage.inc.

constexpr int kBlocks = kChunk / kBlock, kWidth = kLanes<float>, kPerBlock = kBlock / kWidth;
constexpr uint32_t kTooLarge = 0x7E800000u, kInfinity = 0x7F800000u, kNaN = 0x7FC00000u;
constexpr uint32_t kLeastScale = 0x0D80u, kLevel = 260;

// The code that marks a value that is not finite.
constexpr uint8_t MarkOf(int slot) { return slot == 0 ? 128 : 255; }

FO_INLINE U32 Size(F32 value) { return (U32)value & 0x7FFFFFFFu; }
FO_INLINE U32 Bits(F32 value) { return (U32)value; }
FO_INLINE U32 NegatedBits(F32 value) { return -(U32)value; }  // largest for the smallest value that is not zero
FO_INLINE U32 Larger(U32 a, U32 b) { return a > b ? a : b; }
FO_INLINE F32 RoughRoot(F32 value) { return (F32)(((U32)value >> 1) + 0x1FC00000u); }
FO_INLINE F32 ToFloat(U32 value) { return __builtin_convertvector((I32)value, F32); }
FO_INLINE U32 ToInteger(F32 value) { return (U32) __builtin_convertvector(value, I32); }

// The larger of each two neighbours in `a` and then `b`.
template <size_t... kLane>
FO_INLINE U32 PairwiseLarger(U32 a, U32 b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return Larger(__builtin_shufflevector(a, b, (2 * kLane)...), __builtin_shufflevector(a, b, (2 * kLane + 1)...));
#else
  return Larger(__builtin_shuffle(a, b, U32{(2 * kLane)...}), __builtin_shuffle(a, b, U32{(2 * kLane + 1)...}));
#endif
}

// Lane i of the result is the largest `Measure` in block i of `values`. Reducing many blocks together takes a
// fraction of the shuffles that reducing each would.
template <U32 (*Measure)(F32), int kCount = kWidth>
FO_INLINE U32 LargestOfEach(const float* values) {
  if constexpr (kCount == 1) {
    U32 largest = Measure(Read<F32>(values));
    for (int i = 1; i < kPerBlock; ++i) largest = Larger(largest, Measure(Read<F32>(values + i * kWidth)));
    return largest;
  } else {
    return PairwiseLarger(LargestOfEach<Measure, kCount / 2>(values),
                          LargestOfEach<Measure, kCount / 2>(values + kCount / 2 * kBlock),
                          std::make_index_sequence<kWidth>());
  }
}

// The first branch, whose size is known, compiles to a vector move instead of a call.
template <typename Scale>
FO_INLINE void CopyScales(Scale* to, const Scale* from, int blocks) {
  if (blocks == kBlocks) std::memcpy(to, from, kBlocks * sizeof(Scale));
  else std::memcpy(to, from, blocks * sizeof(Scale));
}

// The stored scales of one chunk, unpacked.
template <int kSlots>
class Decoder {
 public:
  FO_INLINE Decoder(void* const* scales, int blocks) {
    alignas(64) uint16_t tops[kBlocks] = {};
    alignas(64) uint32_t ranges[kSlots][kBlocks] = {};
    CopyScales(tops, static_cast<uint16_t*>(scales[0]), blocks);
    for (int k = 1; k < kSlots; ++k) CopyScales(ranges[k], static_cast<uint32_t*>(scales[k]), blocks);
    for (int i = 0; i < kBlocks; i += kWidth) {
      Write(units_ + i, (F32)(Widen(Read<U16>(tops + i)) << 16) * static_cast<float>(1.0 / 127));
      for (int k = 1; k < kSlots; ++k) {
        const U32 range = Read<U32>(ranges[k] + i), step = (range >> 16) * kLevel;
        Write(starts_[k] + i, (range << 16) - step), Write(steps_[k] + i, step);
      }
    }
  }

  // Decodes one vector of each slot into `slots`. Unless kMarked is set, no code may be a mark.
  template <bool kMarked>
  FO_INLINE void Decode(char* const* codes, int64_t block, int64_t at, F32* slots) const {
    const U32 level = WidenSigned(Read<U8>(codes[0] + at));
    slots[0] = ToFloat(level) * units_[block];
    if (kMarked) slots[0] = (level & 255) == MarkOf(0) ? (F32)(U32{} + kNaN) : slots[0];
    for (int k = 1; k < kSlots; ++k) {
      const U32 code = Widen(Read<U8>(codes[k] + at));
      slots[k] = (F32)(code == 0 ? code : starts_[k][block] + code * steps_[k][block]);
      if (kMarked) slots[k] = code == MarkOf(k) ? (F32)(U32{} + kInfinity) : slots[k];
    }
    if (kSlots > 1) slots[0] *= RoughRoot(slots[1]);
  }

  // Whether any of kChunk codes is a mark.
  static FO_INLINE bool HasMarks(char* const* codes) {
    Bytes nearest = ~Bytes{};
#pragma GCC unroll 8
    for (int at = 0; at < kChunk; at += sizeof(Bytes)) {
      for (int k = 0; k < kSlots; ++k) {
        const Bytes difference = Read<Bytes>(codes[k] + at) ^ MarkOf(k);
        nearest = difference < nearest ? difference : nearest;
      }
    }
    return Any((I32)(nearest == 0) != 0);
  }

 private:
  alignas(64) float units_[kBlocks];                                        // the value of one level of slot 0
  alignas(64) uint32_t starts_[kSlots][kBlocks], steps_[kSlots][kBlocks];  // the bits of the other slots' levels
};

// `staggered_bits` of stochastic_rounding.py, for one vector after another. A second moment's also holds 65,536,
// which is one level, since its levels start at 1.
template <int kSlots>
struct Dither {
  static constexpr uint32_t kStrides[] = {40503, 27063, 14781};
  U32 bits[kSlots];

  FO_INLINE explicit Dither(uint32_t first_index) {
    for (int k = 0; k < kSlots; ++k) bits[k] = (Indices(first_index) * kStrides[k] & 0xFFFFu) + (k ? 65536 : 0);
  }

  FO_INLINE void Advance() {
    for (int k = 0; k < kSlots; ++k) bits[k] = (U32)((Halves)bits[k] + (Halves)(U32{} + (kWidth * kStrides[k] & 0xFFFFu)));
  }
};

// The new moments of one chunk, from the time they are computed until they are encoded.
struct Encoder {
  int blocks = 0;  // 0 when nothing waits to be encoded
  uint32_t first_index = 0;
  char* codes[kMostSlots] = {};
  void* scales[kMostSlots];
  alignas(64) float values[kMostSlots][kChunk];
  // (value - floor) * rate is the value's level in 65,536ths. For a second moment, the value's bits stand in for it.
  alignas(64) float rates[kMostSlots][kBlocks];
  alignas(64) uint32_t floors[kMostSlots][kBlocks];

  template <int kSlots>
  FO_INLINE void Put(int64_t at, const F32* slots) {
    Write(values[0] + at, kSlots > 1 ? slots[0] / RoughRoot(slots[1]) : slots[0]);
    for (int k = 1; k < kSlots; ++k) Write(values[k] + at, slots[k]);
  }

  // Finds and stores the scales of the values. They are of no use unless it returns true, for all finite.
  template <int kSlots>
  FO_INLINE bool StoreScales() {
    alignas(64) uint16_t tops[kBlocks];
    alignas(64) uint32_t ranges[kSlots][kBlocks];
    for (int k = 0; k < kSlots && blocks < kBlocks; ++k) std::fill(values[k] + blocks * kBlock, values[k] + kChunk, 0.0f);
    U32 largest = {};
    for (int i = 0; i < kBlocks; i += kWidth) {
      const U32 size = LargestOfEach<Size>(values[0] + i * kBlock);
      const U32 scale = Larger((size >> 16) + 1, U32{} + kLeastScale);
      Write(tops + i, Narrow(scale));
      Write(rates[0] + i, 127.0f * 65536 / (F32)(scale << 16));
      largest = Larger(largest, size);
      for (int k = 1; k < kSlots; ++k) {
        const U32 bits = LargestOfEach<Bits>(values[k] + i * kBlock), top = bits >> 16;
        const U32 least = -LargestOfEach<NegatedBits>(values[k] + i * kBlock) >> 16;
        const U32 floor = least < top ? least : top, span = top + 1 - floor;
        Write(floors[k] + i, floor << 16), Write(ranges[k] + i, floor | span << 16);
        Write(rates[k] + i, static_cast<float>(65536.0 / kLevel) / ToFloat(span));
        largest = Larger(largest, bits);
      }
    }
    CopyScales(static_cast<uint16_t*>(scales[0]), tops, blocks);
    for (int k = 1; k < kSlots; ++k) CopyScales(static_cast<uint32_t*>(scales[k]), ranges[k], blocks);
    return !Any(largest >= kTooLarge);
  }

  // `to` is a copy of `codes` that the compiler can keep in registers.
  template <int kSlots>
  FO_INLINE void EncodeBlock(char* const* to, int64_t block, Dither<kSlots>& dither) const {
    U32 levels[kSlots][kPerBlock];
#pragma GCC unroll 8
    for (int i = 0; i < kPerBlock; ++i, dither.Advance()) {
      const int64_t at = block * kBlock + i * kWidth;
      levels[0][i] = ToInteger(Read<F32>(values[0] + at) * rates[0][block]) + dither.bits[0];
      for (int k = 1; k < kSlots; ++k) {
        const U32 bits = Read<U32>(values[k] + at);
        const U32 level = ToInteger(ToFloat(bits - floors[k][block]) * rates[k][block]);
        levels[k][i] = bits == 0 ? bits : level + dither.bits[k];
      }
    }
    for (int k = 0; k < kSlots; ++k) {
      for (int i = 0; i < kPerBlock; i += 2) WriteThirdBytes(to[k] + block * kBlock + i * kWidth, levels[k][i], levels[k][i + 1]);
    }
  }

  // Encodes whatever waits.
  template <int kSlots>
  __attribute__((noinline)) void Finish() {
    char* const to[] = {codes[0], codes[1], codes[2]};
    Dither<kSlots> dither(first_index);
    for (int64_t block = 0, count = std::exchange(blocks, 0); block < count; ++block) EncodeBlock(to, block, dither);
  }

  // Encodes zeros in place of the values that are not finite, so that their neighbours' scales ignore them, and
  // then marks them.
  template <int kSlots>
  __attribute__((noinline)) void FinishWithMarks() {
    const int count = blocks * kBlock;
    alignas(64) uint32_t marked[kSlots][kChunk];
    for (int at = 0; at < count; at += kWidth) {
      for (int k = 0; k < kSlots; ++k) {
        F32 value = Read<F32>(values[k] + at);
        if (k == 0 && kSlots > 1) value = Size(Read<F32>(values[1] + at)) < kTooLarge ? value : value * 0;
        Write(marked[k] + at, Size(value) >= kTooLarge);
        Write(values[k] + at, Size(value) >= kTooLarge ? F32{} : k == 0 ? value : (F32)Size(value));
      }
    }
    StoreScales<kSlots>();
    Finish<kSlots>();
    for (int k = 0; k < kSlots; ++k) {
      char* const to = codes[k];
      for (int at = 0; at < count; ++at) to[at] = marked[k][at] ? MarkOf(k) : to[at];
    }
  }
};
