// Aligned, uninitialised scratch memory.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace fastrbm::cpu {

// Returns 64-byte aligned memory, or null. Each thread keeps the blocks that it released last for
// its next call, as aligned allocation and fresh pages can take longer than a sweep.
void* acquire(size_t bytes) noexcept;
void release(void* block, size_t bytes) noexcept;

// Asks for huge pages under a large block that is about to be filled. Fresh small ones take longer
// to map than to fill.
void prefer_huge_pages(void* block, size_t bytes) noexcept;

template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count) : Buffer(count, std::nothrow) {
    if (!data_) throw std::bad_alloc();
  }
  // Empty if there is no memory.
  Buffer(int64_t count, std::nothrow_t)
      : data_(static_cast<T*>(acquire(sizeof(T) * size_t(count))), {sizeof(T) * size_t(count)}) {}

  T* at(int64_t index) const { return data_ ? data_.get() + index : nullptr; }

 private:
  struct Release {
    size_t bytes;
    void operator()(T* data) const { release(data, bytes); }
  };
  std::unique_ptr<T, Release> data_;
};

}  // namespace fastrbm::cpu
