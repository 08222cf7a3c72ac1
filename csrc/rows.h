// Which of an alignment's rows a training sample takes beside the query.
//
// The last two choices work on a random pool a few times as large as the sample, and on the sample's own columns. So
// their cost follows the sample, however deep the alignment is, and nothing needs to be worked out beforehand.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "helpers.h"

namespace rows {

enum Choice { kFirst, kRandom, kWeighted, kDiverse };

constexpr int64_t kWeightedPool = 8;  // times the rows wanted
constexpr int64_t kReferences = 64;   // the rows of the pool that each is compared with
constexpr double kNeighbourIdentity = 0.8;
constexpr int64_t kDiversePool = 4;
constexpr int64_t kDiverseGroup = 64;  // rows that are chosen against each other

// The same columns of every row of a stored alignment.
template <class T>
struct Crop {
  const T* stored;
  int64_t width;
  int64_t start;
  int64_t columns;

  const T* row(int64_t number) const { return stored + (number == 0 ? 0 : number * width + 1) + start; }

  int64_t count_same(int64_t one, int64_t other) const {
    const T* a = row(one);
    const T* b = row(other);
    int64_t same = 0;
    for (int64_t begin = 0; begin < columns; begin += 240) {
      const int64_t end = std::min(columns, begin + 240);
      uint8_t part = 0;  // a byte, so that the compiler sums a whole vector at a time
      for (int64_t c = begin; c < end; ++c) part += a[c] == b[c];
      same += part;
    }
    return same;
  }
};

// Without replacement, each row by 1 over its neighbours in the pool (Efraimidis and Spirakis 2006).
template <class T>
void draw_weighted(const Crop<T>& crop, std::vector<int64_t>& pool, int64_t count, Random& random) {
  const int64_t size = pool.size();
  const int64_t references = std::min(size, kReferences);
  std::vector<std::pair<double, int64_t>> arrivals;
  for (int64_t i = 0; i < size; ++i) {
    int64_t hits = 0;
    for (int64_t j = 0; j < references; ++j) {
      hits += j != i && crop.count_same(pool[i], pool[j]) >= kNeighbourIdentity * crop.columns;
    }
    const double neighbours = 1 + hits * static_cast<double>(size) / references;
    const double uniform = (random.below(int64_t{1} << 52) + 0.5) / (int64_t{1} << 52);
    arrivals.emplace_back(-std::log(uniform) * neighbours, pool[i]);
  }
  std::partial_sort(arrivals.begin(), arrivals.begin() + count, arrivals.end());
  for (int64_t i = 0; i < count; ++i) pool[i] = arrivals[i].second;
}

// One by one, the row that is least like the query and those chosen before it.
template <class T>
void pick_diverse(const Crop<T>& crop, std::vector<int64_t>& pool, int64_t count) {
  const int64_t size = pool.size();
  std::vector<int64_t> chosen;
  for (int64_t done = 0; done < count; done += kDiverseGroup) {
    const int64_t wanted = std::min(kDiverseGroup, count - done);
    std::vector<std::pair<int64_t, int64_t>> candidates;  // the likeness so far, and the row
    for (int64_t i = size * done / count; i < size * (done + wanted) / count; ++i) candidates.emplace_back(0, pool[i]);
    int64_t latest = 0;
    for (int64_t pick = 0; pick < wanted; ++pick) {
      for (auto& [likeness, row] : candidates) likeness += crop.count_same(row, latest);
      const auto best = std::min_element(candidates.begin(), candidates.end());
      latest = best->second;
      chosen.push_back(latest);
      candidates.erase(best);
    }
  }
  pool = std::move(chosen);
}

// The numbers of `count` rows below the query come first in the result.
template <class T>
std::vector<int64_t> choose(const Crop<T>& crop, int64_t depth, int64_t count, int choice, Random& random) {
  std::vector<int64_t> others(choice == kFirst ? count : depth - 1);
  std::iota(others.begin(), others.end(), 1);
  if (choice == kFirst) return others;
  const int64_t times = choice == kWeighted ? kWeightedPool : choice == kDiverse ? kDiversePool : 1;
  const int64_t pool = std::min(depth - 1, times * count);
  random.choose(others, pool);
  others.resize(pool);
  if (pool == count) return others;
  if (choice == kWeighted) draw_weighted(crop, others, count, random);
  if (choice == kDiverse) pick_diverse(crop, others, count);
  return others;
}

}  // namespace rows
