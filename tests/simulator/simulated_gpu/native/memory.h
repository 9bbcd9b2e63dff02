// Device memory and pinned memory. Both are host memory, with a count of bytes and a history of uses.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

#include "streams.h"

namespace simulated_gpu {

struct Block {
  c10::Storage host;
  c10::Device device;
  History history;
};

inline void release(void* block);

inline History* history_of(const c10::DataPtr& data) {
  Block* block = data.cast_context<Block>(&release);
  return block ? &block->history : nullptr;
}

inline c10::Storage host_storage(size_t bytes) {
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator());
}

class DeviceMemory final : public c10::DeviceAllocator {
 public:
  size_t capacity = 0;

  c10::DataPtr allocate(size_t bytes) override {
    c10::Device device(c10::kCUDA, current_device);
    check_room(bytes, device);  // before the host is asked for more than it has
    return adopt(host_storage(bytes), device);
  }

  // Makes what a CPU kernel has allocated device memory, without a copy.
  c10::DataPtr adopt(c10::Storage host, c10::Device device) {
    if (!host.nbytes()) return {nullptr, device};
    check_room(host.nbytes(), device);
    count(device, rounded(host.nbytes()));
    auto* block = new Block{std::move(host), device, {}};
    timeline.allocated(block->history, current_key(device));
    return {block->host.mutable_data(), block, &release, device};
  }

  // Memory that `record_stream` has tied to another stream stays taken until that stream is known to have caught up.
  // The host may be any distance ahead of the card, so that is when the host has waited for it.
  void forget(const Block& block) {
    timeline.freed(block.history);
    Clock unfinished = timeline.mark_recorded(block.history);
    int64_t bytes = rounded(block.host.nbytes());
    std::lock_guard lock(mutex_);
    Counts& counts = of(block.device.index());
    counts.bytes.decrease(bytes);
    counts.blocks.decrease(1);
    if (unfinished.empty()) counts.active.decrease(bytes);
    else counts.held_back.emplace_back(unfinished, bytes);
  }

  // torch's own peaks are reset by whoever measures, so this one is kept apart.
  int64_t highest() {
    std::lock_guard lock(mutex_);
    return highest_;
  }

  // Nothing is cached, so what is reserved is what is active.
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    const Counts& counts = of(index);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation[0] = stats.active[0] = stats.segment[0] = counts.blocks;
    stats.allocated_bytes[0] = stats.requested_bytes[0] = counts.bytes;
    stats.active_bytes[0] = stats.reserved_bytes[0] = counts.active;
    stats.num_ooms = counts.failures;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    Counts& counts = of(index);
    for (auto* stat : {&counts.bytes, &counts.active, &counts.blocks}) stat->reset_peak();
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    Counts& counts = of(index);
    for (auto* stat : {&counts.bytes, &counts.active, &counts.blocks}) stat->reset_accumulated();
    counts.failures = 0;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    return {capacity - of(index).bytes.current, capacity};
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (History* history = history_of(data)) timeline.record_stream(*history, key_of(stream));
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  struct Counts {
    c10::CachingAllocator::Stat bytes, active, blocks;
    std::vector<std::pair<Clock, int64_t>> held_back;
    int64_t failures = 0;
  };

  static int64_t rounded(size_t bytes) { return (bytes + 511) / 512 * 512; }  // as CUDA's caching allocator does

  // Up to date: without what was held back for work that has ended since.
  Counts& of(c10::DeviceIndex index) {
    Counts& counts = counts_[resolved({c10::kCUDA, index}).index()];
    std::erase_if(counts.held_back, [&](const auto& held) {
      bool ended = timeline.host_has_seen(held.first);
      if (ended) counts.active.decrease(held.second);
      return ended;
    });
    return counts;
  }

  void check_room(size_t bytes, c10::Device device) {
    using c10::CachingAllocator::format_size;
    std::lock_guard lock(mutex_);
    Counts& counts = of(device.index());
    size_t wanted = rounded(bytes), used = counts.bytes.current;
    bool fits = used + wanted <= capacity;
    counts.failures += !fits;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ",
                     format_size(wanted), ". GPU ", int(device.index()), " has a total capacity of ",
                     format_size(capacity), " of which ", format_size(capacity - used), " is free.");
  }

  void count(c10::Device device, int64_t bytes) {
    std::lock_guard lock(mutex_);
    Counts& counts = of(device.index());
    counts.bytes.increase(bytes);
    counts.active.increase(bytes);
    counts.blocks.increase(1);
    highest_ = std::max(highest_, counts.active.current);
  }

  std::mutex mutex_;
  Counts counts_[MOST_DEVICES];
  int64_t highest_ = 0;
};

// torch keeps freed pinned memory until its copies have ended, so freeing it is never a race.
class PinnedMemory final : public at::HostAllocator {
 public:
  size_t limit = SIZE_MAX;  // what the system lets this process lock

  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, c10::kCPU};
    std::lock_guard lock(mutex_);
    TORCH_CHECK(locked_ + bytes <= limit, "CUDA error: out of memory");
    locked_ += bytes;
    auto* block = new Block{host_storage(bytes), c10::kCPU, {}};
    starts_.insert(block->host.data());
    return {block->host.mutable_data(), block, &release, c10::kCPU};
  }

  void forget(const Block& block) {
    std::lock_guard lock(mutex_);
    starts_.erase(block.host.data());
    locked_ -= block.host.nbytes();
  }

  bool holds(const void* start) {
    std::lock_guard lock(mutex_);
    return starts_.contains(start);
  }

  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  std::mutex mutex_;
  std::set<const void*> starts_;
  size_t locked_ = 0;
};

inline DeviceMemory& device_memory = *new DeviceMemory;
inline PinnedMemory& pinned_memory = *new PinnedMemory;

inline void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  block->device.is_cuda() ? device_memory.forget(*block) : pinned_memory.forget(*block);
}

inline void Guard::recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const {
  device_memory.recordStream(data, stream);
}

}  // namespace simulated_gpu
