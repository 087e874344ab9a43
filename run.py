"""Set up a virtual environment beside this file, then run the example or the tests.

Usage: python run.py example | python run.py test [pytest options]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TASKS = {
    "example": (".", ["examples/charges.py"]),
    "test": (".[test]", ["-m", "pytest", "-n", "2"]),
}

if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
    sys.exit(__doc__)
package, command = TASKS[sys.argv[1]]
if not PYTHON.exists():
    venv.create(HOME, with_pip=True)
subprocess.run([PYTHON, "-m", "pip", "install", "-q", "-e", package], cwd=ROOT, check=True)
sys.exit(subprocess.run([PYTHON, *command, *sys.argv[2:]], cwd=ROOT).returncode)
