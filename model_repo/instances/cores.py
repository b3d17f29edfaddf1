"""Share out the cores among a model's instances, through the variables that libraries read.

Each model may use every core, since often only one is busy. Its idle threads soon go to sleep, so
that models which are busy together do not spin on each other's cores.
"""

import math
import os
from pathlib import Path

from tercet.model_repo.instances.cgroups import read_limits
from tercet.model_repo.instances.environments import Interpreter

# PyTorch, MKL, OpenBLAS and BLIS follow this unless they have a variable of their own. Setting
# those too would overrule a model that sets this one before it imports them.
_OPENMP = "OMP_NUM_THREADS"
_OTHERS = ("ORT_INTRA_OP_NUM_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
_SHORT_SPINS = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "1", "OPENBLAS_THREAD_TIMEOUT": "16"}


def usable_cores(root: Path = Path("/")) -> int:
    """Count the physical cores that this process may run on, up to its cgroup's quota."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.add(siblings.read_text() if siblings.exists() else cpu)
    quotas = read_limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max")
    return min([len(cores), *(math.ceil(quota / period) for quota, period in quotas)])


def with_share(python: Interpreter, cores: int, instances: int) -> Interpreter:
    """Give one of so many instances its share of the cores. What the user has set stays."""
    given = os.environ if python.variables is None else python.variables
    count = given.get(_OPENMP, "").partition(",")[0]  # It may have a count for each level.
    if not (count.isascii() and count.isdecimal()):
        count = str(max(1, cores // instances))
    spins = {} if "OMP_WAIT_POLICY" in given else _SHORT_SPINS
    variables = dict.fromkeys([_OPENMP, *_OTHERS], count) | spins | dict(given)
    return Interpreter(python.executable, variables)
