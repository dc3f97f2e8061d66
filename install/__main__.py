"""The installed command: `nanohybrid train …` runs train.py."""

import runpy
import sys

COMMANDS = {
    "train": "train one model",
    "tune": "predict a run's best LR from small proxies of it",
    "sweep": "train a grid of models, or search for the best LR",
    "analyze": "report whether the best LR transfers, from a sweep or any CSV",
    "probe": "the coordinate check, and the sizes of updates",
    "sample": "generate text from a run",
    "evaluate": "evaluate a run on validation text or benchmarks",
    "export": "export a run as a transformers model directory",
    "bench": "benchmark the code against other libraries",
}


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if command in ("-h", "--help"):
        print("usage: nanohybrid COMMAND [--help]\n")
        for name, description in COMMANDS.items():
            print(f"  {name:<10}{description}")
    elif command in COMMANDS:
        runpy.run_module(f"nanohybrid.{command}", run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"error: unknown command {command}: choose from {', '.join(COMMANDS)}")


if __name__ == "__main__":
    main()
