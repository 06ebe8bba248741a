// Reads a call's numbers and buffers one by one. Bad input throws std::invalid_argument.
#pragma once

#include <stdexcept>
#include <string>

#include "api.h"

namespace ko {

inline void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

template <class T>
class Queue {
 public:
  Queue(Span<T> items, const char* name) : items_(items), name_(name) {}

  bool empty() const { return taken_ == items_.size; }
  const T* position() const { return items_.data + taken_; }

  const T& take() {
    if (empty()) throw std::invalid_argument(std::string("too few ") + name_);
    return items_.data[taken_++];
  }

  void finish() const {
    if (!empty()) throw std::invalid_argument(std::string("too many ") + name_);
  }

 private:
  Span<T> items_;
  const char* name_;
  int64_t taken_ = 0;
};

inline int64_t take_integer(Queue<double>& program, int64_t lowest, int64_t highest) {
  const double value = program.take();
  require(value >= lowest && value <= highest, "a number of the program is out of range");
  return static_cast<int64_t>(value);
}

template <class Enum>
Enum take_choice(Queue<double>& program, Enum last) {
  return static_cast<Enum>(take_integer(program, 0, static_cast<int64_t>(last)));
}

}  // namespace ko
