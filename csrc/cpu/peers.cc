// The meeting of a program's devices after each launch.
#include "cpu/peers.h"

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

namespace jaxkern::cpu {
namespace {

// The second is for devices that are sure to come, and is less than XLA gives a collective.
constexpr std::chrono::seconds kPatience(1), kLongPatience(20);

struct Meeting {
  int64_t arrived = 0;
  ffi::Error fault = ffi::Error::Success();
  bool is_over = false;
};

// What all call sites share. Its lock also guards them and their meetings.
struct Executions {
  std::mutex mutex;
  std::condition_variable changed;
  std::multiset<int64_t> interpreting;
  std::optional<int64_t> diverged;  // So an execution runs out of patience once, not at each site.
};

Executions& executions = *new Executions;  // A waiting thread may outlive `main`.

void Settle(ffi::Promise promise, const ffi::Error& fault) {
  fault.failure() ? promise.SetError(fault) : promise.SetAvailable();
}

// XLA may now abort the process before Python can raise the fault.
void Announce(const ffi::Error& fault) {
  if (fault.failure()) std::fprintf(stderr, "%s\n", fault.message().c_str());
}

}  // namespace

struct Peers::Site {
  // Counts a device in, and returns its meeting.
  std::shared_ptr<Meeting> Arrive(int64_t run, const ffi::Error& fault) {
    std::lock_guard lock(executions.mutex);
    executions.interpreting.erase(executions.interpreting.find(run));
    std::shared_ptr<Meeting> meeting =
        meetings.try_emplace(run, std::make_shared<Meeting>()).first->second;
    if (!meeting->fault.failure()) meeting->fault = fault;
    diverges |= executions.diverged == run;
    if (++meeting->arrived == count || diverges) End(run, *meeting);
    return meeting;
  }

  void Wait(int64_t run, Meeting& meeting) {
    std::unique_lock lock(executions.mutex);
    auto has_news = [&] { return meeting.is_over || executions.interpreting.contains(run); };
    while (!meeting.is_over) {
      if (executions.interpreting.contains(run)) {
        executions.changed.wait_for(lock, patience, [&] { return meeting.is_over; });
      } else if (!executions.changed.wait_for(lock, patience, has_news)) {
        diverges = true;
        executions.diverged = run;
        End(run, meeting);
      }
    }
  }

  void End(int64_t run, Meeting& meeting) {
    if (meeting.arrived < count) Announce(meeting.fault);
    meeting.is_over = true;
    meetings.erase(run);
    executions.changed.notify_all();
  }

  int64_t count;
  std::chrono::seconds patience;
  bool diverges = false;
  std::map<int64_t, std::shared_ptr<Meeting>> meetings = {};  // by execution
};

Peers::Peers(int64_t count, bool may_diverge)
    : site_(std::make_shared<Site>(Site{count, may_diverge ? kPatience : kLongPatience})) {}

ffi::Future Peers::Launch(int64_t run, const std::function<void()>& launch) const {
  ffi::Promise promise;
  ffi::Future future(promise);
  if (site_->count == 1) {
    Settle(promise, Guard(launch));
    return future;
  }
  std::unique_lock lock(executions.mutex);
  executions.interpreting.insert(run);
  executions.changed.notify_all();
  lock.unlock();
  std::shared_ptr<Meeting> meeting = site_->Arrive(run, Guard(launch));
  lock.lock();
  bool is_over = meeting->is_over;
  lock.unlock();
  if (is_over) {
    Settle(promise, meeting->fault);
  } else {  // A thread for each device, since XLA goes on with the program in the one that settles.
    std::thread([site = site_, run, meeting, promise] {
      site->Wait(run, *meeting);
      Settle(promise, meeting->fault);
    }).detach();
  }
  return future;
}

}  // namespace jaxkern::cpu
