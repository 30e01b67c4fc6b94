"""The torchrun example."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "python/examples/parallel.py"


def test_two_ranks(device, mocked):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [HERE / "emulation.py", EXAMPLE] if mocked else [EXAMPLE]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    errors = re.findall(r"parallel \w+ on 2 ranks .*: error (\S+)", result.stdout)
    assert [float(error) < 1e-2 for error in errors] == [True, True]
