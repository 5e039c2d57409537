// Decodes and encodes the 8-bit moments of engine/storage/block_codes.py, which explains them. Slot 0 is a first
// moment, and any others are second moments. Included once for each instruction set, after storage.inc.

constexpr int kBlocks = kChunk / kBlock, kWidth = kLanes<float>, kPerBlock = kBlock / kWidth;
constexpr uint32_t kTooLarge = 0x7E800000u, kInfinity = 0x7F800000u, kNaN = 0x7FC00000u;
constexpr uint32_t kTooSmall = 0x0280u, kLeastScale = 0x0D80u;  // heights, the upper 16 bits of a float
constexpr uint32_t kIsSplit = 1u << 31, kFirstLower = 1, kFirstUpper = 128, kFormat2Level = 260;

// The code that marks a value that is not finite.
constexpr uint8_t MarkOf(int slot) { return slot == 0 ? 128 : 255; }

FO_INLINE U32 Size(F32 value) { return (U32)value & 0x7FFFFFFFu; }
FO_INLINE U32 Larger(U32 a, U32 b) { return a > b ? a : b; }
FO_INLINE U32 LargerHalves(U32 a, U32 b) { return (U32)((Halves)a > (Halves)b ? (Halves)a : (Halves)b); }
FO_INLINE U32 AddHalves(U32 a, U32 b) { return (U32)((Halves)a + (Halves)b); }
FO_INLINE F32 RoughRoot(F32 value) { return (F32)(((U32)value >> 1) + 0x1FC00000u); }
FO_INLINE F32 ToFloat(U32 value) { return __builtin_convertvector((I32)value, F32); }
FO_INLINE U32 ToInteger(F32 value) { return (U32) __builtin_convertvector(value, I32); }

#if defined(__clang__)
#define FO_SHUFFLE(Type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FO_SHUFFLE(Type, a, b, ...) __builtin_shuffle(a, b, Type{__VA_ARGS__})
#endif

// Each value's height in the upper half of its lane, and its complement in the lower. So one maximum of halves
// finds both the highest and the lowest.
template <size_t... kHalf>
FO_INLINE U32 BothWays(F32 value, std::index_sequence<kHalf...>) {
  return (U32)FO_SHUFFLE(Halves, (Halves)value, (Halves)value, (kHalf | 1)...) ^ 0xFFFFu;
}

// Where a lane of `Folded` finds the first of its two sources. The first two rounds stay within groups of four
// lanes, which takes cheaper shuffles. The later ones move whole groups.
constexpr uint32_t SourceOf(size_t lane, bool within_groups) {
  return within_groups ? lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2 * kWidth : lane / 4 * 8 + lane % 4;
}

// One round of reducing several vectors together: half of the result's lanes stand for `a`, and half for `b`.
template <U32 (*Combine)(U32, U32), bool kWithinGroups, size_t... kLane>
FO_INLINE U32 Folded(U32 a, U32 b, std::index_sequence<kLane...>) {
  constexpr uint32_t kPartner = kWithinGroups ? 1 : 4;
  return Combine((U32)FO_SHUFFLE(U32, (F32)a, (F32)b, SourceOf(kLane, kWithinGroups)...),
                 (U32)FO_SHUFFLE(U32, (F32)a, (F32)b, (SourceOf(kLane, kWithinGroups) + kPartner)...));
}

// Lane i of the result combines all lanes of `vectors[i]`. Reducing many vectors together takes a fraction of the
// shuffles that reducing each would.
template <U32 (*Combine)(U32, U32), int kCount = kWidth>
FO_INLINE U32 AcrossEach(const U32* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    return Folded<Combine, kCount <= 4>(AcrossEach<Combine, kCount / 2>(vectors),
                                        AcrossEach<Combine, kCount / 2>(vectors + kCount / 2),
                                        std::make_index_sequence<kWidth>());
  }
}

// The largest halves of a block's vectors, once `offset` is added to each.
FO_INLINE U32 LargestSums(const U32* block, U32 offset) {
  U32 largest = AddHalves(block[0], offset);
  for (int i = 1; i < kPerBlock; ++i) largest = LargerHalves(largest, AddHalves(block[i], offset));
  return largest;
}

// `_levels` of block_codes.py: the closest 127 levels that cover these heights.
FO_INLINE U32 Levels(U32 lowest, U32 highest) {
  // The exponent of a float is the logarithm that is wanted. Adding a half keeps the quotient off whole numbers.
  const U32 logarithm = ((U32)((ToFloat(highest - lowest + 6) + 0.5f) * (1.0f / 125)) >> 23) - 126;
  const U32 shift = (I32)logarithm < 0 ? U32{} : logarithm;
  return (lowest >> shift << shift & 0x7FF8u) | shift;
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
        const U32 scale = Read<U32>(ranges[k] + i), old_step = (scale >> 16) * kFormat2Level;
        unsplit_ |= scale < kIsSplit;
        for (int half = 0; half < 2; ++half) {
          const U32 levels = scale >> 16 * half, step = (U32{} + 65536) << (levels & 7);
          const U32 start = ((levels & 0x7FF8u) << 16) - (half ? kFirstUpper : kFirstLower) * step;
          Write(starts_[k][half] + i, scale >= kIsSplit ? start : (scale << 16) - old_step);
          Write(steps_[k][half] + i, scale >= kIsSplit ? step : old_step);
        }
      }
    }
  }

  // Whether no block has the scales of format 2, which a new state has too.
  FO_INLINE bool AllSplit() const { return !Any(unsplit_); }

  // Decodes the second moments of a block that is split and has no marks. Its levels are whole heights, so this
  // takes 16 bits for each, and a vector holds twice as many.
  FO_INLINE void FindHeights(char* const* codes, int64_t block) {
    for (int k = 1; k < kSlots; ++k) {
      const Halves starts[] = {UpperHalfOf(starts_[k][0] + block), UpperHalfOf(starts_[k][1] + block)};
      const Halves steps[] = {UpperHalfOf(steps_[k][0] + block), UpperHalfOf(steps_[k][1] + block)};
      for (int64_t at = block * kBlock; at < (block + 1) * kBlock; at += 2 * kWidth) {
        const Halves code = WidenToHalves(Read<HalfBytes>(codes[k] + at));
        const SignedHalves is_upper = (SignedHalves)code >= static_cast<int16_t>(kFirstUpper);
        const Halves height = (is_upper ? starts[1] : starts[0]) + code * (is_upper ? steps[1] : steps[0]);
        Write(heights_[k] + at, code == 0 ? code : height);
      }
    }
  }

  // Decodes one vector of each slot into `slots`. kFromHeights says that `FindHeights` has had this block.
  template <bool kFromHeights>
  FO_INLINE void Decode(char* const* codes, int64_t block, int64_t at, F32* slots) const {
    const U32 level = WidenSigned(Read<U8>(codes[0] + at));
    slots[0] = ToFloat(level) * units_[block];
    if (!kFromHeights) slots[0] = (level & 255) == MarkOf(0) ? (F32)(U32{} + kNaN) : slots[0];
    for (int k = 1; k < kSlots; ++k) {
      slots[k] = (F32)(kFromHeights ? Widen(Read<U16>(heights_[k] + at)) << 16 : BitsOf(codes[k] + at, k, block));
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
  // In every lane. Both x86-64 and Arm keep the upper half at the higher address.
  static FO_INLINE Halves UpperHalfOf(const uint32_t* word) {
    return Halves{} + Read<uint16_t>(reinterpret_cast<const char*>(word) + 2);
  }

  // The bits of one vector of slot `k`, whatever its scales and codes.
  FO_INLINE U32 BitsOf(const char* codes, int k, int64_t block) const {
    const U32 code = Widen(Read<U8>(codes));
    const I32 is_upper = (I32)code >= static_cast<int32_t>(kFirstUpper);
    const U32 start = is_upper ? U32{} + starts_[k][1][block] : U32{} + starts_[k][0][block];
    const U32 step = is_upper ? U32{} + steps_[k][1][block] : U32{} + steps_[k][0][block];
    return code == MarkOf(k) ? U32{} + kInfinity : code == 0 ? code : start + code * step;
  }

  I32 unsplit_ = {};
  alignas(64) uint16_t heights_[kSlots][kChunk];
  alignas(64) float units_[kBlocks];  // the value of one level of slot 0
  // The bits of the other slots' levels, in the lower and in the upper half of each block.
  alignas(64) uint32_t starts_[kSlots][2][kBlocks], steps_[kSlots][2][kBlocks];
};

// `staggered_bits` of engine/storage/noise.py, for one vector after another.
template <int kSlots>
struct Dither {
  static constexpr uint32_t kStrides[] = {40503, 27063, 14781};
  U32 bits[kSlots];

  FO_INLINE explicit Dither(uint32_t first_index) {
    for (int k = 0; k < kSlots; ++k) bits[k] = Indices(first_index) * kStrides[k] & 0xFFFFu;
  }

  FO_INLINE void Advance() {
    for (int k = 0; k < kSlots; ++k) bits[k] = AddHalves(bits[k], U32{} + (kWidth * kStrides[k] & 0xFFFFu));
  }
};

// The new moments of one chunk, from the time they are computed until they are encoded.
template <int kSlots>
struct Encoder {
  char* const* const codes;
  void* const* const scales;
  const int blocks;
  const uint32_t first_index;
  alignas(64) float values[kSlots][kChunk];
  // A value's code, in 65,536ths, is `value * rate` for slot 0. For the others it is `(bits >> shift) + offset`, with
  // the shift and offset of the half that the value lies in.
  alignas(64) float rates[kBlocks];
  alignas(64) uint32_t last_lower[kSlots][kBlocks], shifts[kSlots][2][kBlocks], offsets[kSlots][2][kBlocks];

  FO_INLINE Encoder(char* const* codes, void* const* scales, int blocks, uint32_t first_index)
      : codes(codes), scales(scales), blocks(blocks), first_index(first_index) {}

  FO_INLINE void Put(int64_t at, const F32* slots) {
    Write(values[0] + at, kSlots > 1 ? slots[0] / RoughRoot(slots[1]) : slots[0]);
    for (int k = 1; k < kSlots; ++k) Write(values[k] + at, slots[k]);
  }

  // Finds and stores the scales of the values. They are of no use unless it returns true, for all finite.
  FO_INLINE bool StoreScales() {
    alignas(64) uint16_t tops[kBlocks];
    alignas(64) uint32_t ranges[kSlots][kBlocks];
    for (int k = 0; k < kSlots && blocks < kBlocks; ++k) std::fill(values[k] + blocks * kBlock, values[k] + kChunk, 0.0f);
    U32 largest = {};
    for (int i = 0; i < kBlocks; i += kWidth) {
      U32 sizes[kWidth];
      for (int block = 0; block < kWidth; ++block) {
        const float* const first = values[0] + (i + block) * kBlock;
        sizes[block] = Size(Read<F32>(first));
        for (int at = kWidth; at < kBlock; at += kWidth) sizes[block] = Larger(sizes[block], Size(Read<F32>(first + at)));
      }
      const U32 top = AcrossEach<Larger>(sizes) >> 16, scale = Larger(top + 1, U32{} + kLeastScale);
      Write(tops + i, Narrow(scale));
      Write(rates + i, 127.0f * 65536 / (F32)(scale << 16));
      largest = Larger(largest, top);
      for (int k = 1; k < kSlots; ++k) largest = Larger(largest, SplitBlocks(k, i, ranges[k] + i));
    }
    CopyScales(static_cast<uint16_t*>(scales[0]), tops, blocks);
    for (int k = 1; k < kSlots; ++k) CopyScales(static_cast<uint32_t*>(scales[k]), ranges[k], blocks);
    return !Any(largest >= kTooLarge >> 16);
  }

  // Finds the scales of slot `k` for kWidth blocks from `first` on. Returns each block's greatest height.
  FO_INLINE U32 SplitBlocks(int k, int first, uint32_t* scales) {
    // With `pivot` added to the lower halves, their maximum stands for the least height from `pivot` on, since the
    // sums of lesser heights wrap around. Likewise with it subtracted from the upper ones, for the greatest below it.
    U32 heights[kWidth][kPerBlock], found[kWidth];
    for (int block = 0; block < kWidth; ++block) {
      for (int i = 0; i < kPerBlock; ++i) {
        const F32 value = Read<F32>(values[k] + (first + block) * kBlock + i * kWidth);
        heights[block][i] = BothWays(value, std::make_index_sequence<2 * kWidth>());
      }
      found[block] = LargestSums(heights[block], U32{} + kTooSmall);
    }
    const U32 extremes = AcrossEach<LargerHalves>(found), least = U32{} + kTooSmall;
    const U32 lowest = Larger((least + ~extremes) & 0xFFFFu, least), highest = Larger(extremes >> 16, least);
    const U32 middle = (lowest + highest + 1) >> 1;

    alignas(64) uint32_t pivots[kWidth];
    Write(pivots, -middle << 16 | middle);
    for (int block = 0; block < kWidth; ++block) found[block] = LargestSums(heights[block], U32{} + pivots[block]);
    const U32 gap = AcrossEach<LargerHalves>(found);
    const U32 below = Larger((middle + (gap >> 16)) & 0xFFFFu, lowest), above = Larger((middle + ~gap) & 0xFFFFu, middle);

    const U32 levels[] = {Levels(lowest, below), Levels(above, highest)};
    Write(scales, kIsSplit | levels[1] << 16 | levels[0]);
    Write(last_lower[k] + first, (middle << 16) - 1);
    for (int half = 0; half < 2; ++half) {
      const U32 shift = levels[half] & 7, start = (levels[half] & 0x7FF8u) << 16;
      Write(shifts[k][half] + first, shift);
      Write(offsets[k][half] + first, ((half ? kFirstUpper : kFirstLower) << 16) - (start >> shift));
    }
    return extremes >> 16;
  }

  // `to` is a copy of `codes` that the compiler can keep in registers.
  FO_INLINE void EncodeBlock(char* const* to, int64_t block, Dither<kSlots>& dither) const {
    U32 levels[kSlots][kPerBlock];
#pragma GCC unroll 8
    for (int i = 0; i < kPerBlock; ++i, dither.Advance()) {
      const int64_t at = block * kBlock + i * kWidth;
      levels[0][i] = ToInteger(Read<F32>(values[0] + at) * rates[block]) + dither.bits[0];
      for (int k = 1; k < kSlots; ++k) {
        const U32 bits = Read<U32>(values[k] + at);
        const I32 is_upper = (I32)bits > static_cast<int32_t>(last_lower[k][block]);
        const U32 shift = is_upper ? U32{} + shifts[k][1][block] : U32{} + shifts[k][0][block];
        const U32 offset = is_upper ? U32{} + offsets[k][1][block] : U32{} + offsets[k][0][block];
        const I32 has_level = (I32)bits >= static_cast<int32_t>(kTooSmall << 16);
        levels[k][i] = ((bits >> shift) + offset + dither.bits[k]) & (U32)has_level;
      }
    }
    for (int k = 0; k < kSlots; ++k) {
      for (int i = 0; i < kPerBlock; i += 2) WriteThirdBytes(to[k] + block * kBlock + i * kWidth, levels[k][i], levels[k][i + 1]);
    }
  }

  // Encodes the values, once `StoreScales` has found their scales.
  __attribute__((noinline)) void StoreCodes() {
    char* to[kSlots];
    std::copy_n(codes, kSlots, to);
    Dither<kSlots> dither(first_index);
    for (int64_t block = 0, count = blocks; block < count; ++block) EncodeBlock(to, block, dither);
  }

  // Encodes zeros in place of the values that are not finite, so that their neighbours' scales ignore them, and
  // then marks them.
  __attribute__((noinline)) void StoreWithMarks() {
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
    StoreScales();
    StoreCodes();
    for (int k = 0; k < kSlots; ++k) {
      char* const to = codes[k];
      for (int at = 0; at < count; ++at) to[at] = marked[k][at] ? MarkOf(k) : to[at];
    }
  }
};
