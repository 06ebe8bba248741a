// The update pass of the dense rules: widen, run the trace, run the wrappers, round, store. The
// passes that sum or tabulate a trace's terms read the same tensors, but write none of them.
#include <optional>
#include <utility>

#include "cpu_interpreter.h"

namespace ko::cpu {
namespace {

// What all variables of one call share.
struct Shared {
  const Update& update;
  std::vector<BusyWrapper> wrappers;
  std::vector<CompiledLoop> loops;
  Registers registers;

  explicit Shared(const Update& call)
      : update(call),
        loops(loops_for(call.trace.elements)),
        registers(call.trace.elements, call.trace.first_number()) {
    int first_copy = 0;
    for (const Wrapper& wrapper : call.wrappers) {
      if (const BusyWrapper read(wrapper, first_copy); !read.is_idle()) wrappers.push_back(read);
      first_copy += copies_of(wrapper.action);
    }
  }
};

// `sum_in_lanes` with 32 lanes, which stay in registers only if they are written as vectors.
template <class T>
T sum_of(const T* terms, int64_t n) {
  typedef T Eight __attribute__((vector_size(8 * sizeof(T)), aligned(sizeof(T)), may_alias));
  Eight a{}, b{}, c{}, d{};
  int64_t i = 0;
  for (; i + 32 <= n; i += 32) {
    const Eight* next = reinterpret_cast<const Eight*>(terms + i);
    a += next[0], b += next[1], c += next[2], d += next[3];
  }
  T rest = 0;
  for (; i < n; ++i) rest += terms[i];
  const Eight lanes = (a + c) + (b + d);
  for (int lane = 0; lane < 8; ++lane) rest += lanes[lane];
  return rest;
}

// One variable's update, a block at a time.
template <class T>
class BlockUpdate {
 public:
  BlockUpdate(const Shared& shared, const Target& target)
      : trace_(shared.update.trace),
        control_(shared.update.control),
        slot_kinds_(shared.update.slots),
        wrappers_(shared.wrappers),
        target_(target),
        step_(control_.step_info(target.variable, target.group)),
        runs_rule_(step_.t > 0 && target.gradient.kind == GradientKind::kDense),
        stores_(runs_rule_ || (step_.t > 0 && target.master)) {
    for (const BusyWrapper& wrapper : wrappers_) stores_ |= wrapper.writes_back();
    if (runs_rule_) prepare_rule(shared);
  }

  bool is_idle() const { return !stores_ && wrappers_.empty(); }

  template <class Conversions>
  void run(int64_t at, int64_t n) {
    alignas(64) T scratch[kBlock];
    T* w = load_weights<Conversions>(at, n, scratch);
    for (const BusyWrapper& wrapper : wrappers_) {
      if (wrapper.seeds()) convert(w, n, copy(wrapper, 0, at));
    }
    if (runs_rule_) run_rule<Conversions>(w, at, n);
    for (const BusyWrapper& wrapper : wrappers_) run_wrapper(wrapper, w, at, n);
    if (stores_) store_weights<Conversions>(w, at, n);
  }

  // Adds a block's terms to `sums`. They are summed in T within a block, and in double across
  // blocks.
  template <class Conversions>
  void add_terms(int64_t at, int64_t n, double* sums) {
    alignas(64) T scratch[kBlock], terms[kMaxSums][kBlock];
    for (int k = 0; k < kMaxSums; ++k) block_.terms[k] = terms[k];
    run_rule<Conversions>(load_weights<Conversions>(at, n, scratch), at, n);
    for (size_t k = 0; k < trace_.elements.outputs.size(); ++k) {
      sums[k] += sum_of(terms[k], n);
    }
  }

  template <class Conversions>
  void write_term(int64_t at, int64_t n, T* to) {
    alignas(64) T scratch[kBlock];
    block_.terms[0] = to;
    run_rule<Conversions>(load_weights<Conversions>(at, n, scratch), at, n);
  }

  bool runs_rule() const { return runs_rule_; }

 private:
  void prepare_rule(const Shared& shared) {
    const auto given = [&](int k) { return control_.given_number(k, target_.variable); };
    work_out_numbers(trace_, step_, given, numbers_);
    block_.numbers = numbers_;
    block_.condition = control_.conditioner<T>(target_.variable);
    for (int k = 0; k < slot_count(); ++k) {
      if (target_.slots[k].dtype == kDType<T>) continue;
      small_slots_ |= 1u << k;
      block_.dropped_bits = dropped_bits(target_.slots[k].dtype);
      block_.noise[k] = Noise(target_.variable, step_.t, Noise::kFirstSlot + k,
                              control_.offset(target_.variable));
    }
    loop_ = find_loop<Loop<T>, T>(shared.loops, small_slots_);
    if (loop_) return;
    count_interpreted_chunk();
    const int64_t longest = std::min(kBlock, target_.weights.size);
    interpreter_.emplace(trace_, shared.registers, small_slots_, numbers_, longest);
  }

  int slot_count() const { return slot_kinds_.size(); }
  bool is_small(int k) const { return small_slots_ >> k & 1; }
  bool is_signed(int k) const { return slot_kinds_[k] == SlotKind::kSigned; }

  T* copy(const BusyWrapper& wrapper, int k, int64_t at) const {
    return static_cast<T*>(target_.copies[wrapper.first_copy + k].data) + at;
  }

  template <class Conversions>
  T* load_weights(int64_t at, int64_t n, T* scratch) const {
    if constexpr (std::is_same_v<T, float>) {
      if (target_.master) {
        if (control_.masters == MasterUse::kTrusted) return static_cast<T*>(target_.master) + at;
        return checked_master<Conversions>(target_, at, n, scratch);
      }
    }
    return widened<Conversions>(target_.weights.data, target_.weights.dtype, at, n, scratch);
  }

  template <class Conversions>
  void store_weights(T* w, int64_t at, int64_t n) const {
    if constexpr (std::is_same_v<T, float>) {
      if (!is_narrow(target_.weights.dtype)) return;  // wide weights were updated in place
      if (target_.master) convert(w, n, static_cast<T*>(target_.master) + at);
      const Noise noise(target_.variable, step_.t, Noise::kWeights,
                        control_.offset(target_.variable));
      const bool is_stochastic = control_.rounds_stochastically && runs_rule_;
      store_narrow<Conversions>(w, target_.weights, at, n, is_stochastic ? &noise : nullptr);
    }
  }

  template <class Conversions>
  void run_rule(T* w, int64_t at, int64_t n) {
    alignas(64) T gradient[kBlock], given[kMaxGiven][kBlock];
    alignas(64) uint16_t decoded[kMaxSlots][kBlock];
    // Prefetch, because the memory bus would otherwise be idle while small slots are converted.
    if (loop_ && small_slots_) next_block(at).fetch_part();
    const Buffer& values = target_.gradient.values;
    block_.w = w, block_.size = n, block_.position = at;
    block_.g = widened<Conversions>(values.data, values.dtype, at, n, gradient);
    for (int k = 0; k < slot_count(); ++k) {
      const Slot& slot = target_.slots[k];
      if (!is_small(k)) {
        block_.slots[k] = static_cast<T*>(slot.data) + at;
      } else {
        block_.slots[k] = is_signed(k) ? load_small_moments<true>(slot, at, n, decoded[k])
                                       : load_small_moments<false>(slot, at, n, decoded[k]);
      }
    }
    for (int k = 0; k < trace_.given_tensors; ++k) {
      block_.given[k] = spread(target_.given[k], at, n, given[k]);
    }
    loop_ ? loop_(block_) : interpreter_->run(block_, next_block(at));
    if (trace_.is_sum) return;
    for (int k = 0; small_slots_ >> k; ++k) {
      if (!is_small(k)) continue;
      is_signed(k) ? store_small_moments<true>(decoded[k], target_.slots[k], at, n)
                   : store_small_moments<false>(decoded[k], target_.slots[k], at, n);
    }
  }

  // Returns a prefetcher for the rule's tensors in the block after the one that starts at `at`.
  Prefetcher next_block(int64_t at) const {
    Prefetcher ahead;
    if (at + 2 * kBlock > target_.weights.size) return ahead;
    const auto add = [&](const auto& tensor) { ahead.add(tensor.data, tensor.dtype, at + kBlock); };
    add(target_.weights), add(target_.gradient.values);
    for (int k = 0; k < slot_count(); ++k) add(target_.slots[k]);
    return ahead;
  }

  void run_wrapper(const BusyWrapper wrapper, T* w, int64_t at, int64_t n) const {
    T* first = copy(wrapper, 0, at);
    if (wrapper.action == Action::kSum) {
      T *banked = copy(wrapper, 1, at), *closed = copy(wrapper, 2, at);
      KO_SIMD
      for (int64_t i = 0; i < n; ++i) wrapper.sum(w[i], first[i], banked[i], closed[i]);
      return;
    }
    if (wrapper.blend.weight != 0) {
      KO_SIMD
      for (int64_t i = 0; i < n; ++i) first[i] = wrapper.blend(w[i], first[i]);
    }
    if (wrapper.blend.write_back) convert(first, n, w);
  }

  const Trace& trace_;
  const Control& control_;
  const std::vector<SlotKind>& slot_kinds_;
  const std::vector<BusyWrapper>& wrappers_;
  const Target& target_;
  const StepInfo step_;
  const bool runs_rule_;
  bool stores_;

  T numbers_[kMaxValues];
  Block<T> block_{};
  unsigned small_slots_ = 0;  // bit k is set if slot k is stored in 16 or 8 bits
  Loop<T> loop_ = nullptr;
  std::optional<Interpreter<T>> interpreter_;
};

bool takes_step(const Update& update, const Target& target) {
  const Buffer& steps = update.control.steps;
  return integer_at(steps.data, steps.dtype, target.variable) > 0;
}

template <class T>
void update_chunk(const Shared& shared, const Chunk& chunk) {
  BlockUpdate<T> blocks(shared, shared.update.targets[chunk.item]);
  if (blocks.is_idle()) return;
  vectorized([&](auto conversions) {
    for (int64_t at = chunk.begin; at < chunk.end; at += kBlock) {
      blocks.template run<decltype(conversions)>(at, std::min(kBlock, chunk.end - at));
    }
  });
}

template <class T>
void sum_chunk(const Shared& shared, const Chunk& chunk, double* sums) {
  BlockUpdate<T> blocks(shared, shared.update.targets[chunk.item]);
  vectorized([&](auto conversions) {
    for (int64_t at = chunk.begin; at < chunk.end; at += kBlock) {
      blocks.template add_terms<decltype(conversions)>(at, std::min(kBlock, chunk.end - at), sums);
    }
  });
}

template <class T>
void tabulate_elements(const Shared& shared, T* result, Executor executor) {
  Chunks chunks;
  std::vector<T*> starts;
  for (const Target& target : shared.update.targets) {
    chunks.add(starts.size(), target.weights.size);
    starts.push_back(std::exchange(result, result + target.weights.size));
  }
  chunks.run(executor, [&](const Chunk& chunk, int64_t) {
    BlockUpdate<T> blocks(shared, shared.update.targets[chunk.item]);
    T* values = starts[chunk.item];
    if (!blocks.runs_rule()) return std::fill(values + chunk.begin, values + chunk.end, T{0});
    vectorized([&](auto conversions) {
      for (int64_t at = chunk.begin; at < chunk.end; at += kBlock) {
        const int64_t n = std::min(kBlock, chunk.end - at);
        blocks.template write_term<decltype(conversions)>(at, n, values + at);
      }
    });
  });
}

// Adds a chunk's terms to the sums of their rows, and after those to the sums of their columns.
template <class T>
void add_margins(const Shared& shared, const Table& table, const Chunk& chunk, double* of_rows) {
  const Target& target = shared.update.targets[chunk.item];
  BlockUpdate<T> blocks(shared, target);
  if (!blocks.runs_rule()) return;
  double* of_columns = of_rows + target.weights.size / table.columns;
  vectorized([&](auto conversions) {
    alignas(64) T terms[kBlock];
    int64_t row = chunk.begin / table.columns, column = chunk.begin % table.columns;
    double* columns = of_columns + row / table.rows * table.columns;
    for (int64_t at = chunk.begin; at < chunk.end; at += kBlock) {
      const int64_t n = std::min(kBlock, chunk.end - at);
      blocks.template write_term<decltype(conversions)>(at, n, terms);
      for (int64_t done = 0, count; done < n; done += count) {
        count = std::min(n - done, table.columns - column);
        const T* own = terms + done;
        of_rows[row] += sum_of(own, count);
        KO_SIMD
        for (int64_t i = 0; i < count; ++i) columns[column + i] += own[i];
        if ((column += count) < table.columns) continue;
        column = 0;
        if (++row % table.rows == 0) columns += table.columns;
      }
    }
  });
}

template <class T>
void tabulate_margins(const Shared& shared, const Table& table, T* result, Executor executor) {
  // Each part of a target has sums of its own, so there are few parts, and fewer for many sums.
  constexpr int64_t kMostParts = 16, kValuesPerSum = 16;
  Chunks parts;
  std::vector<std::vector<double>> sums;
  for (size_t i = 0; i < shared.update.targets.size(); ++i) {
    const int64_t size = shared.update.targets[i].weights.size, margins = table.size_for(size);
    const int64_t least = std::max({size / kMostParts, kValuesPerSum * margins, int64_t{1} << 16});
    const int64_t stride = (least + kBlock - 1) / kBlock * kBlock;
    for (int64_t begin = 0; begin < size; begin += stride) {
      parts.add_whole(i, begin, std::min(stride, size - begin));
      sums.emplace_back(margins);
    }
  }
  parts.run(executor, [&](const Chunk& part, int64_t index) {
    add_margins<T>(shared, table, part, sums[index].data());
  });
  for (size_t first = 0, next; first < sums.size(); first = next) {
    std::vector<double>& total = sums[first];
    for (next = first + 1; next < sums.size() && parts.all()[next].begin; ++next) {
      for (size_t k = 0; k < total.size(); ++k) total[k] += sums[next][k];
    }
    result = std::copy(total.begin(), total.end(), result);
  }
}

template <class T>
void tabulate(const Table& table, const Buffer& buffer, Executor executor) {
  const Shared shared(table.terms);
  T* result = static_cast<T*>(buffer.data);
  if (buffer.size) result[buffer.size - 1] = 0;  // the bindings round its size up to an even one
  table.rows ? tabulate_margins(shared, table, result, executor)
             : tabulate_elements(shared, result, executor);
}

}  // namespace

void tabulate_dense(const Table& table, const Buffer& result, Executor executor) {
  (result.dtype == DType::kFloat64 ? tabulate<double> : tabulate<float>)(table, result, executor);
}

void sum_dense(const Update& call, const Buffer& result, Executor executor) {
  const Shared shared(call);
  const Buffer& steps = call.control.steps;
  Chunks chunks;
  for (size_t i = 0; i < call.targets.size(); ++i) {
    const Target& target = call.targets[i];
    if (takes_step(call, target)) chunks.add(i, target.gradient.values.size);
  }
  std::vector<std::array<double, kMaxSums>> parts(chunks.all().size());
  chunks.run(executor, [&](const Chunk& chunk, int64_t index) {
    std::array<double, kMaxSums> own{};  // local, to avoid false sharing between threads
    const bool is_double = call.targets[chunk.item].weights.dtype == DType::kFloat64;
    (is_double ? sum_chunk<double> : sum_chunk<float>)(shared, chunk, own.data());
    parts[index] = own;
  });

  std::vector<double> sums(result.size);
  for (size_t index = 0; index < parts.size(); ++index) {
    const int64_t variable = call.targets[chunks.all()[index].item].variable;
    for (size_t k = 0; k < call.trace.elements.outputs.size(); ++k) {
      sums[k * steps.size + variable] += parts[index][k];
    }
  }
  if (result.dtype == DType::kFloat64) {
    convert(sums.data(), result.size, static_cast<double*>(result.data));
  } else {
    convert(sums.data(), result.size, static_cast<float*>(result.data));
  }
}

void update_dense(const Update& update, Executor executor) {
  static_assert(Chunks::kValuesPerChunk % kBlock == 0 && kBlock % int8::kBlock == 0);
  const Shared shared(update);
  Chunks chunks;
  for (size_t i = 0; i < update.targets.size(); ++i) {
    const Target& target = update.targets[i];
    const bool moves = takes_step(update, target) && (target.master || target.gradient.values.size);
    if (moves || !shared.wrappers.empty()) chunks.add(i, target.weights.size);
  }
  chunks.run(executor, [&](const Chunk& chunk, int64_t) {
    const bool is_double = update.targets[chunk.item].weights.dtype == DType::kFloat64;
    is_double ? update_chunk<double>(shared, chunk) : update_chunk<float>(shared, chunk);
  });
}

}  // namespace ko::cpu
