"""Run all the benchmarks, or those named."""

import argparse
import importlib
import time
from pathlib import Path

from benchmarks.harness import Settings


def main() -> None:
    here = Path(__file__).parent
    known = sorted(path.stem for path in here.glob("*.py") if "\ndef run(settings" in path.read_text("utf-8"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(known)}")
    parser.add_argument("--quick", action="store_true", help="smaller problems and fewer seeds")
    parser.add_argument("--agents", type=Path, help="a folder of pretrained agents with an index.json")
    parser.add_argument("--out", type=Path, default=here / "results", help="where tables and plots go")
    parser.add_argument("--against", type=Path, help="the checkout of an earlier release, for `releases`")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or known:
        began = time.perf_counter()
        importlib.import_module(f"benchmarks.{name}").run(
            Settings(arguments.quick, arguments.agents, arguments.out, arguments.against)
        )
        print(f"[{name} took {time.perf_counter() - began:.0f} s]\n", flush=True)


if __name__ == "__main__":
    main()
