// Aligned, uninitialised scratch memory.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace fastrbm::cpu {

template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count)
      : data_(static_cast<T*>(::operator new(sizeof(T) * size_t(count), kAlignment))) {}
  // Empty if there is no memory.
  Buffer(int64_t count, std::nothrow_t)
      : data_(
            static_cast<T*>(::operator new(sizeof(T) * size_t(count), kAlignment, std::nothrow))) {}

  T* at(int64_t index) const { return data_ ? data_.get() + index : nullptr; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Release> data_;
};

}  // namespace fastrbm::cpu
