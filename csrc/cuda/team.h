// How the blocks of a team hand each other their tiles.
//
// A barrier of a cluster flushes L1 and stops every group. So samplers post their tiles instead,
// and a warp waits only for its own group's. No message is overwritten while it is read: the next
// one depends on the tile that each reader goes on to post.
#pragma once

#include "cuda/products.h"

namespace fastrbm::cuda {

// A tile of a layer, and how many of its block's own come before it.
struct Tile {
  int layer, number, in_block;
};

// Calls visit(tile) for this warp's tiles of the layers `lowest`, `lowest + 2` and so on.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Problem& problem, const Worker& worker,
                                              int lowest, Visit visit) {
#pragma unroll 1
  for (int index = lowest; index < problem.n_layers; index += 2) {
#pragma unroll 1
    for (int i = worker.turn(lowest); i * problem.team + worker.rank < problem.layers[index].tiles;
         i += worker.warps) {
      visit(Tile{index, i * problem.team + worker.rank, i});
    }
  }
}

class Team {
 public:
  __device__ __forceinline__ Team(const Problem& problem, const Worker& worker)
      : problem_(problem),
        group_(worker.group * problem.group_fragments),
        lane_(worker.lane),
        leads_(worker.lane > 0 ? 0 : (worker.turn(1) == 0) | (worker.turn(0) == 0) << 1) {
    if (worker.warp == 0 && worker.lane < kChains) header().spoiled[worker.lane] = 0;
    if (leads_ & 1) {
      header().fractional = 0;
      for (int parity = 0; parity < 2 && problem.team > 1; ++parity) {
        open_mailbox(header().mailboxes + parity);
        expect_mail(header().mailboxes + parity, problem.mail_bytes[parity]);
      }
    }
    sync();  // A block's shared memory may be written only once that block is running.
  }

  __device__ __forceinline__ Header& header() const {
    return *reinterpret_cast<Header*>(shared_memory() + group_);
  }

  __device__ __forceinline__ Fragment* message(const Layer& layer) const {
    return shared_memory() + group_ + layer.message_offset;
  }

  // Where tempering has a double for each of the group's warps and chains.
  __device__ __forceinline__ double* gains() const {
    return reinterpret_cast<double*>(shared_memory() + group_ + problem_.gains_offset);
  }

  __device__ __forceinline__ void sync() const {
    if (problem_.team > 1) {
      sync_cluster();
    } else {
      __syncthreads();
    }
  }

  // From here on, each half-sweep must send all its tiles, and the next must receive them.
  __device__ __forceinline__ void use_mail() { mails_ = problem_.team > 1; }

  __device__ __forceinline__ void end_half() {
    due_ = mails_;
    if (!mails_) sync();
  }

  // Waits for the messages of the layers with this parity.
  __device__ __forceinline__ void receive(int parity) {
    if (!due_) return;
    await_mail(header().mailboxes + parity, phases_ >> parity & 1);
    if (leads_ >> parity & 1) expect_mail(header().mailboxes + parity, problem_.mail_bytes[parity]);
    phases_ ^= 1 << parity;
    due_ = false;
  }

  // Sets one of the header's flags in every block. They see it after the next `sync`.
  __device__ __forceinline__ void raise(int& flag) const {
#pragma unroll 1
    for (int rank = 0; rank < problem_.team; ++rank) report(of_block(&flag, rank), 1);
  }

  // Sends a lane's byte of a tile of bits. Two lanes serve each block.
  __device__ __forceinline__ void send_bits(Tile tile, uint32_t byte) const {
    const int lane = lane_;
    uint32_t word = byte << 8 * (lane % 4);
    word |= __shfl_xor_sync(0xFFFFFFFF, word, 1);
    word |= __shfl_xor_sync(0xFFFFFFFF, word, 2);
    Fragment half;
    FASTRBM_UNROLL
    for (int i = 0; i < 4; ++i)
      half.pairs[i] = __shfl_sync(0xFFFFFFFF, word, lane % 2 * 16 + 4 * i);
    __syncwarp();
    Fragment* own = message(problem_.layers[tile.layer]) + tile.number * kBitFragments + lane % 2;
    if (lane / 2 < problem_.readers[tile.layer % 2]) deliver(own, half, tile.layer % 2, lane / 2);
  }

  __device__ __forceinline__ void send_terms(Tile tile, Values& values) const {
    Fragment* own = message(problem_.layers[tile.layer]) + tile.number * problem_.terms * kWarp;
    for (int term = 0; term < problem_.terms; ++term) {
      const Fragment fragment = take_term(values);
      for (int rank = 0; rank < problem_.readers[tile.layer % 2]; ++rank) {
        deliver(own + term * kWarp + lane_, fragment, tile.layer % 2, rank);
      }
    }
  }

 private:
  template <class T>
  __device__ __forceinline__ T* of_block(T* own, int rank) const {
    return problem_.team > 1 ? in_block(own, rank) : own;
  }

  __device__ __forceinline__ void deliver(Fragment* own, const Fragment& fragment, int parity,
                                          int rank) const {
    if (mails_) {
      post(own, fragment, header().mailboxes + parity, rank);
    } else {
      *of_block(own, rank) = fragment;
    }
  }

  const Problem& problem_;
  int group_, lane_;
  int leads_;  // by parity, whether this thread is the first to read those messages
  uint32_t phases_ = 0;
  bool mails_ = false, due_ = false;
};

}  // namespace fastrbm::cuda
