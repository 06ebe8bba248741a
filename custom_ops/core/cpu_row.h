// One row of a table, on the CPU. keras_opt/_kernels/native/row_printing.py generates a rule's code
// against this interface. That code is compiled with this file, so keep the includes light.
#pragma once

#include "control.h"
#include "cpu_loop.h"

namespace ko::cpu {

template <class T>
struct Row {
  T* w;  // in the compute type
  const T* g;
  int64_t width, id;
  const Slot* slots;

  T* elements(int k) const { return static_cast<T*>(slots[k].data) + id * width; }
  T number(int k) const { return static_cast<const T*>(slots[k].data)[id]; }
  void set_number(int k, T value) const { static_cast<T*>(slots[k].data)[id] = value; }
  int64_t clock(int k) const { return integer_at(slots[k].data, slots[k].dtype, id); }

  // A clock is a row's integer slot. Most do not change, so skip the store that would dirty their
  // cache line.
  void set_clock(int k, int64_t t) const {
    if (t != clock(k)) set_integer(slots[k].data, slots[k].dtype, id, t);
  }

  template <class Body>
  KO_INLINE void each(const Body& body) const {
    KO_SIMD
    for (int64_t j = 0; j < width; ++j) body(j);
  }

  template <class Term>
  KO_INLINE T sum(const Term& term) const {
    return sum_in_lanes<T, 16>(width, term);
  }
};

template <class T>
using RowLoop = void (*)(const Row<T>& row, const double* numbers);

}  // namespace ko::cpu
