"""Stands in for nvcc: run the real one, then end its cubin with the path of a library from g++.

Usage: nvcc.py REAL_NVCC FOLDER_FOR_LIBRARIES ARGUMENTS...
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

nvcc, libraries, *arguments = sys.argv[1:]
if (status := subprocess.call([nvcc, *arguments])) or "-cubin" not in arguments:
    sys.exit(status)

outputs = [Path(word.removeprefix("-o=")) for word in arguments if word.startswith("-o=")]
source = Path(arguments[-1])
if not outputs:  # The backend only asks whether nvcc works.
    sys.exit()
[cubin] = outputs
ptx = cubin.with_name(f"{source.stem}.ptx").read_text()
lines = [f'#include "{Path(__file__).with_name("device.h")}"', f'#include "{source}"']
lines += [f"EXPORT({name})" for name in re.findall(r"\.entry (?!_Z)(\w+)", ptx)]
stack = max(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)), default=0)
lines.append(f"int stack_bytes = {stack};")
for name in re.findall(r"\.extern \.shared .* (\w+)\[\]", ptx):
    lines.append(f'alignas(16) thread_local char {name}_memory[64 << 10] asm("{name}");')
library = Path(tempfile.mkdtemp(dir=libraries), "kernels.so")
command = ["g++", "-xc++", "-", "-O1", "-w", "-shared", "-fPIC", "-o", library]
command += ["-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fno-extern-tls-init"]
command += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # As a GPU would.
command += [word for word in arguments if word.startswith(("-I", "-D"))]
subprocess.run(command, input="\n".join(lines), text=True, check=True)
cubin.write_bytes(cubin.read_bytes() + b"emulated by " + bytes(library) + b"\0")
