# shellcheck shell=bash
# How exact the timers of the host's processes are.
#
# A Go program that is waiting for a core polls every 20 µs. With dozens of them on a virtual machine, those interrupts
# and context switches take more of the cores than the programs' work does.

host_pids() {
  local file
  for file in "$STATE"/pid/*; do recorded_pid "${file##*/}" || true; done |
    awk 'NR == FNR {ours[$1]; next} {parent[$1] = $2}
      END {for (pid in parent) for (at = pid; at in parent; at = parent[at]) if (at in ours) {print pid; break}}' \
      - <(ps -e -o pid=,ppid=)
}

# New threads and processes inherit the slack, pods too.
cmd_timers() {
  local nanoseconds pid thread
  case ${1:-} in
    coarse) nanoseconds=4000000 ;;
    exact) nanoseconds=50000 ;;
    *) usage ;;
  esac
  require_up
  for pid in $(host_pids); do
    for thread in "/proc/$pid/task/"*; do
      # It may have ended meanwhile.
      echo "$nanoseconds" 2>/dev/null >"/proc/${thread##*/}/timerslack_ns" || true
    done
  done
}
