// The entry points that XLA calls. native_kernel.py lays out their operands.
#include <utility>
#include <vector>

#include "pieces.h"
#include "leaf.h"
#include "runs.h"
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
    case ffi::S8:
    case ffi::U8:
      return {buffer.untyped_data(), Type::kCode};
    case ffi::S16:
      return {buffer.untyped_data(), Type::kRemainder};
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

// `args` starts with each leaf's gradient, followed by its indices if it lists rows. `results` are aliased to
// the next `args`, so they already hold each leaf's parameter, slots, scales and master, and what is absent
// needs no work.
ffi::Error Update(ffi::ThreadPool pool, ffi::AnyBuffer table, ffi::Buffer<ffi::PRED> go, ffi::Buffer<ffi::U32> seeds,
                  ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Span<const int64_t> layouts, int64_t rule,
                  int64_t slots, bool in_blocks, bool master) {
  const size_t count = layouts.size() / kLayoutSize, arrays = 1 + slots * (1 + in_blocks) + master;
  const int64_t columns = table.dimensions()[1];
  if (slots > kMostSlots || columns > kMostCoefficients || results.size() != count * arrays ||
      args.size() < count + results.size()) {
    return ffi::Error::InvalidArgument("functional_optim_step got operands that do not fit its layouts");
  }
  std::vector<Leaf> leaves(count);
  std::vector<Runs> runs(count);
  Pieces pieces;
  for (size_t i = 0, next = 0; i < count; ++i) {
    const int64_t* layout = &layouts[i * kLayoutSize];
    auto result = [&](size_t k) { return *results.get<ffi::AnyBuffer>(i * arrays + k).value(); };
    const ffi::AnyBuffer grad = args.get<ffi::AnyBuffer>(next++).value();
    const bool lists_rows = layout[kLayoutSize - 1] != 0;
    const int32_t* rows = lists_rows ? args.get<ffi::Buffer<ffi::S32>>(next++).value().typed_data() : nullptr;
    if (!Runs(layout, rows, 0).AnyPresent(go.typed_data())) continue;
    runs[i] = Runs(layout, rows, Reals(result(0)));
    leaves[i] = {static_cast<Rule>(rule), View(grad), View(result(0)), master ? View(result(arrays - 1)) : Array{}};
    for (int64_t slot = 0; slot < slots; ++slot) {
      leaves[i].slots[slot] = View(result(1 + slot));
      if (in_blocks) leaves[i].scales[slot] = result(1 + slots + slot).untyped_data();
    }
    pieces.Add(i, Reals(grad), lists_rows);
  }
  pieces.Run(pool, [&](size_t b) {
    const auto [i, begin, end] = pieces[b];
    double coefficients[kMostCoefficients];
    int64_t entry = -1;
    runs[i].ForEach(begin, end, go.typed_data(), [&, i = i, end = end](Run run) {
      if (std::exchange(entry, run.entry) != run.entry) {
        for (int64_t column = 0; column < columns; ++column) coefficients[column] = Number(table, entry * columns + column);
      }
      runs[i].Prefetch(leaves[i], run, end);
      BestLoops().update(leaves[i], run, coefficients, seeds.typed_data()[entry]);
    });
  });
  return ffi::Error::Success();
}

ffi::Error Norms(ffi::ThreadPool pool, ffi::Buffer<ffi::PRED> present, ffi::AnyBuffer factor, ffi::RemainingArgs grads,
                 ffi::Result<ffi::AnyBuffer> squares, ffi::ResultBuffer<ffi::PRED> finite,
                 ffi::Span<const int64_t> layouts) {
  std::vector<Array> arrays(grads.size());
  std::vector<Runs> runs(grads.size());
  Pieces pieces;
  for (size_t i = 0; i < grads.size(); ++i) {
    const ffi::AnyBuffer grad = grads.get<ffi::AnyBuffer>(i).value();
    arrays[i] = View(grad);
    runs[i] = Runs(&layouts[i * kLayoutSize], nullptr, Reals(grad));
    if (runs[i].AnyPresent(present.typed_data())) pieces.Add(i, Reals(grad));
  }
  std::vector<Norm> parts(pieces.size()), totals(grads.size());
  pieces.Run(pool, [&](size_t b) {
    const Piece& piece = pieces[b];
    runs[piece.leaf].ForEach(piece.begin, piece.end, present.typed_data(), [&](Run run) {
      parts[b] += BestLoops().norm(arrays[piece.leaf], run, Number(factor, 0));
    });
  });
  for (size_t b = 0; b < pieces.size(); ++b) totals[pieces[b].leaf] += parts[b];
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(functional_optim_step, Update,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<ffi::Span<const int64_t>>("layouts")
                                  .Attr<int64_t>("rule")
                                  .Attr<int64_t>("slots")
                                  .Attr<bool>("in_blocks")
                                  .Attr<bool>("master"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(functional_optim_norms, Norms,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::Buffer<ffi::PRED>>()
                                  .Attr<ffi::Span<const int64_t>>("layouts"));

extern "C" const char* functional_optim_instruction_set() { return BestLoops().name; }

#pragma GCC visibility pop

}  // namespace functional_optim
