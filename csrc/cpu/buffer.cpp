#include "cpu/buffer.h"

#include <algorithm>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace fastrbm::cpu {
namespace {

constexpr size_t kMostKept = 64 << 20;  // in all, by one thread
constexpr int kMostBlocks = 128;

constexpr size_t kHugePage = 2 << 20;

bool is_huge(size_t bytes) { return bytes >= 2 * kHugePage; }
std::align_val_t alignment_of(size_t bytes) {
  return std::align_val_t(is_huge(bytes) ? kHugePage : 64);
}

// Released blocks, oldest first. One is reused only for its exact size, so that a sanitizer still
// sees an overrun.
class Shelf {
 public:
  ~Shelf() {
    while (count_ > 0) drop_oldest();
  }

  void* take(size_t bytes) {
    for (int i = count_ - 1; i >= 0; --i) {
      if (blocks_[i].bytes == bytes) return remove(i);
    }
    return nullptr;
  }

  void put(void* data, size_t bytes) {
    while (count_ == kMostBlocks || total_ + bytes > kMostKept) drop_oldest();
    blocks_[count_++] = {data, bytes};
    total_ += bytes;
  }

 private:
  void* remove(int index) {
    void* data = blocks_[index].data;
    total_ -= blocks_[index].bytes;
    std::copy(blocks_ + index + 1, blocks_ + count_--, blocks_ + index);
    return data;
  }

  void drop_oldest() {
    const std::align_val_t alignment = alignment_of(blocks_[0].bytes);
    ::operator delete(remove(0), alignment);
  }

  struct {
    void* data;
    size_t bytes;
  } blocks_[kMostBlocks];
  int count_ = 0;
  size_t total_ = 0;
};

thread_local Shelf shelf;

bool is_kept(size_t bytes) { return bytes <= kMostKept / 2; }

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) noexcept {
#if defined(MADV_HUGEPAGE)
  if (is_huge(bytes) && std::align(kHugePage, kHugePage, block, bytes))
    madvise(block, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void* acquire(size_t bytes) noexcept {
  if (void* kept = is_kept(bytes) ? shelf.take(bytes) : nullptr) return kept;
  void* data = ::operator new(bytes, alignment_of(bytes), std::nothrow);
  if (data) prefer_huge_pages(data, bytes);
  return data;
}

void release(void* block, size_t bytes) noexcept {
  if (is_kept(bytes)) return shelf.put(block, bytes);
  ::operator delete(block, alignment_of(bytes));
}

}  // namespace fastrbm::cpu
