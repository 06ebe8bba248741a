// The pooled lookup of all features. It also writes each id's entry of the sparse gradient.
#include "cpu_merge.h"

namespace ko::cpu {
namespace {

// Where each bag of a jagged feature starts, and where the last ends. A negative length counts as
// 0, and no bag reaches past the values.
std::vector<int32_t> starts_of(const Feature& feature, Problem& problem) {
  std::vector<int32_t> starts(feature.bags + 1);
  for (int64_t bag = 0; bag < feature.bags; ++bag) {
    const int64_t length = integer_at(feature.lengths.data, feature.lengths.dtype, bag);
    const int64_t room = feature.ids.size - starts[bag];
    if ((length < 0 || length > room) && !problem.check) {
      problem = problem_of(feature.length_check, length);
    }
    starts[bag + 1] = starts[bag] + std::clamp<int64_t>(length, 0, room);
  }
  return starts;
}

// One chunk of a feature's bags.
template <class T>
class Pooling {
 public:
  Pooling(const Feature& feature, const std::vector<int32_t>& starts, const Chunk& chunk)
      : feature_(feature),
        starts_(starts),
        chunk_(chunk),
        terms_(new Term[start(chunk.end) - start(chunk.begin) + 1]) {}

  // Lists the rows to add. Padding is unpredictable, so the loop avoids branching on an id.
  template <class Id>
  Problem list_terms() {
    const Feature feature = feature_;  // a local copy, which the stores below cannot alias
    const Id* const ids = static_cast<const Id*>(feature.ids.data);
    int64_t count = 0;
    bool has_bad_id = false;
    for (int64_t bag = chunk_.begin; bag < chunk_.end; ++bag) {
      const int64_t begin = start(bag), end = start(bag + 1);
      const int32_t source = bag * feature.slots + feature.slot;
      const T factor = feature.factor<T>(begin, end);
      for (int64_t i = begin; i < end; ++i) {
        const T scale = feature.weight<T>(i) * factor;
        terms_[count] = {static_cast<int32_t>(ids[i]), source, scale};
        count += feature.reads(ids[i]);
        has_bad_id |= !feature.is_inside(ids[i]) & feature.counts(ids[i]);
        if (!feature.trained_ids) continue;
        feature.trained_ids[i] = feature.trained_id(ids[i]);
        feature.sources[i] = source;
        if (feature.scales) static_cast<T*>(feature.scales)[i] = scale;
      }
    }
    count_ = count;
    if (!has_bad_id || !feature.id_check) return {};
    const Id* bad = std::find_if(ids + start(chunk_.begin), ids + start(chunk_.end), [&](Id id) {
      return !feature.is_inside(id) && feature.counts(id);
    });
    return problem_of(feature.id_check, *bad);
  }

  template <class Conversions>
  void add_rows() const {
    with_width(feature_.width, [&](auto width) { add_rows<Conversions>(width); });
  }

 private:
  struct Term {
    int32_t id, source;
    T scale;
  };

  // How many rows ahead to prefetch. Rows are scattered over the table, so most miss the cache.
  static constexpr int64_t kRowsAhead = 24;

  int64_t start(int64_t bag) const {
    return feature_.is_jagged() ? starts_[bag] : bag * feature_.bag_size;
  }

  template <class Conversions, class Width>
  void add_rows(Width known_width) const {
    const int64_t width = known_width;
    const Buffer table = feature_.table;
    T* const pooled = static_cast<T*>(feature_.pooled);
    for (int64_t bag = chunk_.begin; bag < chunk_.end; ++bag) {
      std::fill_n(pooled + (bag * feature_.slots + feature_.slot) * width, width, T{0});
    }
    const int64_t row_bytes = width * size_of(table.dtype);
    RowScratch<T> scratch(width);
    for (int64_t k = -kRowsAhead; k < count_; ++k) {
      if (k + kRowsAhead < count_) {
        prefetch(static_cast<const char*>(table.data) + terms_[k + kRowsAhead].id * row_bytes,
                 std::min(row_bytes, MergedRows::kPrefetchBytes));
      }
      if (k < 0) continue;
      const Term term = terms_[k];
      const T* row =
          widened<Conversions>(table.data, table.dtype, term.id * width, width, scratch.first());
      T* const sum = pooled + term.source * width;
      KO_SIMD
      for (int64_t j = 0; j < width; ++j) sum[j] += term.scale * row[j];
    }
  }

  const Feature& feature_;
  const std::vector<int32_t>& starts_;
  const Chunk& chunk_;
  const std::unique_ptr<Term[]> terms_;
  int64_t count_ = 0;
};

template <class T>
Problem pool(const Feature& feature, const std::vector<int32_t>& starts, const Chunk& chunk) {
  Pooling<T> pooling(feature, starts, chunk);
  const Problem problem = feature.ids.dtype == DType::kInt64
                              ? pooling.template list_terms<int64_t>()
                              : pooling.template list_terms<int32_t>();
  vectorized([&](auto conversions) { pooling.template add_rows<decltype(conversions)>(); });
  return problem;
}

}  // namespace

void look_up(const Lookup& lookup, Executor executor) {
  const std::vector<Feature>& features = lookup.features;
  std::vector<std::vector<int32_t>> starts(features.size());
  Problem problem{};
  Chunks chunks;
  for (size_t k = 0; k < features.size(); ++k) {
    const Feature& feature = features[k];
    if (feature.is_jagged()) starts[k] = starts_of(feature, problem);
    const int64_t used = feature.is_jagged() ? starts[k].back() : feature.ids.size;
    const bool is_double = feature.table.dtype == DType::kFloat64;
    for (int64_t i = used; feature.trained_ids && i < feature.ids.size; ++i) {
      is_double ? feature.leave_out<double>(i) : feature.leave_out<float>(i);
    }
    if (feature.bags) chunks.add(k, feature.bags, (used / feature.bags + 1) * feature.width);
  }

  std::vector<Problem> problems(chunks.all().size());
  chunks.run(executor, [&](const Chunk& chunk, int64_t index) {
    const Feature& feature = features[chunk.item];
    const bool is_double = feature.table.dtype == DType::kFloat64;
    problems[index] = (is_double ? pool<double> : pool<float>)(feature, starts[chunk.item], chunk);
  });
  for (const Problem& each : problems) problem = problem.check ? problem : each;
  *lookup.problem = problem;
}

}  // namespace ko::cpu
