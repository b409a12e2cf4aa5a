import os
import subprocess
import sys
import textwrap


def python(*arguments, **environment):
    command = [sys.executable, *map(textwrap.dedent, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | environment
    )
