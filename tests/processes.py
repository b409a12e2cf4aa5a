import os
import subprocess
import sys
import textwrap


def python(*arguments, **environment):
    command = [sys.executable, *map(textwrap.dedent, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | environment
    )


def torchrun(processes, *arguments):
    """On loopback alone."""
    return python(
        *["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--local-addr=127.0.0.1"],
        *["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *arguments],
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
