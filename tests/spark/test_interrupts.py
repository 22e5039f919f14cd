"""Ctrl-C ends a command with one line and exit code 130. As a terminal does, the tests signal the process group."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from support import ENV, make_sine_wave, wait_until, write_wav

EXPECTED_ERROR = "Error: Interrupted. What was committed is kept, and the same command goes on from there.\n"

# Each program replaces the body of `score`, or an import, with code that is interrupted at a known point.
PRELUDE = """
import os, signal, sys, threading, time, medspark
def interrupt(): os.killpg(0, signal.SIGINT); time.sleep(20)
"""
PROGRAMS = {
    "during_imports": """
class Finder:
    def find_spec(self, name, path, target=None):
        if name == "click": sys.meta_path.remove(self); interrupt()
sys.meta_path.insert(0, Finder())
""",
    "converted_to_another_error": """
def score(**keywords):
    try: interrupt()
    except KeyboardInterrupt: raise ImportError("initialization failed")
medspark.score = score
""",
    "in_a_finalizer": """
class Resource:
    def __del__(self): interrupt()
def score(**keywords):
    Resource()
    time.sleep(20)
medspark.score = score
""",
    "repeated_during_cleanup": """
def score(**keywords):
    threading.Thread(target=lambda: (time.sleep(0.3), os.killpg(0, signal.SIGINT), time.sleep(0.1))).start()
    interrupt()
medspark.score = score
""",
    "while_the_decoder_starts": """
def score(**keywords):
    import psutil
    from medspark.decoding.worker_process import WorkerProcess
    WorkerProcess(os.getpid).start_async()
    while not any(map(lambda child: child.memory_info().rss > 9e6, psutil.Process().children())): time.sleep(0.001)
    interrupt()
medspark.score = score
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_interrupt_prints_one_line(name):
    program = f"{PRELUDE}{PROGRAMS[name]}from medspark.cli import main\nmain(['score', '-w', 'ws'])"
    process = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, process_group=0, timeout=60
    )
    assert (process.returncode, process.stderr) == (130, EXPECTED_ERROR)


def find_decoders(process):
    assert process.poll() is None, process.stderr.read()
    with suppress(psutil.NoSuchProcess):
        command_lines = [child.as_dict(["cmdline"], ad_value=[])["cmdline"] for child in process.children(True)]
        return [arguments for arguments in command_lines if "medspark.decoding.worker_process" in arguments]


@pytest.mark.spark
def test_interrupt_prints_no_traceback_when_spark_job_is_running(tmp_path):
    write_wav(tmp_path / "in" / "a.wav", make_sine_wave(600))
    arguments = [sys.executable, "-m", "medspark", "index", tmp_path / "in", "-w", tmp_path / "ws"]
    with psutil.Popen(arguments, env=ENV, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        wait_until(lambda: find_decoders(process))
        os.killpg(process.pid, signal.SIGINT)
        error_output = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert error_output.endswith(EXPECTED_ERROR)
    assert "Traceback" not in error_output
