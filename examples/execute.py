"""Execute notebooks, by default all of them. With --save, store their outputs in place."""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path)
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    for path in options.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
        NotebookClient(notebook, timeout=600, record_timing=False).execute()
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
        # Import warnings name paths of the machine that ran the notebook.
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr"]
        if options.save:
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
