#!/usr/bin/env bash
# Section 11: tune.py on five targets, at its default budget. results/tuning.toml and tuning_sp.toml then train the targets themselves.
# Its tables are from release 0.4.0, whose proxies differ.
# The two `fast` targets use --muon-steps 5, not the default of 3.
plain="--key-shift false --mimetic-init false --value-embedding false --bigram-rows 0"
tune() { python tune.py --head-dim 32 --seq-len 96 --seed 11 --val-tokens 49152 --json $plain "$@"; }

tune --arch MH --width 128 --depth 4 --batch-size 16 --steps 700 --data perldoc --muon-steps 5
tune --arch MM --width 128 --depth 6 --batch-size 12 --steps 800 --data pydoc --tokenizer gpt2-4k --muon-steps 5
tune --arch TT --width 160 --depth 4 --batch-size 12 --steps 900 --data perldoc --recipe paper
tune --arch MT --width 160 --depth 4 --batch-size 12 --steps 700 --data pydoc --tokenizer gpt2-4k --recipe paper --scheme sp
tune --arch MH --width 128 --depth 2 --batch-size 8 --steps 500 --data perldoc --recipe paper --scheme sp
