// The entry points that XLA calls. cpu.py lays out their operands.
#include <vector>

#include "blocks.h"
#include "leaf.h"
#include "tails.h"
#include "xla/ffi/api/ffi.h"

namespace functional_optim {
namespace {

namespace ffi = xla::ffi;

Array View(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F16:
      return {buffer.untyped_data(), Type::kF16};
    case ffi::BF16:
      return {buffer.untyped_data(), Type::kBF16};
    case ffi::F64:
    case ffi::C128:
      return {buffer.untyped_data(), Type::kF64};
    default:
      return {buffer.untyped_data(), Type::kF32};
  }
}

int64_t Reals(const ffi::AnyBuffer& buffer) {
  const bool complex = buffer.element_type() == ffi::C64 || buffer.element_type() == ffi::C128;
  return static_cast<int64_t>(buffer.element_count()) * (complex ? 2 : 1);
}

// Scalars come as float64 where JAX has it enabled, and as float32 otherwise.
double Number(const ffi::AnyBuffer& buffer, size_t index) {
  const void* data = buffer.untyped_data();
  return buffer.element_type() == ffi::F64 ? static_cast<const double*>(data)[index]
                                           : static_cast<const float*>(data)[index];
}

// `args` starts with one gradient for each row. `results` are aliased to the next `args`, so they already
// hold each leaf's parameter and slots, and an absent leaf needs no work at all.
ffi::Error Adam(ffi::ThreadPool pool, ffi::AnyBuffer table, ffi::Buffer<ffi::PRED> go, ffi::Buffer<ffi::U32> seeds,
                ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Span<const int32_t> rows, bool amsgrad,
                bool master) {
  const size_t arrays = 3 + amsgrad + master;
  if (results.size() != rows.size() * arrays || args.size() < rows.size() + results.size()) {
    return ffi::Error::InvalidArgument("functional_optim_adam got operands that do not fit its rows");
  }
  std::vector<Leaf> leaves(rows.size());
  Blocks blocks;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (!go.typed_data()[rows[i]]) continue;
    auto result = [&](size_t k) { return *results.get<ffi::AnyBuffer>(i * arrays + k).value(); };
    auto c = [&](size_t column) { return Number(table, rows[i] * table.dimensions()[1] + column); };
    leaves[i] = {View(args.get<ffi::AnyBuffer>(i).value()),
                 View(result(0)),
                 View(result(1)),
                 View(result(2)),
                 amsgrad ? View(result(3)) : Array{},
                 master ? View(result(arrays - 1)) : Array{},
                 {c(0), c(1), c(2), c(3), c(4), c(5), c(6), c(7), c(8)},
                 seeds.typed_data()[rows[i]]};
    blocks.Add(i, Reals(result(0)));
  }
  blocks.Run(pool, [&](size_t b) { AdamOver(leaves[blocks[b].leaf], blocks[b].begin, blocks[b].end); });
  return ffi::Error::Success();
}

// The flags of `grads` start at present[first].
ffi::Error Norms(ffi::ThreadPool pool, ffi::Buffer<ffi::PRED> present, ffi::AnyBuffer factor, ffi::RemainingArgs grads,
                 ffi::Result<ffi::AnyBuffer> squares, ffi::ResultBuffer<ffi::PRED> finite, int64_t first) {
  std::vector<Array> arrays(grads.size());
  Blocks blocks;
  for (size_t i = 0; i < grads.size(); ++i) {
    const ffi::AnyBuffer grad = grads.get<ffi::AnyBuffer>(i).value();
    arrays[i] = View(grad);
    if (present.typed_data()[first + i]) blocks.Add(i, Reals(grad));
  }
  std::vector<Norm> parts(blocks.size()), totals(grads.size(), Norm{0, true});
  blocks.Run(pool, [&](size_t b) {
    parts[b] = NormOver(arrays[blocks[b].leaf], Number(factor, 0), blocks[b].begin, blocks[b].end);
  });
  for (size_t b = 0; b < blocks.size(); ++b) {
    totals[blocks[b].leaf].squares += parts[b].squares;
    totals[blocks[b].leaf].finite &= parts[b].finite;
  }
  for (size_t i = 0; i < grads.size(); ++i) {
    finite->typed_data()[i] = totals[i].finite;
    if (squares->element_type() == ffi::F64) {
      static_cast<double*>(squares->untyped_data())[i] = totals[i].squares;
    } else {
      static_cast<float*>(squares->untyped_data())[i] = static_cast<float>(totals[i].squares);
    }
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(functional_optim_adam, Adam,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<ffi::Span<const int32_t>>("rows")
                                  .Attr<bool>("amsgrad")
                                  .Attr<bool>("master"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(functional_optim_norms, Norms,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::Buffer<ffi::PRED>>()
                                  .Attr<int64_t>("first"));

extern "C" const char* functional_optim_instruction_set() { return BestLoops().name; }

#pragma GCC visibility pop

}  // namespace functional_optim
