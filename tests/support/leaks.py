import time

import psutil


def wait_until(condition, seconds=30, what="the condition"):
    """For state that nothing announces. Gives the condition's value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.01)
    return value


def descendants(pid):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        try:
            # multiprocessing's own helper lasts as long as its parent.
            if "resource_tracker" not in " ".join(process.cmdline()):
                found.append(process)
        except psutil.NoSuchProcess:
            continue
    return found


def assert_all_end(processes, seconds=5):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(alive, processes)), seconds, f"{processes} to end")
