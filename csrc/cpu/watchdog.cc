// Time limits, the interrupt signal, and the settings of the environment.
#include "cpu/watchdog.h"

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <mutex>

#include "cpu/launch.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

constexpr double kDefaultTimeout = 20, kSecondsBetweenChecks = 0.01;

// Python acts on SIGINT only between bytecodes, and cannot stop a handler. So while a long launch
// runs, a handler of ours counts the signals and passes them on.
std::atomic<uint32_t> interrupts = 0;
std::mutex listeners_mutex;
int listeners = 0;
struct sigaction previous;

void OnInterrupt(int signal, siginfo_t* info, void* context) {
  ++interrupts;
  if (previous.sa_flags & SA_SIGINFO) {
    previous.sa_sigaction(signal, info, context);
  } else {
    previous.sa_handler(signal);
  }
}

void Listen() {
  std::lock_guard lock(listeners_mutex);
  struct sigaction action;
  if (listeners++ || sigaction(SIGINT, nullptr, &action) || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN || action.sa_sigaction == OnInterrupt) {
    return;
  }
  previous = action;
  action.sa_flags |= SA_SIGINFO;
  action.sa_sigaction = OnInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

void StopListening() {
  std::lock_guard lock(listeners_mutex);
  struct sigaction action;
  if (--listeners == 0 && !sigaction(SIGINT, nullptr, &action) &&
      action.sa_sigaction == OnInterrupt) {
    sigaction(SIGINT, &previous, nullptr);
  }
}

double CpuSeconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

double NumberSetting(const char* name, double otherwise) {
  const char* text = std::getenv(name);
  if (!text || !*text) return otherwise;
  std::istringstream in(text);
  in.imbue(std::locale::classic());
  double value;
  Check(in >> value && in.eof() && value >= 0 && value < 1e15, name, " is \"", text,
        "\". Set it to a number, or to 0 for no limit.");
  return value;
}

Settings::RaceCheck RaceSetting() {
  const char* text = std::getenv("JAXKERN_CPU_RACES");
  std::string_view value = text && *text ? text : "threads";
  if (value == "threads") return Settings::kBetweenThreads;
  if (value == "warps") return Settings::kBetweenWarps;
  Check(value == "off", "JAXKERN_CPU_RACES is \"", value, "\". Set it to threads, warps or off.");
  return Settings::kOff;
}

}  // namespace

Settings Settings::FromEnvironment() {
  return {NumberSetting("JAXKERN_CPU_TIMEOUT", kDefaultTimeout),
          int64_t(NumberSetting("JAXKERN_CPU_THREADS", 0)), RaceSetting()};
}

Watchdog::~Watchdog() {
  if (interrupts_) StopListening();
}

std::string Watchdog::Check() {
  double now = started_.Seconds();
  if (now < next_check_) return "";
  next_check_ = now + kSecondsBetweenChecks;
  if (!interrupts_) {
    interrupts_ = interrupts;
    Listen();
  }
  if (interrupts != *interrupts_) return "interrupted.";
  double cpu = CpuSeconds();
  if (!cpu_start_) cpu_start_ = cpu;
  if (timeout_ == 0 || cpu - *cpu_start_ < timeout_) return "";
  return Concat("the block has not ended within the limit of ", timeout_,
                " s, so it may loop or wait forever. If it is only slow, set JAXKERN_CPU_TIMEOUT "
                "to more seconds, or to 0 for no limit.");
}

}  // namespace jaxkern::cpu
