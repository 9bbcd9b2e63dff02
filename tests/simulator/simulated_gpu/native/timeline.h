// Which work is ordered after which, by vector clocks. Work runs at once; only its order on a card is kept here.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <vector>

namespace simulated_gpu {

constexpr int MOST_DEVICES = 64;
constexpr int64_t HOST = -1;

using StreamKey = int64_t;                    // the stream's number * MOST_DEVICES + its device, or HOST
using Clock = std::map<StreamKey, uint64_t>;  // how many launches of each stream are known to come before

enum Action : int { READ, WRITE, BEFORE_ALLOCATION, BEFORE_FREE };  // report.py has a text for each

struct Use {
  const char* name;
  StreamKey stream;
  uint64_t tick;
  size_t low, high;
  Action action;
  int line;
};

// The uses of one allocation that may still be running.
struct History {
  StreamKey owner = HOST;
  std::set<StreamKey> recorded;  // by record_stream
  std::vector<Use> uses;
};

struct Touch {
  History* history;
  size_t low, high;
  bool writes;
};

// Python's callbacks. They take the interpreter's lock, so they are never called under ours.
struct Listener {
  int (*source_line)() = [] { return 0; };
  void (*waited)() = [] {};
  void (*raced)(const Use*, const Use*) = [](const Use*, const Use*) {};
};
inline Listener listener;

class Timeline {
 public:
  // One operator, on a stream or on the host.
  void run(StreamKey stream, const char* name, const std::vector<Touch>& touches) {
    int line = listener.source_line();
    std::vector<std::pair<Use, Use>> races;
    {
      std::lock_guard lock(mutex_);
      Clock& now = clock(stream);
      uint64_t tick = stream == HOST ? 0 : ++now[stream];
      operations_ += stream != HOST;
      for (const Touch& touch : touches) {
        Use use{name, stream, tick, touch.low, touch.high, touch.writes ? WRITE : READ, line};
        std::vector<Use>& uses = touch.history->uses;
        for (const Use& earlier : uses)
          if (conflict(earlier, use) && !covers(now, earlier)) races.emplace_back(earlier, use);
        auto spent = [&](const Use& old) { return covers(host_, old) || (covers(now, old) && hides(use, old)); };
        std::erase_if(uses, spent);
        if (stream != HOST) uses.push_back(use);  // the host's own use comes before all that it launches later
      }
    }
    for (const auto& [earlier, later] : races) listener.raced(&earlier, &later);
  }

  Clock mark(StreamKey stream) {
    std::lock_guard lock(mutex_);
    return clock(stream);
  }

  Clock mark_device(int device) {
    std::lock_guard lock(mutex_);
    Clock all;
    for (const auto& [stream, each] : streams_)
      if (stream % MOST_DEVICES == device) join(all, each);
    return all;
  }

  void follow(StreamKey stream, const Clock& mark) {
    std::lock_guard lock(mutex_);
    join(clock(stream), mark);
  }

  void host_waits_for(const Clock& mark) {
    follow(HOST, mark);
    listener.waited();
  }

  bool host_has_seen(const Clock& mark) {
    std::lock_guard lock(mutex_);
    return std::ranges::all_of(mark, [&](const auto& entry) { return ticks(host_, entry.first) >= entry.second; });
  }

  // The caching allocator hands a stream what was freed on it, without waiting. So new memory may still be in use.
  void allocated(History& history, StreamKey stream) {
    std::lock_guard lock(mutex_);
    std::vector<Use>& left = left_behind_[stream];
    std::erase_if(left, [&, &now = clock(stream)](const Use& use) { return covers(now, use); });
    history.owner = stream;
    history.uses = left;
    history.uses.push_back({"", stream, last_free_[stream], 0, SIZE_MAX, BEFORE_ALLOCATION, 0});
  }

  void freed(const History& history) {
    std::lock_guard lock(mutex_);
    const Clock& now = clock(history.owner);
    last_free_[history.owner] = ticks(now, history.owner);
    std::vector<Use>& left = left_behind_[history.owner];
    for (const Use& use : history.uses) {
      if (use.action > WRITE || covers(now, use) || history.recorded.contains(use.stream)) continue;
      std::erase_if(left, [&](const Use& old) { return old.stream == use.stream && old.tick <= use.tick; });
      left.push_back({use.name, use.stream, use.tick, 0, SIZE_MAX, BEFORE_FREE, use.line});
    }
  }

  void record_stream(History& history, StreamKey stream) {
    std::lock_guard lock(mutex_);
    history.recorded.insert(stream);
  }

  // All work so far on the streams that `record_stream` named, but for the memory's own.
  Clock mark_recorded(const History& history) {
    std::lock_guard lock(mutex_);
    Clock mark;
    for (StreamKey stream : history.recorded)
      if (stream != history.owner) mark[stream] = ticks(clock(stream), stream);
    return mark;
  }

  int64_t operations() {
    std::lock_guard lock(mutex_);
    return operations_;
  }

 private:
  static uint64_t ticks(const Clock& clock, StreamKey stream) {
    auto found = clock.find(stream);
    return found == clock.end() ? 0 : found->second;
  }

  static bool covers(const Clock& clock, const Use& use) { return ticks(clock, use.stream) >= use.tick; }

  static bool conflict(const Use& a, const Use& b) {
    return (a.action != READ || b.action != READ) && a.low < b.high && b.low < a.high;
  }

  // Whatever would conflict with `old` also conflicts with `use`.
  static bool hides(const Use& use, const Use& old) {
    return use.low <= old.low && old.high <= use.high && (use.action == WRITE || old.action == READ);
  }

  static void join(Clock& into, const Clock& other) {
    for (const auto& [stream, tick] : other) into[stream] = std::max(into[stream], tick);
  }

  // What is launched now comes after all that the host has seen end.
  Clock& clock(StreamKey stream) {
    if (stream == HOST) return host_;
    join(streams_[stream], host_);
    return streams_[stream];
  }

  std::mutex mutex_;
  Clock host_;
  std::map<StreamKey, Clock> streams_;
  std::map<StreamKey, uint64_t> last_free_;
  std::map<StreamKey, std::vector<Use>> left_behind_;
  int64_t operations_ = 0;
};

inline Timeline& timeline = *new Timeline;  // never destroyed, since tensors are freed until the very end

}  // namespace simulated_gpu
