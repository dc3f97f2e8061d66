#!/usr/bin/env bash
# Section 11: tune.py on three compute budgets and two texts. results/budgets.toml then trains its choices.
# Its tables are from release 0.4.0, whose proxies differ.
for data in perldoc pydoc; do
    for flops in 3e11 5e11 1e12; do
        python tune.py --flops $flops --arch T MT --data $data --seed 11 --val-tokens 32768 --json "$@"
    done
done
