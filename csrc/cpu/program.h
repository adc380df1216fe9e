// Backend::program. Each instruction runs over a tile whose values stay in the cache. Included through isa.h.
//
// A tile is a piece of one row, or else several whole rows that only the innermost dimension tells apart.
#pragma once

#include "../math/formulas.h"
#include "choose.h"
#include "lanes.h"
#include "scratch.h"

namespace safe_ops::cpu {
namespace {

// `F` is Float. As a template, it is compiled only in the unit that uses it.
template <class F>
class ProgramRunner {
 public:
  ProgramRunner(const Program& program, Workspace& workspace)
      : program_(program),
        plan_({1, 1, program.rows * program.columns}, /*has_channels=*/false),
        width_(program.has(Op::RowSum) ? program.columns : std::min(program.columns, kTile)),
        tile_rows_(std::max<int64_t>(kTile / width_, 1)),
        floats_(prepare_steps()) {
    if (floats_ > kOnStack) scratch_.emplace(plan_, floats_, workspace);
  }

  void run() const {
    const int64_t part = program_.has(Op::ColumnSum) ? program_.part_rows : tile_rows_;
    plan_.parallel(ceil_div(program_.rows, part) * ceil_div(program_.columns, width_), [&](Range share, int thread) {
      Tile tile;
      alignas(64) float registers[kOnStack];
      tile.program = &program_, tile.memory = scratch_ ? (*scratch_)[thread] : registers;
      std::fill_n(tile.loaded, program_.length, -1);
      const int64_t pieces = ceil_div(program_.columns, width_);
      for (int64_t i = share.begin; i < share.end; ++i) {
        const int64_t end = std::min((i / pieces + 1) * part, program_.rows);
        tile.column = i % pieces * width_, tile.columns = std::min(width_, program_.columns - tile.column);
        for (tile.row = i / pieces * part; tile.row < end; tile.row += tile.rows) run(tile, end);
      }
    });
  }

 private:
  using V = typename F::V;
  static constexpr int64_t kLanes = F::kLanes, kTile = 512, kOnStack = 16 * kTile;

  // One vector serves a value that is the same all over the tile, and then the mask of its places is 0.
  struct Values {
    float* data;
    int64_t mask;
    SAFE_OPS_INLINE V operator[](int64_t at) const { return read<V>(data + (at & mask)); }
  };

  struct Tile {
    const Program* program;
    float* memory;
    int64_t row, rows, column, columns, count;
    int64_t places[Program::kMostDims];
    Values values[Program::kLongest];
    int64_t loaded[Program::kLongest];  // where the values in a register of their own came from

    SAFE_OPS_INLINE int64_t start_in(const Program::Operand& operand) const {
      int64_t at = column * operand.step;
      for (int d = 0; d < program->dims; ++d) at += places[d] * operand.strides[d];
      return at;
    }
  };

  struct Step : Instruction {
    void (*run)(const Step&, Tile&);
    int index;
    int64_t place;            // of its register in the scratch
    bool is_uniform = false;  // over a tile
    bool stays = false;       // it is likely to be the same in the next tile
    int stored_in = -1;       // an operand of floats, which takes the place of its register

    SAFE_OPS_INLINE Values input(const Tile& tile, int k) const { return tile.values[inputs[k]]; }
    SAFE_OPS_INLINE float* own(Tile& tile) const { return use(tile, tile.memory + place); }
    SAFE_OPS_INLINE float* use(Tile& tile, float* data) const {
      return (tile.values[index] = {data, is_uniform ? 0 : -1}).data;
    }
  };

  // A register is used again once its value has had its last reader. Returns the floats that they take.
  int64_t prepare_steps() {
    int last_reader[Program::kLongest], holder[Program::kLongest], count = 0;
    for (int i = 0; i < program_.length; ++i) {
      Step& step = steps_[i] = {program_.code[i], function_for(program_.code[i]), i};
      const bool repeats = step.op == Op::Load && program_.dims && !program_.operands[step.slot].strides[0];
      step.is_uniform = !step.varies && (tile_rows_ == 1 || repeats || (step.op != Op::Load && step.op != Op::RowSum));
      step.stays = step.op == Op::Number || (repeats && tile_rows_ > 1);
      last_reader[i] = i;
      for (int k = 0; k < inputs_of(step.op); ++k) {
        last_reader[step.inputs[k]] = i;
        if (step.op != Op::RowSum) step.is_uniform = step.is_uniform && steps_[step.inputs[k]].is_uniform;
      }
      if (step.op == Op::Store && step.type == Type::Float && step.varies && steps_[step.inputs[0]].varies)
        steps_[step.inputs[0]].stored_in = step.slot;
    }
    const int64_t size = round_up(tile_rows_ * width_, kLineElements) + kLineElements;  // a row's last vector runs over
    for (int i = 0; i < program_.length; ++i) {
      const auto is_free = [&](int value) {
        return last_reader[value] < i && !steps_[value].stays && !steps_[i].stays;
      };
      const int free = std::find_if(holder, holder + count, is_free) - holder;
      count = std::max(count, free + 1);
      holder[free] = i;
      steps_[i].place = free * size;
    }
    return count * size;
  }

  void run(Tile& tile, int64_t end) const {
    int64_t rest = tile.row;
    for (int d = 0; d + 1 < program_.dims; rest /= program_.sizes[d++]) tile.places[d] = rest % program_.sizes[d];
    tile.places[std::max(program_.dims - 1, 0)] = rest;
    tile.rows = program_.dims ? std::min({tile_rows_, end - tile.row, program_.sizes[0] - tile.places[0]}) : 1;
    tile.count = tile.rows * tile.columns;
    for (const Step* step = steps_; step < steps_ + program_.length; ++step) step->run(*step, tile);
  }

  template <class Choose>
  static auto with_type(Type type, const Choose& choose) {
    return type == Type::BFloat16 ? choose(BFloat16()) : type == Type::Half ? choose(Half()) : choose(F());
  }

  static decltype(Step::run) function_for(const Instruction& step) {
    const bool is_flag = step.type == Type::Bool || step.type == Type::Bit;
    const auto rounding = [&](auto op, auto kind) {
      return with_type(step.type, [&](auto type) { return &compute<decltype(type), op.value, kind.value>; });
    };
    switch (step.op) {
#define SAFE_OPS_ROW(op, ...) \
  case Op::op:                \
    return rounding(Constant<Op::op>{}, Constant<Act::None>{});
      SAFE_OPS_ARITHMETIC(SAFE_OPS_ROW)
#undef SAFE_OPS_ROW
      case Op::Activate:
      case Op::Gate:
        return with_act(Act(step.slot), [&](auto kind) {
          constexpr Act known = suits_programs(kind) ? kind : Act::None;
          return step.op == Op::Gate ? &compute<F, Op::Gate, known>
                                     : rounding(Constant<Op::Activate>{}, Constant<known>{});
        });
      case Op::Number:
        return &splat_number;
      case Op::RowSum:
        return &sum_rows;
      case Op::ColumnSum:
        return &sum_columns;
      case Op::Load:
        return is_flag ? &load_flags : with_type(step.type, [](auto type) { return &load<decltype(type)>; });
      case Op::Store:
        return is_flag ? &store_flags : with_type(step.type, [](auto type) { return &store<decltype(type)>; });
    }
    __builtin_unreachable();
  }

  // Rounding must not carry a NaN's payload into its sign.
  template <class S>
  SAFE_OPS_INLINE static typename S::Packed packed(V v) {
    return S::pack(std::is_same_v<S, BFloat16> ? F::select(v == v, v, F::splat(NAN)) : v);
  }

  template <class S, Op op, Act kind>
  static void compute(const Step& step, Tile& tile) {
    const Values a = step.input(tile, 0), b = step.input(tile, 1), c = step.input(tile, 2);
    const int64_t count = step.is_uniform ? 1 : tile.count;
    float* out = step.own(tile);
    if (step.stored_in >= 0 && tile.columns % kLanes == 0) {
      const Program::Operand& operand = tile.program->operands[step.stored_in];
      out = step.use(tile, static_cast<float*>(operand.data) + tile.start_in(operand));
    }
    for (int64_t at = 0; at < count; at += kLanes)
      write(out + at, S::unpack(packed<S>(math::compute<F, op, kind>(a[at], b[at], c[at]))));
  }

  static void splat_number(const Step& step, Tile& tile) {
    write(step.own(tile), F::splat(tile.program->numbers[step.slot]));
  }

  SAFE_OPS_INLINE static void fill_row(const Step& step, const Tile& tile, float* row, V value) {
    for (int64_t at = 0; at < (step.is_uniform ? 1 : tile.columns); at += kLanes) write(row + at, value);
  }

  static void sum_rows(const Step& step, Tile& tile) {
    const Values values = step.input(tile, 0);
    for (int64_t row = 0; row < tile.count; row += tile.columns) {
      V total = {};
      for (int64_t begin = row, end = row + tile.columns; begin < end; begin += kTile) {
        V some = {};
        each_vector<F>(begin, std::min(begin + kTile, end), end,
                       [&](auto lanes) SAFE_OPS_LAMBDA { some += lanes.keep(values[lanes.at]); });
        total += some;
      }
      fill_row(step, tile, step.own(tile) + row, F::splat(F::sum(total)));
    }
  }

  static void sum_columns(const Step& step, Tile& tile) {
    const Program& program = *tile.program;
    const Values values = step.input(tile, 0);
    const int64_t part = tile.row / program.part_rows;
    float* const sums = static_cast<float*>(program.operands[step.slot].data) + part * program.columns + tile.column;
    if (tile.row == part * program.part_rows) std::fill_n(sums, tile.columns, 0.f);
    each_vector<F>(0, tile.columns, tile.columns, [&](auto lanes) SAFE_OPS_LAMBDA {
      V total = lanes.load(sums);
      for (int64_t at = lanes.at; at < tile.count; at += tile.columns) total += values[at];
      lanes.store(Sink<F>(sums), total);
    });
  }

  // Calls fetch(to, start, count) for each run of a tile's elements. It may write to the end of a vector.
  template <class Fetch>
  SAFE_OPS_INLINE static void each_run(const Step& step, Tile& tile, const Fetch& fetch) {
    const Program::Operand& operand = tile.program->operands[step.slot];
    const int64_t start = tile.start_in(operand), gap = operand.strides[0], columns = tile.columns;
    float* const values = step.own(tile);
    if (step.varies && !step.stays && (tile.rows == 1 || gap == columns * operand.step))
      return fetch(values, start, tile.count);
    if (step.stays && std::exchange(tile.loaded[step.index], start) == start) return;
    const int64_t rows = step.is_uniform ? 1 : step.stays ? kTile / columns : tile.rows;
    for (int64_t r = 0; r < rows; ++r) {
      fetch(values + r * columns, start + r * gap, step.varies ? columns : 1);
      if (!step.varies) fill_row(step, tile, values + r * columns, F::splat(values[r * columns]));
    }
  }

  template <class S>
  static void load(const Step& step, Tile& tile) {
    const Program::Operand& operand = tile.program->operands[step.slot];
    auto* const data = static_cast<typename S::Element*>(operand.data);
    const int64_t stride = operand.step, whole = tile.count;
    each_run(step, tile, [&](float* to, int64_t start, int64_t count) SAFE_OPS_LAMBDA {
      if (stride == 0) return write(to, Part<S>{start, 1, false}.load(data));
      if (stride != 1) {
        for (int64_t at = 0; at < count; at += kLanes) {
          typename S::Element staged[kLanes];
          for (int64_t i = 0; i < kLanes; ++i) staged[i] = data[start + std::min(at + i, count - 1) * stride];
          write(to + at, Whole<S>{0}.load(staged));
        }
        return;
      }
      if constexpr (std::is_same_v<S, F>) {
        if (count == whole && tile.columns % kLanes == 0 && !step.stays) return void(step.use(tile, data + start));
      }
      each_vector<S>(0, count, count,
                     [&](auto lanes) SAFE_OPS_LAMBDA { write(to + lanes.at, lanes.load(data + start)); });
    });
  }

  static void load_flags(const Step& step, Tile& tile) {
    const Program::Operand& operand = tile.program->operands[step.slot];
    const uint8_t* const bytes = static_cast<const uint8_t*>(operand.data);
    const int64_t stride = operand.step;
    each_run(step, tile, [&](float* to, int64_t start, int64_t count) SAFE_OPS_LAMBDA {
      if (step.type == Type::Bit && stride == 1) {
        for (int64_t at = 0; at < count; at += kLanes)
          write(to + at, F::select(read_mask(bytes, start + at), F::splat(1), V{}));
      } else if (step.type == Type::Bit) {
        for (int64_t at = 0; at < count; ++at) to[at] = read_mask(bytes, start + at * stride) & 1;
      } else if (stride == 1) {
#pragma omp simd
        for (int64_t at = 0; at < count; ++at) to[at] = bytes[start + at];
      } else {
        for (int64_t at = 0; at < count; ++at) to[at] = bytes[start + at * stride];
      }
    });
  }

  template <class S>
  static void store(const Step& step, Tile& tile) {
    const Program::Operand& operand = tile.program->operands[step.slot];
    const Values values = step.input(tile, 0);
    auto* const to = static_cast<typename S::Element*>(operand.data) + tile.start_in(operand);
    if (!step.varies) {
      for (int64_t r = 0; r < tile.rows; ++r)
        Part<S>{r * operand.strides[0], 1, false}.store(Sink<S>(to), packed<S>(values[r * tile.columns]));
      return;
    }
    if (static_cast<void*>(to) == values.data) return;
    each_vector<S>(0, tile.count, tile.count,
                   [&](auto lanes) SAFE_OPS_LAMBDA { lanes.store(Sink<S>(to), packed<S>(values[lanes.at])); });
  }

  // A program that stores flags has one row.
  static void store_flags(const Step& step, Tile& tile) {
    const Values values = step.input(tile, 0);
    uint8_t* const bytes = static_cast<uint8_t*>(tile.program->operands[step.slot].data);
    if (step.type == Type::Bit) {
      return each_vector<F>(0, tile.count, tile.count, [&](auto lanes) SAFE_OPS_LAMBDA {
        write_mask<F>(bytes + tile.column / 8, lanes, values[lanes.at] != V{});
      });
    }
#pragma omp simd
    for (int64_t at = 0; at < tile.count; ++at) bytes[tile.column + at] = values.data[at] != 0;
  }

  const Program& program_;
  const Plan plan_;
  const int64_t width_, tile_rows_;
  Step steps_[Program::kLongest];
  const int64_t floats_;
  std::optional<PerThread<float>> scratch_;
};

}  // namespace
}  // namespace safe_ops::cpu
